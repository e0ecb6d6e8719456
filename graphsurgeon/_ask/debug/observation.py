"""A run computed once more, to see each op's result and the autograd nodes that it makes. It leaves no mark.

The run's own values would not do. It may not hold them, and an in-place op overwrites both a value and its history.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import sequence_number
from graphsurgeon._base.equality import difference
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.autograd.timeline import Scope, Timeline
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.replay.execution import Execution
from graphsurgeon._runs.replay.held import Held


class Observation:
    """Computes a run when it is made, and knows which op made each autograd node. Subclasses look at the ops."""

    def __init__(self, held: Held) -> None:
        self.tape, self._timeline = held.tape, Timeline()
        self._ops: dict[int, Node] = {}  # By the identity of its scope, since an input may bring other timelines.
        execution = Execution(held, self._around)
        execution.run()
        self.values: list[Any] = execution.held.values  # By slot, as they are at the end of the call.
        if any(change.function is not None for chain in held.changes.values() for change in chain):
            self._check_against(held)

    def _check_against(self, held: Held) -> None:
        """A change checks its function only on the first value that it met, and this run's may be another."""
        tape = self.tape
        nodes = [tape.nodes[index] for index in held.changes]
        is_held = all(held.has(slot) for node in nodes for slot in node.outputs)
        for node in nodes if is_held else (*nodes, tape.result):
            for slot in node.outputs:
                old, new = held.values[slot], self.values[slot]
                if old is not None and held.has(slot) and difference(new, old, None, None, tape.precision):
                    raise GraphSurgeonError(
                        f"This run is stale: a function among its changes now gives another value at {node.source}, "
                        "so something that it reads has changed. Make the rerun again."
                    )

    def _look(self, node: Node, tensors: list[Tensor], call: Callable[[], Tree]) -> Tree:
        """Call one op, which takes `tensors`, and return its result."""
        raise NotImplementedError

    def _around(self, node: Node, tensors: list[Tensor], call: Callable[[], Tree]) -> Tree:
        scope = Scope(node.scope, "", node.name, node.index)  # It has no path, so it is not drawn as a module.
        self._ops[id(scope)] = node
        self._timeline.enter(scope)
        result = self._look(node, tensors, call)
        self._timeline.enter(None)
        return result

    def _op_of(self, scope: Scope | None) -> Node | None:
        """None for what was made between ops, as by a change."""
        return self._ops.get(id(scope))

    def functions_behind(self, tensors: list[Tensor]) -> list[_torch.AutogradNode]:
        """The autograd nodes that this computation made, the earliest first."""

        def is_ours(function: _torch.AutogradNode) -> bool:
            return not hasattr(function, "variable") and sequence_number(function) >= self._timeline[0][0]

        ends = [tensor.grad_fn for tensor in tensors if self._timeline]
        return sorted(filter(is_ours, nodes_behind(ends, is_ours)), key=sequence_number)
