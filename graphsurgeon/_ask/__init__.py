"""Questions about a model: dependence, gradients, sparse derivatives and debugging."""
