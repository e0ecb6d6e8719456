"""Graphviz pictures and charts."""
