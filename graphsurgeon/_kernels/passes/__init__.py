"""Passes over a kernel graph. Each takes one and returns another."""
