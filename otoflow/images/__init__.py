"""Image decoding, metadata removal, augmentation and generation."""
