"""ATen kernels: what is known of each, the graph that they form, and passes over that graph."""
