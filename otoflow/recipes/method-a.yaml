# Perry, Renna, Rossant and Wallaert (2025): the new layers first, then everything at 1e-5.
# The head's width and dropout, the epochs and the strength of each augmentation are our choices.
name: method-a
encoder: {backbone: resnet50, image_size: 128, pool: last_stage}
augmentation: {rotation_degrees: 0}
head: {hidden_units: 256, dropout: 0.5, l2: 0}
stages:
  - {train: head, epochs: 5, learning_rate: 1.0e-3, decay: false, batch_size: 32, patience: 3}
  - {train: all, epochs: 10, learning_rate: 1.0e-5, decay: false, batch_size: 32, patience: 3}
