"""Readers of label files and class directories."""
