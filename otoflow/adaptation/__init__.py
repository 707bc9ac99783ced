"""Adapting a model version to one site, from a few dozen of its labelled ears."""
