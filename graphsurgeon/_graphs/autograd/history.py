"""Questions about the autograd history behind a tensor."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import has_saved, saved_slots, unpack_saved

_FREED = "graphsurgeon.freed"


def nodes_behind(
    ends: Iterable[_torch.AutogradNode], passes: Callable[[Any], bool] | None = None
) -> Iterator[_torch.AutogradNode]:
    """Each node that a backward pass from `ends` could reach, once, and after all that it passes gradients to.

    The same code gives the same order. An end may be None. It gives the nodes that it does not `pass` too, but does
    not look behind them.
    """
    seen: set[_torch.AutogradNode] = {None}
    stack: list[Any] = [(None, iter([(end, 0) for end in ends]))]  # Each with the edges that are left to follow.
    while stack:
        for node, _ in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, reversed(node.next_functions if passes is None or passes(node) else ())))
                break
        else:
            if (node := stack.pop()[0]) is not None:
                yield node


def leaves_behind(ends: Iterable[_torch.AutogradNode]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `ends` could fill."""
    return [node.variable for node in nodes_behind(ends) if hasattr(node, "variable")]


def source_among(tensors: Iterable[Tensor], candidates: Iterable[Tensor]) -> Tensor | None:
    """One of the `candidates` that any of `tensors` was computed from."""
    if not (ends := [node for tensor in tensors if (node := _torch.history_of(tensor)) is not None]):
        return None
    edges = {torch.autograd.graph.get_gradient_edge(each)[:2]: each for each in candidates if each.requires_grad}
    met = (edge for node in nodes_behind(ends if edges else ()) for edge in node.next_functions)
    return next((edges[edge] for edge in met if edge in edges), None)


class HistoryCheck:
    """Tells whether a backward pass could still go through a tensor's history, without running one."""

    def __init__(self, stop_at: Iterable[_torch.AutogradNode]) -> None:
        self._intact: dict[_torch.AutogradNode, bool] = dict.fromkeys((None, *stop_at), True)
        self._witnesses: list[tuple[_torch.AutogradNode, str]] = []  # A node, and one thing that it had saved.
        self._notes: list[dict[str, Any]] = []

    def intact(self, tensor: Tensor) -> bool:
        known, last = self._intact, _torch.history_of(tensor)
        if last not in known:
            for node in nodes_behind([last], lambda node: node not in known):
                if node not in known:
                    parents_hold = all([known[parent] for parent, _ in node.next_functions])
                    known[node] = parents_hold and self._holds_its_tensors(node)
        return known[last]

    def still_holds(self) -> bool:
        """Whether everything found intact so far still is. Far cheaper than asking again."""
        try:
            holds = all(has_saved(node, name) for node, name in self._witnesses)
        except RuntimeError:
            return False
        return holds and not any(notes[_FREED] for notes in self._notes)

    def _holds_its_tensors(self, node: _torch.AutogradNode) -> bool:
        if type(node).__name__ in ("CopySlices", "CppFunction"):  # These hide what they saved.
            if node.metadata.get(_FREED, True):
                return False
            self._notes.append(node.metadata)
            return True
        try:
            for name in saved_slots(node):
                if has_saved(node, name):
                    self._witnesses.append((node, name))
                    return True  # A node's tensors are freed together.
                unpack_saved(node, name)  # None for an absent argument; raises for a freed one.
        except RuntimeError:
            return False
        return True


def watch_write(tensor: Tensor) -> None:
    """After a write through a view, let `HistoryCheck` see when backward frees the node that it left."""
    base = _torch.view_base(tensor)
    node: _torch.AutogradNode = None if base is None else base.grad_fn
    if node is None or type(node).__name__ != "CopySlices" or _FREED in node.metadata:
        return
    notes = node.metadata
    notes[_FREED] = False

    def note(_: object) -> None:
        notes[_FREED] = notes[_FREED] or not _torch.backward_keeps_graph()

    node.register_prehook(note)


class _Save(torch.autograd.Function):
    """Saves its input and computes nothing, so that autograd unpacks a second tensor for `twin`."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor.new_empty(0)


def twin(tensor: Tensor) -> Tensor:
    """Another tensor with the same memory and the very same `grad_fn`, which no op can give."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        holder = _Save.apply(tensor)
        return holder.grad_fn.saved_tensors[0]
