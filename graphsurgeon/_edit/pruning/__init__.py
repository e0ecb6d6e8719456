"""Choosing channels or blocks, and removing them with all that is tied to them."""
