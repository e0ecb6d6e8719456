"""`compile`: a whole training step as one graph of kernels, run as one autograd node."""
