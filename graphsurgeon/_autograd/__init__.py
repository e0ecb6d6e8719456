"""Tools that work on a live autograd graph, with no tracing."""
