"""Statistics that a site measures and the coordinator combines."""
