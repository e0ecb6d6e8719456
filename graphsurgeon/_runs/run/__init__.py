"""`trace`, the `Run` that it gives, and sweeps."""
