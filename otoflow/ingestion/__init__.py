"""Importing sources into the store as audited data sets."""
