"""Small tools that know PyTorch, and nothing of tapes or runs."""
