"""The audit: watches the ATen kernels under one node, for its effects, its cost and its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.randomness import Draw, Generator, default_generator, same_state
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import Cost, cost_of
from graphsurgeon._graphs.kernels.facts import (
    FACTS,
    Facts,
    decomposed,
    decomposes,
    draws_privately,
    tensors_at,
    updates_statistics,
)
from graphsurgeon._graphs.kernels.snapshots import Snapshot


class Kernel(NamedTuple):
    """One ATen call that a node made, with what is needed to play it back."""

    facts: Facts
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tree  # Kept for its identity, by which later kernels refer to it. It may have been written since.
    snapshot: (
        Any  # The result with a `Snapshot` for each tensor. None for a kernel that is cheaper to run, or has to run.
    )
    draw: Draw | None


class Kernels:
    """What ran under one node."""

    __slots__ = ("inputs", "kernels")

    def __init__(self, inputs: Sequence[Tensor], kernels: list[Kernel]) -> None:
        self.inputs, self.kernels = inputs, kernels


class Audit(_torch.KernelMode):
    """Records the kernels of a node. Subclasses say what to do about what it finds."""

    def __init__(self) -> None:
        self.active = True  # Whether kernels belong to a node.
        self.born: set[int] = set()  # The storages that kernels made.
        self.kernels: list[Kernel] | None = None  # Set it to a list to keep results.
        self.copies = False  # Whether kept results may be written out of this mode's sight.
        self._snapshots: dict[int, list[Snapshot]] = {}  # By the storage that they share with a result.
        self.costs: list[Cost] = []
        self.draws: list[Draw] = []
        self.written: list[Tensor] = []
        self.updated: list[Tensor] = []  # Running statistics.

    def before_write(self, tensor: Tensor) -> None:
        """A kernel is about to write to `tensor`."""

    def before_statistics(self, tensor: Tensor) -> None:
        """A kernel is about to read, and perhaps to update, running statistics."""

    def after_draw(self, draw: Draw) -> None:
        """A kernel has used a generator."""

    def stray(self, facts: Facts, result: Tree) -> None:
        """A kernel ran outside of any node."""

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        facts = FACTS.get(id(op)) or FACTS.of(op)
        kwargs = kwargs or {}
        if facts.composite and decomposes(facts, args):
            return decomposed(self, op, args, kwargs)
        if not self.active:
            with _torch.no_function_modes():  # Between nodes the recorder is on, and would take this for a node.
                result, draw = self._with_effects(facts, args, kwargs)
        elif facts.has_effects:
            result, draw = self._with_effects(facts, args, kwargs)
        else:
            result, draw = facts.call(*args, **kwargs), None
        if facts.secret_write or not (facts.view or facts.writes):
            if isinstance(result, Tensor):
                self.born.add(_torch.storage_id(result))
            elif type(result) in (tuple, list):  # A cuDNN RNN also returns the buffer that holds its weights.
                self.born.update(_storages_in(result) - _storages_in(args))
        if not self.active:
            self.stray(facts, result)
            return result
        if facts.secret_view:
            for snapshot in self._snapshots.get(_torch.storage_id(args[0]), ()):
                snapshot.names += result if type(result) in (tuple, list) else (result,)
        if facts.costly:
            self.costs.append(cost_of(op, args, kwargs, result))
        if self.kernels is not None:
            kept = None if facts.free or facts.writes else self.snapshot(result)
            self.kernels.append(tuple.__new__(Kernel, (facts, args, kwargs, result, kept, draw)))
        return result

    def snapshot(self, result: Tree) -> Tree:
        if not isinstance(result, Tensor):
            return type(result)(map(self.snapshot, result)) if type(result) in (tuple, list) else result
        snapshot = Snapshot(result)
        if self.copies or not _torch.is_dense(result):
            snapshot.set_apart()
        else:
            self._snapshots.setdefault(_torch.storage_id(result), []).append(snapshot)
        return snapshot

    def set_apart(self, storage: int) -> None:
        """Keep the results in this memory as they are now."""
        for snapshot in self._snapshots.pop(storage, ()):
            snapshot.set_apart()

    def _with_effects(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Draw | None]:
        is_fresh_alias = facts.aliases_first and not args[0].untyped_storage().nbytes()
        for tensor in () if is_fresh_alias else tensors_at(facts.writes, args, kwargs):
            self.set_apart(_torch.storage_id(tensor))
            self.before_write(tensor)
            if self.active:
                self.written.append(tensor)
        for tensor in tensors_at(facts.statistics, args, kwargs):
            self.set_apart(_torch.storage_id(tensor))
            self.before_statistics(tensor)
            if self.active and updates_statistics(facts, args):
                self.updated.append(tensor)
        if not facts.random:
            return facts.call(*args, **kwargs), None
        generator = _generator(args, kwargs)
        before = generator.get_state()
        result = facts.call(*args, **kwargs)
        draw = Draw(generator, before, generator.get_state(), draws_privately(facts, args))
        self.after_draw(draw)
        # Drawing nothing this time says little (`rrelu` draws by value), unless a dropout rate of zero is the reason.
        if facts.has_dropout and not draw.is_private and same_state(before, draw.after):
            return result, None
        if self.active:
            self.draws.append(draw)
        return result, draw


def _storages_in(values: Sequence[Any]) -> set[int]:
    items = (item for value in values for item in (value if type(value) is list else (value,)))
    return {_torch.storage_id(item) for item in items if isinstance(item, Tensor)}


def _generator(args: Sequence[Any], kwargs: dict[str, Any]) -> Generator:
    device = kwargs.get("device")
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
        if device is None and isinstance(value, Tensor):
            device = value.device
    return default_generator(device or torch.device("cpu"))
