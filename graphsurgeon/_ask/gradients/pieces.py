"""The forms in which one use of a shared tensor holds its per-sample gradients, mostly without building them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from graphsurgeon._ask.gradients.sample_masks import NOBODY
from graphsurgeon._base._torch import AutogradNode

CHUNK_ELEMENTS = 2**23


class Piece(Protocol):
    """One term of a shared tensor's per-sample gradients."""

    def samples(self, rows: slice) -> Tensor:
        """The gradients of these samples, stacked, in memory of their own unless the piece is `Stacked`."""

    def weighted(self, weights: Tensor) -> Tensor:
        """Their weighted sum."""


def _scaled(tensor: Tensor, weights: Tensor) -> Tensor:
    return tensor * weights.to(tensor.dtype).view(-1, *[1] * (tensor.ndim - 1))


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


class Stacked:
    """Gradients that are already built, with the samples along the first dimension."""

    def __init__(self, gradients: Tensor) -> None:
        self.gradients = gradients

    def samples(self, rows: slice) -> Tensor:
        return self.gradients[rows]

    def weighted(self, weights: Tensor) -> Tensor:
        return torch.tensordot(weights.to(self.gradients.dtype), self.gradients, 1)


class Outer:
    """Each sample's gradient is `left.T @ right`, both (samples, rows, width).

    With `size`, `left` is (samples, rows) indices that stand for one-hot rows of that width.
    """

    def __init__(self, left: Tensor, right: Tensor, size: int | None = None) -> None:
        self.left, self.right, self.size = left, right, size

    def samples(self, rows: slice, out: Tensor | None = None) -> Tensor:
        left, right = self.left[rows], self.right[rows]
        if self.size is None:
            return torch.mul(left.mT, right, out=out) if left.shape[1] == 1 else torch.bmm(left.mT, right, out=out)
        out = right.new_zeros(len(right), self.size, right.shape[2]) if out is None else out.zero_()
        return out.scatter_add_(1, left[..., None].expand_as(right), right)

    def weighted(self, weights: Tensor) -> Tensor:
        left, right = self.left.flatten(0, 1), _scaled(self.right, weights).flatten(0, 1)
        if self.size is None:
            return left.T @ right
        return right.new_zeros(self.size, right.shape[1]).index_add_(0, left, right)

    def band(self, band: range) -> "Outer":
        """The piece for these rows of the shared matrix."""
        if self.size is None:
            return Outer(self.left[..., band.start : band.stop], self.right)
        places = self.left - band.start
        inside = (places >= 0) & (places < len(band))
        return Outer(places * inside, self.right.where(inside[..., None], 0), len(band))


def row_products(first: Outer, second: Outer, rows: slice) -> Tensor:
    """For each of these samples, the inner products of one piece's rows' gradients with the other's."""
    if first.size is not None and second.size is None:
        return row_products(second, first, rows).mT
    a, b = widened(first.left[rows]), widened(second.left[rows])
    if second.size is None:
        lefts = a @ b.mT
    elif first.size is None:
        lefts = a.gather(2, b[:, None].expand(-1, a.shape[1], -1))
    else:
        lefts = a[:, :, None] == b[:, None]
    return lefts * (widened(first.right[rows]) @ widened(second.right[rows]).mT)


class Routed:
    """For a stack of matrices, such as experts, each of which has rows of its own."""

    def __init__(self, parts: list[Outer]) -> None:
        self.parts = parts

    def samples(self, rows: slice) -> Tensor:
        return torch.stack([part.samples(rows) for part in self.parts], 1)

    def weighted(self, weights: Tensor) -> Tensor:
        return torch.stack([part.weighted(weights) for part in self.parts])


def merged(pieces: Sequence[Piece]) -> list[Piece]:
    """The same sum in fewer pieces: the steps of a recurrence become one product."""
    groups: dict[Any, list[Any]] = {}
    for piece in pieces:
        kind = (
            (piece.size, piece.right.dtype)
            if isinstance(piece, Outer)
            else Stacked
            if isinstance(piece, Stacked)
            else piece
        )
        groups.setdefault(kind, []).append(piece)
    result: list[Piece] = []
    for kind, (first, *rest) in groups.items():
        if rest and kind is Stacked:
            total = widened(first.gradients) + rest.pop().gradients
            for piece in rest:
                total += piece.gradients
            first = Stacked(total)
        elif rest:
            left, right = (torch.cat([getattr(p, side) for p in (first, *rest)], 1) for side in ("left", "right"))
            first = Outer(left, right, first.size)
        result.append(first)
    return result


class Convolved:
    """`inputs` and `grads` are (samples, images of each, channels, ...)."""

    def __init__(
        self, inputs: Tensor, grads: Tensor, shape: Sequence[int], options: Sequence[Any], groups: int
    ) -> None:
        self._inputs, self._grads, self._shape, self._options, self._groups = inputs, grads, shape, options, groups

    def _weight_gradient(self, grads: Tensor, inputs: Tensor, copies: int) -> Tensor:
        weight = inputs.new_empty(copies * self._shape[0], *self._shape[1:])
        wanted = [False, True, False]
        return torch.ops.aten.convolution_backward(
            grads, inputs, weight, None, *self._options, copies * self._groups, wanted
        )[1]

    def samples(self, rows: slice) -> Tensor:
        """Each sample becomes a group of channels."""
        grads, inputs = (tensor[rows].transpose(0, 1) for tensor in (self._grads, self._inputs))
        count = grads.shape[1]
        return self._weight_gradient(grads.flatten(1, 2), inputs.flatten(1, 2), count).unflatten(0, (count, -1))

    def weighted(self, weights: Tensor) -> Tensor:
        return self._weight_gradient(_scaled(self._grads, weights).flatten(0, 1), self._inputs.flatten(0, 1), 1)


class AnyNode:
    """The general path: an autograd node is called once for each sample, on that sample's part of the gradient."""

    def __init__(
        self, node: AutogradNode, position: int, grads: list[Any], owners: list[Any], shape: tuple[int, ...], count: int
    ) -> None:
        self._node, self._position, self._grads, self._shape, self._count = node, position, grads, shape, count
        self._owners = [
            None if g is None else torch.from_numpy(o).to(g.device) for g, o in zip(grads, owners, strict=True)
        ]

    def _call(self, part: Callable[..., Tensor]) -> Tensor:
        grads = [
            None if grad is None else part(grad, owners) for grad, owners in zip(self._grads, self._owners, strict=True)
        ]
        found = call_node(self._node, grads)[self._position]
        some = next(grad for grad in grads if grad is not None)
        return some.new_zeros(self._shape) if found is None else found.to_dense().sum_to_size(self._shape)

    def samples(self, rows: slice) -> Tensor:
        chosen = range(self._count)[rows]
        return torch.stack([self._call(lambda grad, owners, i=i: grad.where(owners == i, 0)) for i in chosen])

    def weighted(self, weights: Tensor) -> Tensor:
        return self._call(lambda grad, owners: (grad * weights[owners].to(grad.dtype)).where(owners != NOBODY, 0))


def call_node(node: AutogradNode, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The gradients that a native node passes on, before the engine sums them over broadcast dimensions."""
    found = node(*grads)
    return found if isinstance(found, tuple) else (found,)
