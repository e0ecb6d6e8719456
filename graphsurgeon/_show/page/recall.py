"""A rerun's changes as they were, without calling the user's functions again."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.tape.application import Application
from graphsurgeon._graphs.tape.changes import Change as SiteChange
from graphsurgeon._runs.replay.held import Held


class Change(torch.autograd.Function):
    """Stands for a function's ops in an autograd graph that is only drawn. Its name is that of the drawn node."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()


class _Recalled(SiteChange):
    """A change that gives its function's first result, if it meets the value that the function met then."""

    may_recall: bool
    note: Callable[[Tree, Tree], None]

    def __call__(self, old: Tree, is_new_call: bool = False) -> Tree:
        self.note(old, new := self._result(old))
        return new

    def _result(self, old: Tree) -> Tree:
        first, tensors = self.first, tree.flatten(old)[1]
        if first is None or not self.may_recall or not (first.has_result() and first.took(tensors)):
            return super().__call__(old)
        new = [Change.apply(each.detach(), *_sources(each, first, tensors)) for each in first.given]
        return tree.build(first.template, new)


def _sources(result: Tensor, first: Application, tensors: list[Tensor]) -> list[Tensor]:
    """Where the gradient of `result` goes: those of `tensors` that stand for the function's input, and other leaves."""

    def key(tensor: Tensor) -> object:
        return _torch.history_of(tensor) or id(tensor)

    stops = {key(old): new for old, new in zip(first.taken, tensors, strict=True)}
    if _torch.history_of(result) is None:
        return [result]
    met = nodes_behind([result.grad_fn], lambda node: node not in stops)
    ends = [node for node in met if node in stops or hasattr(node, "variable")]
    return [stops[node] if node in stops else stops.get(id(node.variable), node.variable) for node in ends]


def recalling(held: Held, note: Callable[[int, Tree, Tree], None]) -> Held:
    """`note` gets each change's node, old value and new value.

    An inner `autograd.grad` needs the true history of a function's result, so there it is called again.
    """

    def recalled(index: int, change: SiteChange) -> SiteChange:
        twin: Any = copy.copy(change)
        twin.__class__, twin.may_recall, twin.note = _Recalled, not held.tape.reads_history, partial(note, index)
        return twin

    return held.fork({index: tuple(recalled(index, each) for each in chain) for index, chain in held.changes.items()})
