"""Passes over a flow. Each takes one and returns a fork of it.

`gs.optimize` runs every function in this package that is under `@PASSES.add(stage)`.
"""

from enum import IntEnum, auto

from graphsurgeon._graphs.kernels.pipeline import Pipeline
from graphsurgeon._train.rewrite.flow import Flow


class TapeStage(IntEnum):
    """When a tape pass runs, in order."""

    DROP = auto()  # What nothing uses goes. The nodes are still the tape's own.
    MERGE = auto()  # Repeats run once. From here on, a node may be a `Helper`.
    SIMPLIFY = auto()  # Single nodes go, or give way to cheaper ones.
    ASSUME = auto()  # The claims of `assume_equal` are used and checked.
    NARROW = auto()  # Nodes compute only what is read, so their values no longer have the recorded shapes.


PASSES = Pipeline[Flow](__name__)
