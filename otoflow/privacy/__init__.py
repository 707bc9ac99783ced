"""Patient-level differential privacy: clipping, noise, accounting and the ledger."""
