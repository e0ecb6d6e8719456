"""Changing a model: edits, surgery in place, pruning and gradient shims."""
