"""Data set types, image sources and provenance records."""
