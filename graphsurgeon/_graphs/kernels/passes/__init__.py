"""Passes over a kernel graph. Each takes one and returns another.

`gs.compile` runs every function in this package that is under `@PASSES.add(stage)`. The others are called by name:
`repeats`, `linear` and `scaled` decide what forward saves for backward, so they are steps of the cut into halves.
"""

from enum import IntEnum, auto

from graphsurgeon._graphs.kernels.graph import KernelGraph
from graphsurgeon._graphs.kernels.pipeline import Pipeline


class KernelStage(IntEnum):
    """When a kernel pass runs, in order."""

    RECORDED = auto()  # On the whole step, before the cut. Forward's steps must stay first, and no saving is counted.
    HALVED = auto()  # On each half by itself, once repeats have merged. Dead steps are dropped after each pass.


PASSES = Pipeline[KernelGraph](__name__)
