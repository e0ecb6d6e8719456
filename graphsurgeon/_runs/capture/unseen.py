"""Kernels that ran outside of every node, as TorchScript's do. They cannot be run again, but a picture shows them."""

from collections.abc import Sequence
from typing import Any

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import cost_of
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.tape.tape import Node, Unseen


class UnseenLog:
    """Gathers the kernels between two nodes into one stretch, and follows tensors into and out of it."""

    def __init__(self, stretches: list[Unseen], slot_of: dict[int, int]) -> None:
        self._stretches, self._slot_of = stretches, slot_of
        self._makers: dict[int, Unseen] = {}  # By storage.

    def is_open(self, position: int) -> bool:
        return bool(self._stretches) and self._stretches[-1].node.index == position

    def open(self, node: Node) -> None:
        self._stretches.append(Unseen(node))

    def add(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], result: Tree) -> None:
        stretch = self._stretches[-1]
        for tensor in tree.flatten((args, kwargs))[1]:
            if id(tensor) in self._slot_of:
                stretch.reads[self._slot_of[id(tensor)]] = None
            elif (maker := self._makers.get(_torch.storage_id(tensor), stretch)) is not stretch:
                stretch.reads[maker] = None
        self._makers.update(dict.fromkeys(map(_torch.storage_id, tree.flatten(result)[1]), stretch))
        if not facts.view:
            stretch.kernels.append(facts.op.overloadpacket.__name__)
        if facts.costly:
            stretch.costs.append(cost_of(facts.op, tuple(args), kwargs, result))

    def met(self, slot: int, storage: int) -> None:
        """A node reads a tensor that no node made."""
        if storage in self._makers:
            self._makers[storage].made.append(slot)
