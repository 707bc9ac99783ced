"""Drift detection for each site's images, and the status of federated runs. It does not import TensorFlow."""
