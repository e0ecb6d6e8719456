"""Which module call made each autograd node of a traced output.

Autograd numbers its nodes in the order that it makes them, so it is enough to note the count whenever the module
changes. The notes hang on the output's own node and hold only text: they outlive the run, and keep nothing alive.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import sequence_number

_KEY = "graphsurgeon.timelines"


class Scope(NamedTuple):
    """One call of a module."""

    parent: "Scope | None"
    path: str
    kind: str  # The name of its class.
    call: int

    def lineage(self) -> list["Scope"]:
        """Itself and the calls around it, outermost first. The traced module has no path, and is left out."""
        found: list[Scope] = []
        scope: Scope | None = self
        while scope is not None:
            if scope.path:
                found.append(scope)
            scope = scope.parent
        return found[::-1]


class Timeline(list[tuple[int, Scope | None]]):
    """Each switch to another module call, with the number that autograd would give its next node then."""

    def enter(self, scope: Scope | None) -> None:
        self.append((_torch.next_sequence_number(), scope))

    def scope_of(self, node: _torch.AutogradNode) -> Scope | None:
        position = bisect.bisect_right(self, sequence_number(node), key=lambda entry: entry[0])
        return self[position - 1][1] if position else None


def attach(timelines: tuple[Timeline, ...], tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if (node := _torch.history_of(tensor)) is not None:
            node.metadata.setdefault(_KEY, timelines)


def attached_to(nodes: Iterable[_torch.AutogradNode]) -> list[Timeline]:
    return list({id(timeline): timeline for node in nodes for timeline in node.metadata.get(_KEY, ())}.values())
