"""Calling the nodes of a tape again: what has to run, and what can be played back."""
