"""Kubeflow Pipelines components. Each is a few lines around a call to the library."""
