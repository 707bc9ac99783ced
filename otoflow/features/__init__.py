"""Feature extraction with a frozen encoder, and its cache."""
