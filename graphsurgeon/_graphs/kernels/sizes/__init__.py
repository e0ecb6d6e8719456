"""Sizes as formulas, so that one recording stands for a call at other sizes too."""
