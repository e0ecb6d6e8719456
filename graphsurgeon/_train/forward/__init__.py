"""Derivatives that a step takes with nested `autograd.grad`, carried forward beside the value."""
