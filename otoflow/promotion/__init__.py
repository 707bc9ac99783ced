"""The promotion gate, the promotion history, and watching the champion alias."""
