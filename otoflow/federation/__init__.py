"""Federated training across sites, independent of the transport that delivers the messages."""
