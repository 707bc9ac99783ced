"""Rendering of HTML reports."""
