# The default's head on the first three stages of ConvNeXt-Tiny, pretrained on ImageNet-22k.
name: accurate
encoder: {backbone: convnext_tiny, image_size: 128, stage_count: 3}
