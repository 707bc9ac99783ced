"""A site's side of a federated run. It trusts no request."""
