"""Keeps a KServe InferenceService on the registry's champion."""
