"""Record a PyTorch call as a graph, and then do only the work that a change makes necessary."""

from graphsurgeon._capture.boundaries import mark
from graphsurgeon._errors import FallbackWarning, GraphSurgeonError
from graphsurgeon._graph.sites import input_of, op
from graphsurgeon._report.draw import draw
from graphsurgeon._reuse.run import Run, trace

__all__ = ["FallbackWarning", "GraphSurgeonError", "Run", "draw", "input_of", "mark", "op", "trace"]
