"""The tensor that the user's code holds while its rows are shared, and the memory that its views have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._train.share.kept import Bypassed
from graphsurgeon._train.share.kernel import Value, whole
from graphsurgeon._train.share.layouts import laid_out
from graphsurgeon._train.share.rows import Shape


class SharedMemory:
    """What a tensor and its views would share in eager PyTorch."""

    __slots__ = ("is_leaf", "is_read", "is_settled", "writes")

    def __init__(self) -> None:
        self.writes = 0
        self.is_settled = False  # Whether it has become the memory of an ordinary tensor, for good.
        self.is_read = False  # Whether gradients flow back to it past the tensors that it may yet become.
        self.is_leaf = False  # Whether the call made it require grad.


class Cell:
    """The present value of one tensor. A view's is made again from its parent's, after any write."""

    __slots__ = ("is_detached", "memory", "parent", "remake", "seen", "strides", "value")

    def __init__(
        self, value: Value, strides: Shape, parent: Cell | None = None, remake: Callable[[Value], Value] | None = None
    ) -> None:
        self.value, self.strides, self.parent, self.remake = value, strides, parent, remake
        self.memory: SharedMemory = SharedMemory() if parent is None else parent.memory
        self.seen, self.is_detached = self.memory.writes, False

    @property
    def root(self) -> Cell:
        cell = self
        while cell.parent is not None:
            cell = cell.parent
        return cell

    def get(self) -> Value:
        if self.seen != self.memory.writes and self.parent is not None and self.remake is not None:
            self.value, self.seen = self.remake(self.parent.get()), self.memory.writes
        return self.value

    def settled(self) -> Tensor:
        """From now on it is an ordinary tensor, and its views are that one's."""
        if not self.memory.is_settled:
            root = self.root
            with torch.enable_grad():
                made = whole(root.value, root.strides)
                is_kept = getattr(root.value, "deferred", None) is not None  # For others that are deferred.
                root.value = laid_out(made.clone() if is_kept else made, root.strides)
                if self.memory.is_read and root.value.requires_grad:
                    root.value = Bypassed.apply(root.value)
            self.memory.is_settled = True
            self.memory.writes += 1
        value = self.get()
        assert isinstance(value, Tensor)
        return value


class Shared(Tensor):
    """It has a shape and no elements. Its history is that of its cell's value.

    It requires grad when that does, since composite ops choose their kernels so, but autograd is kept from seeing it.
    """

    cell: Cell
    handle: Callable[..., Any]  # These two are set by the modules that build on this one.
    handle_unseen: Callable[..., Any]

    @staticmethod
    def of(cell: Cell) -> Shared:
        value = cell.value
        tensor = wrappers.shell(
            Shared, value.shape, cell.strides, value, value.requires_grad and not cell.memory.is_settled
        )
        tensor.cell = cell
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Shared.handle(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Shared.handle_unseen(op, args, kwargs or {})


def standing_for(tensor: Tensor) -> Shared:
    """It hides a tensor's history from a layer of autograd that would overwrite it."""
    cell = Cell(tensor, tensor.stride())
    cell.memory.is_settled = True
    return Shared.of(cell)


def made_ordinary(tensor: Shared) -> Tensor:
    """Make the object that the user holds be its whole value. If PyTorch holds it too, it stays a stand-in for that."""
    cell = tensor.cell
    cell.settled()
    alone = Cell(object(), ())  # type: ignore[arg-type]
    is_alone = sys.getrefcount(cell.value) == sys.getrefcount(alone.value)
    value = cell.settled()
    if not is_alone or wrappers.is_held(value) or type(value) is not Tensor:  # Others must not see it change.
        with torch.enable_grad():
            value = value.view_as(value) if value.requires_grad else _torch.alias(value)
    if not wrappers.turn_into(tensor, value):
        cell.value, cell.memory.is_read = value, True
        return value
    del vars(tensor)["cell"]
    cell.value = tensor
    return tensor
