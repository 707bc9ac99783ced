# method-b with group normalisation, which keeps patients apart so that their gradients can be clipped.
name: method-b-private
encoder: {backbone: fenet5_gn, image_size: 224, enhance: true}
augmentation: {mirror: true, rotation_degrees: 30, zoom: 0.15, contrast: 0.2, brightness: 0}
head: {l2: 0}
output: softmax
stages:
  - {train: all, epochs: 50, learning_rate: 1.0e-3, batch_size: 32, patience: 15}
