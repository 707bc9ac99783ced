"""The self-contained model directory, and predictions from it. Nothing here imports TensorFlow."""
