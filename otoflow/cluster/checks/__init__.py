"""The read-only checks of `otoflow cluster check`."""
