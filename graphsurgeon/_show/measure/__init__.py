"""`profile` and `benchmark`."""
