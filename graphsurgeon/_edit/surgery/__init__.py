"""Changing a model in place, and saving and loading the result."""
