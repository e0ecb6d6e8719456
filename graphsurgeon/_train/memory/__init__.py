"""Training within a memory budget: recipes for saved tensors, the planner, and `checkpoint`."""
