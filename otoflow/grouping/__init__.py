"""Grouping of duplicates and frames of one ear, and the assignment of groups to splits."""
