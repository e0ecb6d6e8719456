"""Passes over a flow. `gs.optimize` runs every function in this package that is under `@tape_pass(stage)`."""

import functools
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import TypeVar

from graphsurgeon._graphs.kernels.pipeline import Pipeline
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._train.rewrite.flow import Flow

AnyFlow = TypeVar("AnyFlow", bound=Flow)


class TapeStage(IntEnum):
    """When a tape pass runs, in order."""

    DROP = auto()  # What nothing uses goes. The nodes are still the tape's own.
    MERGE = auto()  # Repeats run once. From here on, a node may be a `Helper`.
    SIMPLIFY = auto()  # Single nodes go, or give way to cheaper ones.
    ASSUME = auto()  # The claims of `assume_equal` are used and checked.
    NARROW = auto()  # Nodes compute only what is read, so their values no longer have the recorded shapes.


PASSES = Pipeline[Flow](__name__)


def tape_pass(stage: TapeStage) -> Callable[[Callable[[Flow], Iterable[Node]]], Callable[[AnyFlow], AnyFlow]]:
    """For a function that gets a fork of a flow, and yields its new nodes. It makes that one from a flow to a flow."""

    def register(nodes_of: Callable[[Flow], Iterable[Node]]) -> Callable[[AnyFlow], AnyFlow]:
        def run(flow: AnyFlow) -> AnyFlow:
            flow = flow.fork()
            flow.nodes = list(nodes_of(flow))
            return flow

        functools.update_wrapper(run, nodes_of)
        return PASSES.add(stage)(run)

    return register
