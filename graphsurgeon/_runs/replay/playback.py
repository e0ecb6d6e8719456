"""Playback: call an op again so that autograd builds native nodes, but hand back the recorded kernel results.

Autograd runs above this mode, so the new history is the one that eager PyTorch would build, at every order.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import Inexact
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Kernel, Kernels
from graphsurgeon._graphs.kernels.cost import Cost, cost_of
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, decomposed, decomposes, written_by
from graphsurgeon._graphs.kernels.snapshots import handed_out, snapshots_in
from graphsurgeon._graphs.tape.tape import FUNCTION, Node

_TO_COPY = torch.ops.aten._to_copy.default
_STRANGER = object()


class Playback(_torch.KernelMode):
    """A dispatch mode that hands back a node's recorded kernel results in place of running the kernels.

    A kernel is handed back if it is the same op on the counterparts of the recorded tensors.

    Position alone would not do: autocast's cache, strides and `requires_grad` all change the sequence.
    """

    def __init__(self, spent: list[Cost]) -> None:
        self._spent = spent

    def load(self, node: Node, recorded: Kernels, inputs: Sequence[Tensor], runs_updates: bool) -> None:
        """With `runs_updates`, kernels that update running statistics run for real, as something reads those."""
        self._node, self._kernels, self._next, self._runs_updates = node, recorded.kernels, 0, runs_updates
        # By id: the recorded tensor that this one equals, or None if it is the result of a kernel that missed.
        self._counterparts: dict[int, Any] = dict(zip(map(id, inputs), recorded.inputs, strict=True))
        self._alive: list[Any] = []  # An id names a tensor only while it lives.
        self._shared: set[int] = set()  # The storages that were handed back, and are still the recording's.
        self.missed = False

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        facts = FACTS.get(id(op)) or FACTS.of(op)
        kwargs = kwargs or {}
        if facts.composite and decomposes(facts, args):
            return decomposed(self, op, args, kwargs)
        if op is _TO_COPY and self._node.modes.autocast and args[0].requires_grad and _torch.is_leaf(args[0]):
            return op(*args, **kwargs)  # A cast that autocast may cache. Cached or not, it is a stranger.
        kernel = self._find(facts, args, kwargs)
        if kernel is not None and self._can_hand_back(kernel):
            result = handed_out(kernel.snapshot)
            self._shared.update(
                [_torch.storage_id(each.tensor) for each in snapshots_in(kernel.snapshot) if each.names]
            )
            if kernel.draw is not None:
                kernel.draw.generator.set_state(kernel.draw.after)
        elif kernel is not None and facts.secret_view and _torch.storage_id(args[0]) in self._shared:
            views = kernel.result
            result = _torch.alias(views) if isinstance(views, Tensor) else list(map(_torch.alias, views))
        else:
            if facts.has_effects and self._shared.intersection(_torch.storage_ids(written_by(facts, args, kwargs))):
                raise Inexact(f"`{self._node.name}` at {self._node.source} now writes to a value that it used to keep")
            result = facts.call(*args, **kwargs)
            if kernel is None and facts.writes and not facts.aliases_first:
                self._next = len(self._kernels)  # A tensor may no longer equal its counterpart.
            if facts.costly:
                self._spent.append(cost_of(op, args, kwargs, result))
            self.missed = self.missed or facts.costly or (kernel is None and not facts.free)
        self._alive.append(result)
        if type(result) in (tuple, list):
            for i, item in enumerate(result):
                self._counterparts[id(item)] = None if kernel is None else kernel.result[i]
        else:
            self._counterparts[id(result)] = None if kernel is None else kernel.result
        return result

    def _can_hand_back(self, kernel: Kernel) -> bool:
        if kernel.snapshot is None or (kernel.facts.statistics and self._runs_updates):
            return False
        return all([snapshot.is_intact for snapshot in snapshots_in(kernel.snapshot)])

    def _find(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel | None:
        for position in range(self._next, len(self._kernels)):
            kernel = self._kernels[position]
            if (
                kernel.facts is facts
                and len(args) == len(kernel.args)
                and self._match(args, kernel.args)
                and kwargs.keys() == kernel.kwargs.keys()
                and (not kwargs or self._match(kwargs.values(), kernel.kwargs.values()))
            ):
                self._next = position + 1
                return kernel
            if kernel.facts.writes and not kernel.facts.aliases_first:
                break
        return None

    def _match(self, new: Iterable[Any], old: Iterable[Any]) -> bool:
        for a, b in zip(new, old, strict=False):
            if isinstance(b, Tensor):
                counterpart = self._counterparts.get(id(a), _STRANGER)
                if counterpart is not b and not (counterpart is _STRANGER and self._stranger_matches(a, b)):
                    return False
            elif type(b) is list:
                if type(a) is not list or len(a) != len(b) or not self._match(a, b):
                    return False
            elif type(a) is not type(b) or (a != b and type(a) is not torch.UntypedStorage):
                return False
        return True

    def _stranger_matches(self, new: object, old: Tensor) -> bool:
        """A torch function meets other tensors only as literals and cached casts; a custom Function, from anywhere."""
        if self._node.kind is FUNCTION or not isinstance(new, Tensor) or new.is_nested or old.is_nested:
            return new is old
        return new.shape == old.shape and new.dtype == old.dtype
