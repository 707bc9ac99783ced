# Joy (2024): Fenet5, trained from scratch on enhanced images of exclusive classes.
# The optimiser, the epochs and the strength of each augmentation are our choices.
name: method-b
encoder: {backbone: fenet5, image_size: 224, enhance: true}
augmentation: {mirror: true, rotation_degrees: 30, zoom: 0.15, contrast: 0.2, brightness: 0}
head: {l2: 0}
output: softmax
stages:
  - {train: all, epochs: 50, learning_rate: 1.0e-3, batch_size: 32, patience: 15}
