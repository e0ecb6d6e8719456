"""Where the elements of a tensor lie in its memory, and tensors that lie as a recorded one did."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch


class Placement(NamedTuple):
    """Where a tensor's elements lie in its storage, as `as_strided` takes it."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @property
    def end(self) -> int:
        """The first address past its elements."""
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share an address."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += (size - 1) * stride
    return False


def copy_as(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy with these strides, or a contiguous one if they overlap."""
    if overlaps(tensor.shape, strides):
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def unexpanded(tensor: Tensor) -> Tensor:
    """The part of it that can be written: each element once."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def exact_copy(tensor: Tensor) -> Tensor:
    """With the very same strides. The history is a clone's."""
    if not _torch.is_dense(tensor) or (tensor.is_contiguous() and tensor.numel()):
        return tensor.clone()
    if tensor.requires_grad and torch.is_grad_enabled() and overlaps(tensor.shape, tensor.stride()):
        return tensor.clone()  # Each element has a gradient of its own.
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    unexpanded(copy).copy_(unexpanded(tensor))
    return copy


def laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`tensor`, or if its elements lie otherwise, a copy with these strides."""
    now = tensor.stride()
    if now == strides or all(a == b or size == 1 for a, b, size in zip(now, strides, tensor.shape, strict=True)):
        return tensor
    return copy_as(tensor, strides)


def box_in(inner: Placement, outer: Placement) -> tuple[slice, ...] | None:
    """The slices of `outer` that are the elements of `inner`, in their order, if there are such."""
    if 0 in inner.shape:
        return None
    rest, starts = inner.offset - outer.offset, [0] * len(outer.shape)
    for dim in sorted(range(len(starts)), key=outer.strides.__getitem__, reverse=True):
        if outer.shape[dim] > 1:
            if not outer.strides[dim]:
                return None
            starts[dim], rest = divmod(rest, outer.strides[dim])
    wanted = [(size, stride) for size, stride in zip(inner.shape, inner.strides, strict=True) if size > 1]
    box = []
    for start, size, stride in zip(starts, outer.shape, outer.strides, strict=True):
        length = wanted.pop(0)[0] if wanted and size > 1 and wanted[0][1] == stride else 1
        if not 0 <= start <= size - length:
            return None
        box.append(slice(start, start + length))
    return None if rest or wanted else tuple(box)


def overlay(old: Tensor | None, new: Tensor, at: Placement, out: Placement, in_place: bool = False) -> Tensor:
    """What a tensor that lies at `out` and holds `old` shows once `new` is written to `at`."""
    if old is not None and (box := box_in(at, out)) is not None:
        result = old if in_place else old.clone()
        result[box] = new.reshape(result[box].shape)
        return result
    if 0 in at.shape or 0 in out.shape:
        return new.new_zeros(out.shape) if old is None else old.clone()
    start = min(at.offset, out.offset)
    memory = new.new_zeros(max(at.end, out.end) - start)
    for tensor, place in ((old, out), (new, at)):
        if tensor is not None:
            once = tuple(slice(None if stride else 1) for stride in place.strides)
            memory.as_strided(place.shape, place.strides, place.offset - start)[once].copy_(tensor[once])
    return memory.as_strided(out.shape, out.strides, out.offset - start)
