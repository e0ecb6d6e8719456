"""What every rewritten module shares: the module itself, and the engines that serve its calls."""
