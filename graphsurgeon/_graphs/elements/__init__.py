"""For each kernel, which elements touch which."""
