"""Passes over a flow. Each takes one and returns another."""
