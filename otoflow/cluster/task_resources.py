"""The resources of pipeline tasks, shared by the pipelines and by `otoflow cluster check`."""

TASK_CPU_REQUEST = "250m"
"""Fits a two-core node that also runs Kubernetes and the platform. Tasks use idle cores beyond it."""
TASK_CPU_LIMIT = "8"
"""Bounds a task's thread pools, and the memory of their threads, on a node with many cores."""
TRAINING_MEMORY_REQUEST = "4Gi"
"""The largest memory request of any task."""
