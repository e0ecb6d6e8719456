"""Reading a live autograd graph."""
