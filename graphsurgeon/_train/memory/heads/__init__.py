"""Runs a wide layer and the loss behind it on a few rows at a time."""
