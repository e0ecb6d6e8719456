"""Results that were computed from other results.

In eager PyTorch the gradient of `u` includes what flows back from a loss that was computed from it. A compiled
backward never forms that part alone. Its place is held, so that whoever asks for it gets an error, not the other part.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.batching import is_batched
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree


class _Local(threading.local):
    takes_parts = False


_local = _Local()


class _Like(NamedTuple):
    """A tensor's shape, dtype and device, without its memory."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Unformed(Tensor):
    """A gradient, of which only `parts` came from outside the compiled step."""

    parts: list[Tensor]
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, like: Tensor | _Like, parts: list[Tensor]) -> "Unformed":
        made = _torch.placeholder_like(cls, like)
        made.parts = parts
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{_MESSAGE}>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        first, aten = args[0], torch.ops.aten
        if op is aten.clone.default and _local.takes_parts:
            return _total(first.parts).expand(first.shape).clone()
        if op is aten.view.default:  # As `vmap` does before it adds.
            shape = torch.empty(first.shape, device="meta").view(args[1]).shape
            parts = [part.expand(first.shape).reshape(shape) for part in first.parts]
            return cls(_Like(shape, first.dtype, first.device), parts)
        if op is not aten.add.Tensor or kwargs:
            raise GraphSurgeonError(_MESSAGE)
        like = next(term for term in args if type(term) is cls)
        shape = torch.Size(np.broadcast_shapes(*[np.shape(term) for term in args]))
        parts = [part for term in args for part in (term.parts if type(term) is cls else [term])]
        return cls(_Like(shape, like.dtype, like.device), parts)


_MESSAGE = (
    "gs.compile does not form the gradient of a result from which the step computed another. Take that gradient "
    "inside the compiled function, or call the original to hook it or to retain it."
)


def outside_part(gradient: Tensor | None) -> Tensor | None:
    if type(gradient) is Unformed:
        return _total(gradient.parts) if gradient.parts else None
    if gradient is None or not is_batched(gradient):
        return gradient
    _local.takes_parts = True  # What `vmap` has wrapped may be unformed, and only a kernel gets through to it.
    try:
        return gradient.clone()
    finally:
        _local.takes_parts = False


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


class CompiledResult(torch.autograd.Function):
    """Gives a result an autograd edge to each of the results that it was computed from."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *parents: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parents = [_Like(parent.shape, parent.dtype, parent.device) for parent in parents]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None if gradient is None else Unformed(parent, []) for parent in ctx.parents]


def tied(result: Tensor, parents: Sequence[Tensor]) -> Tensor:
    return CompiledResult.apply(result, *parents) if parents else result
