"""A call as ATen kernels, and for each kernel which elements touch which."""
