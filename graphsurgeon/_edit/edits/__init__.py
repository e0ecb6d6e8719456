"""Edits, and the editor that applies them while the original code runs."""
