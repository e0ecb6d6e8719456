"""Computing many variants of a graph at once, and of each only the elements that changed and are needed."""
