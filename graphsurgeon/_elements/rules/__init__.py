"""One rule for each ATen op: which elements of its inputs touch which of its outputs."""

from graphsurgeon._elements.rules import along, backward, indexing, movement, pointwise, products, windows  # noqa: F401
