"""Answers to "what went wrong?"."""
