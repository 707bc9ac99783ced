# A linear head on the centre of every block of a frozen EfficientNet-B0, at 160 pixels.
name: default
encoder: {image_size: 160}
