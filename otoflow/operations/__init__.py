"""Workflows that span packages: backup, erasure, pruning, local sites and federated runs."""
