"""`share`: compute each distinct row of a batch once, while the user's code runs as it is."""
