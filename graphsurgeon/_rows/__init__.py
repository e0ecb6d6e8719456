"""Computing many variants of a program at once, and of each only the elements that changed and are needed."""
