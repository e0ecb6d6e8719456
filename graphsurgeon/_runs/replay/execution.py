"""Compute every node of a run once more, for tools that have to watch it happen. It leaves no mark."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.changes import touched_by
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.plan import Goal, make_plan
from graphsurgeon._runs.replay.replay import Replay

# Takes a node, its input tensors and a function that calls it. Returns what that function gave.
Around = Callable[[Node, list[Tensor], Callable[[], Tree]], Tree]


class Execution(Replay):
    """A replay that computes every node afresh, each inside `around`, and leaves the run as it was."""

    def __init__(self, held: Held, around: Around = lambda node, tensors, call: call()) -> None:
        tape = held.tape
        tape.check_covers_call()
        bare = held.fork(held.changes)
        bare.values = [value if tape.producers[slot] < 0 else None for slot, value in enumerate(held.values)]
        bare.results = {}
        wanted = tuple(slot for node in tape.nodes for slot in node.outputs)
        goal = Goal(wanted, tape.result.index, touched_by(tape, held.changes), is_rerun=False)
        super().__init__(bare, make_plan(bare, goal), held.changes)
        self._around = around

    def _call(self, node: Node, tensors: list[Tensor], level: int) -> Tree:
        return self._around(node, tensors, partial(self._protected, node, tensors))
