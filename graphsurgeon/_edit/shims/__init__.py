"""Choosing where gradients go, and updating state, with no tracing."""
