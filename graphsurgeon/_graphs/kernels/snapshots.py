"""Kernels' results as the kernels gave them, kept without copying wherever nothing writes to them.

Copy-on-write would be simpler. But it moves a tensor's memory at its next write, which breaks NumPy views and CUDA
graphs that hold the address; it copies on whichever stream is current; and some kernels assert against it.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.strides import exact_copy


class Snapshot:
    """The result itself, until it is `set_apart`."""

    __slots__ = ("names", "shape", "tensor", "version")

    def __init__(self, result: Tensor) -> None:
        self.tensor, self.version = result, _torch.version(result)
        self.shape: Any = None  # That of the kernel's result, if `tensor` is only a view of it.
        self.names = [result]  # The tensors that count writes to this memory. Empty for a copy.

    def set_apart(self) -> None:
        if self.names:
            with _torch.no_function_modes(), _torch.no_dispatch_modes():
                self.tensor, self.names = exact_copy(self.tensor.detach()), []

    @property
    def is_intact(self) -> bool:
        return all([version == self.version for version in _torch.versions(self.names)])

    def handed_out(self) -> Tensor:
        """A new tensor. What was set apart is going to be written or given away again, so that gets a copy."""
        if self.names:
            return _torch.alias(self.tensor, self.shape)
        with _torch.no_dispatch_modes():
            return exact_copy(self.tensor if self.shape is None else self.tensor.view(self.shape))


def snapshots_in(kept: Tree) -> Iterator[Snapshot]:
    return (part for part in (kept if type(kept) in (tuple, list) else (kept,)) if type(part) is Snapshot)


def handed_out(kept: Tree) -> Tree:
    if type(kept) is Snapshot:
        return kept.handed_out()
    return type(kept)(map(handed_out, kept)) if type(kept) in (tuple, list) else kept
