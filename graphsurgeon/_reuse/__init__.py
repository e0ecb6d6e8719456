"""Runs, and reruns that do only the work that a change makes necessary."""
