"""Kubernetes installation: the platform's directory, each site's bundle, and their pods' setup commands."""
