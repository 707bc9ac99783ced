"""The coordinator's side of a federated run."""
