"""Per-sample gradients, gradients between sites, and what is built on those."""
