"""One rule for each ATen op: which elements of its inputs touch which of its outputs."""

from graphsurgeon._graphs.elements.rules import (  # noqa: F401
    along,
    backward,
    indexing,
    movement,
    pointwise,
    products,
    windows,
)
