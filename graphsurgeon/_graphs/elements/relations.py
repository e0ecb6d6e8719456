"""Relations between the elements of two tensors, which carry Boolean masks in both directions.

A mask has one axis for a batch of questions, and then the tensor's. An axis along which it does not vary has size one,
so most masks are tiny. They are NumPy arrays, since small ops are quicker there and need no device.
"""

import functools
import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Positions = NDArray[np.intp]
Shape = tuple[int, ...]
MIXED = -1  # Positions along a dimension touch one another, or are not all treated alike.
_Scalar = TypeVar("_Scalar", bound=np.generic)


class Relation(Protocol):
    """Which elements of a source tensor touch which of a target."""

    def forward(self, mask: Mask) -> Mask:
        """The elements of the target that the marked ones of the source touch."""

    def backward(self, mask: Mask) -> Mask:
        """The elements of the source that touch the marked ones of the target."""

    def source_of(self, dim: int) -> int | None:
        """The source's dimension that one of the target runs along, or `MIXED`. None if all positions read the same."""


class _AlongOne:
    """Base of the relations that leave all dimensions but one as they are."""

    _axis: int

    def source_of(self, dim: int) -> int | None:
        return MIXED if dim + 1 == self._axis else dim


def _at(axis: int, index: slice | Positions) -> tuple[slice | Positions, ...]:
    return (*[slice(None)] * axis, index)


def compact(array: NDArray[_Scalar], start: int = 1) -> NDArray[_Scalar]:
    """Cut each axis along which the array is constant to size one."""
    size = array.size
    for axis in range(start, array.ndim):
        if array.shape[axis] > 1:
            first = array[_at(axis, slice(1))]
            if not array.strides[axis] or (
                (array[_at(axis, slice(-1, None))] == first).all() and (array == first).all()
            ):
                array = first
    return array if array.size == size else array.copy()


def union(a: Mask | None, b: Mask) -> Mask:
    return b if a is None or a is b else compact(a | b)


def any_over(mask: Mask, axes: Sequence[int]) -> Mask:
    axes = tuple(axis for axis in axes if mask.shape[axis] > 1)
    return mask.any(axes, keepdims=True) if axes else mask  # type: ignore[return-value]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Reverse:
    """A relation with its source and target swapped."""

    def __init__(self, relation: Relation) -> None:
        self.forward, self.backward = relation.backward, relation.forward
        self._relation = relation

    def source_of(self, dim: int) -> int | None:
        if isinstance(relation := self._relation, Reshape):
            return Reshape(relation._target, relation._source).source_of(dim)
        if isinstance(relation, Gather):
            return next((own for own in range(len(relation._target)) if relation.source_of(own) == dim), MIXED)
        return relation.source_of(dim) if isinstance(relation, _AlongOne) else MIXED


class Gate:
    """Each element touches its counterpart where `pattern`, which broadcasts to the tensor, is true."""

    def __init__(self, pattern: Mask) -> None:
        self._pattern = pattern

    def forward(self, mask: Mask) -> Mask:
        return compact(mask & self._pattern)

    backward = forward

    def source_of(self, dim: int) -> int | None:
        return MIXED


class Dims:
    """Dimension `d` of the target runs along `sources[d]` of the source. Along all others, everything touches."""

    def __init__(self, ndim: int, sources: tuple[int | None, ...]) -> None:
        self._sources = sources
        self._targets = tuple(sources.index(dim) if dim in sources else None for dim in range(ndim))

    def forward(self, mask: Mask) -> Mask:
        return _rearranged(mask, self._sources)

    def backward(self, mask: Mask) -> Mask:
        return _rearranged(mask, self._targets)

    def source_of(self, dim: int) -> int | None:
        return self._sources[dim]


@functools.cache
def _axes(ndim: int, sources: tuple[int | None, ...]) -> tuple[list[int], list[int]]:
    kept = [dim + 1 for dim in sources if dim is not None]
    dropped = [axis for axis in range(1, ndim) if axis not in kept]
    return dropped, [0, *kept, *dropped]


def _rearranged(mask: Mask, sources: tuple[int | None, ...]) -> Mask:
    dropped, order = _axes(mask.ndim, sources)
    reduced = any_over(mask, dropped)
    shape = (len(mask), *[1 if dim is None else mask.shape[dim + 1] for dim in sources])
    if shape == mask.shape and reduced is mask and order == sorted(order):
        return mask
    result = reduced.transpose(order).reshape(shape)
    return result if reduced is mask else compact(result)


@functools.lru_cache(maxsize=4096)
def blocks_of(source: Shape, target: Shape) -> list[tuple[range, range]]:
    """The smallest runs of dimensions that a reshape turns into one another."""
    found, i, j = [], 0, 0
    while i < len(source) or j < len(target):
        first, second = i, j
        if i < len(source) and source[i] == 1:
            i, j = i + 1, j + (j < len(target) and target[j] == 1)
        elif j < len(target) and target[j] == 1:
            j += 1
        else:
            i, j = i + 1, j + 1
            while (a := math.prod(source[first:i])) != (b := math.prod(target[second:j])):
                i, j = (i + 1, j) if a < b else (i, j + 1)
        found.append((range(first, i), range(second, j)))
    return found


class Reshape:
    """Each element touches the one at the same place in row-major order."""

    def __init__(self, source: Shape, target: Shape) -> None:
        self._source, self._target = source, target

    def forward(self, mask: Mask) -> Mask:
        return _reshaped(mask, self._source, self._target)

    def backward(self, mask: Mask) -> Mask:
        return _reshaped(mask, self._target, self._source)

    def source_of(self, dim: int) -> int | None:
        old, new = next(block for block in blocks_of(self._source, self._target) if dim in block[1])
        return old[0] if len(old) == len(new) == 1 else MIXED


def _reshaped(mask: Mask, source: Shape, target: Shape) -> Mask:
    wide, shape, is_split = [len(mask)], [len(mask)], False
    for old, new in blocks_of(source, target):
        varies = any([mask.shape[dim + 1] > 1 for dim in old])
        wide += [source[dim] if varies else 1 for dim in old]
        shape += [target[dim] if varies else 1 for dim in new]
        is_split = is_split or (varies and len(new) > 1)
    result = (mask if tuple(wide) == mask.shape else np.broadcast_to(mask, wide)).reshape(shape)
    return compact(result) if is_split else result


class Window(_AlongOne):
    """Along `dim`, the target is the part `index` of the source, which has `size` elements."""

    def __init__(self, dim: int, index: slice, size: int) -> None:
        self._axis, self._size, self._index = dim + 1, size, _at(dim + 1, index)
        self._is_whole = len(range(size)[index]) == size

    def source_of(self, dim: int) -> int | None:
        return dim if self._is_whole else super().source_of(dim)

    def forward(self, mask: Mask) -> Mask:
        return mask if self._is_whole or mask.shape[self._axis] == 1 else compact(mask[self._index])

    def backward(self, mask: Mask) -> Mask:
        if self._is_whole:
            return mask
        result = np.zeros(_resized(mask.shape, self._axis, self._size), bool)
        result[self._index] = mask
        return result


class Pairs(_AlongOne):
    """Along `dim`, element `sources[k]` touches element `targets[k]`."""

    def __init__(self, dim: int, sources: Positions, targets: Positions, sizes: tuple[int, int]) -> None:
        self._axis = dim + 1
        self._forward, self._backward = _grouped(sources, targets, sizes[1]), _grouped(targets, sources, sizes[0])

    def forward(self, mask: Mask) -> Mask:
        return self._spread(mask, *self._forward)

    def backward(self, mask: Mask) -> Mask:
        return self._spread(mask, *self._backward)

    def _spread(self, mask: Mask, taken: Positions, starts: Positions, reached: Positions, size: int) -> Mask:
        axis = self._axis
        if mask.shape[axis] == 1 and len(reached) == size:
            return mask
        result = np.zeros(_resized(mask.shape, axis, size), bool)
        if len(reached):
            is_uniform = mask.shape[axis] == 1
            result[_at(axis, reached)] = (
                mask if is_uniform else np.logical_or.reduceat(mask.take(taken, axis), starts, axis)
            )
        return compact(result)


def _grouped(sources: Positions, targets: Positions, size: int) -> tuple[Positions, Positions, Positions, int]:
    order = np.argsort(targets, kind="stable")
    reached, starts = np.unique(targets[order], return_index=True)
    return sources[order], starts, reached, size


class Groups(_AlongOne):
    """Along `dim`, both sides fall into `count` equal groups, and everything within a group touches."""

    def __init__(self, dim: int, count: int, sizes: tuple[int, int]) -> None:
        self._axis, self._count, self._sizes = dim + 1, count, sizes

    def forward(self, mask: Mask) -> Mask:
        return self._spread(mask, self._sizes[1])

    def backward(self, mask: Mask) -> Mask:
        return self._spread(mask, self._sizes[0])

    def _spread(self, mask: Mask, size: int) -> Mask:
        axis, count = self._axis, self._count
        if count == 1 or mask.shape[axis] == 1:
            return any_over(mask, [axis])
        grouped = mask.reshape(*mask.shape[:axis], count, -1, *mask.shape[axis + 1 :]).any(axis + 1)
        return compact(np.repeat(grouped, size // count, axis))


class Scan(_AlongOne):
    """Along `dim`, each element touches itself and all later ones."""

    def __init__(self, dim: int) -> None:
        self._axis = dim + 1

    def forward(self, mask: Mask) -> Mask:
        return compact(np.logical_or.accumulate(mask, self._axis))

    def backward(self, mask: Mask) -> Mask:
        return np.flip(self.forward(np.flip(mask, self._axis)), self._axis)


class Matrix:
    """Along the last dimension, or with `rows` the one before, `j` touches `i` where `pattern[..., i, j]` is true."""

    def __init__(self, pattern: Mask, rows: bool, ndim: int) -> None:
        self._pattern, self._rows, self._ndim = pattern, rows, ndim

    def source_of(self, dim: int) -> int | None:
        return MIXED if self._pattern.size > 1 else None if dim == self._ndim - 1 - self._rows else dim

    def forward(self, mask: Mask) -> Mask:
        return self._product(self._pattern, mask)

    def backward(self, mask: Mask) -> Mask:
        return self._product(self._pattern.swapaxes(-1, -2), mask)

    def _product(self, pattern: Mask, mask: Mask) -> Mask:
        columns = mask if self._rows else mask.swapaxes(-1, -2)
        if columns.shape[-2] == 1 or pattern.shape[-1] == 1:
            result = any_over(pattern, [-1]) & any_over(columns, [-2])
        else:  # The questions become columns, so that this is one large product.
            wide = np.moveaxis(columns, 0, -1).reshape(*columns.shape[1:-1], -1)
            counts = pattern.astype(np.float32) @ wide.astype(np.float32)
            result = np.moveaxis((counts > 0).reshape(*counts.shape[:-1], -1, len(columns)), -1, 0)
        return compact(result if self._rows else result.swapaxes(-1, -2))


class Gather:
    """Each element of the target is the source's at `coordinates`, which broadcast to the target's shape.

    A coordinate of None may be anything. Where `valid` is false, the element comes from nowhere.
    """

    def __init__(
        self, source: Shape, target: Shape, coordinates: Sequence[Positions | None], valid: Mask | None = None
    ) -> None:
        self._source, self._target, self._valid = source, target, valid
        self._coordinates = [c if c is None else compact(_with_ndim(c, len(target)), 0) for c in coordinates]

    def forward(self, mask: Mask) -> Mask:
        mask = any_over(mask, [dim + 1 for dim, c in enumerate(self._coordinates) if c is None])
        zero = np.zeros((1,) * len(self._target), np.intp)
        index = [c if size > 1 else zero for c, size in zip(self._coordinates, mask.shape[1:], strict=True)]
        result = mask[(slice(None), *index)] if index else mask.reshape(len(mask), *zero.shape)
        return compact(result if self._valid is None else result & self._valid)

    def backward(self, mask: Mask) -> Mask:
        if self._valid is not None:
            mask = mask & self._valid
        varying = {dim: c for dim, c in enumerate(self._coordinates) if c is not None and self._source[dim] > 1}
        varying = {dim: c for dim, c in varying.items() if not self._runs_uniformly(dim, c, varying, mask)}
        shape = np.broadcast_shapes((1,) * len(self._target), *(c.shape for c in varying.values()))
        mask = any_over(mask, [axis + 1 for axis, size in enumerate(shape) if size == 1])
        questions, *places = np.nonzero(np.broadcast_to(mask, (len(mask), *shape)))
        sizes = [size if dim in varying else 1 for dim, size in enumerate(self._source)]
        index = [np.broadcast_to(varying[d], shape)[tuple(places)] if d in varying else 0 for d in range(len(sizes))]
        result = np.zeros((len(mask), *sizes), bool)
        result[(questions, *index)] = True
        return compact(result)

    def source_of(self, dim: int) -> int | None:
        varying = [(own, c) for own, c in enumerate(self._coordinates) if c is not None and c.shape[dim] > 1]
        if self._valid is not None or len(varying) > 1:
            return MIXED
        if not varying:
            return None
        own, coordinate = varying[0]
        return own if np.array_equal(coordinate.ravel(), np.arange(self._target[dim])) else MIXED

    def _runs_uniformly(self, dim: int, coordinate: Positions, others: dict[int, Positions], mask: Mask) -> bool:
        """Whether it alone counts along one dimension of the target, along which the mask does not vary."""
        size = self._source[dim]
        if coordinate.size != size or size not in coordinate.shape:
            return False
        along = coordinate.shape.index(size)
        return (
            mask.shape[along + 1] == 1
            and sum(other.shape[along] > 1 for other in others.values()) == 1
            and np.array_equal(coordinate.ravel(), np.arange(size))
        )


def _with_ndim(array: Positions, ndim: int) -> Positions:
    return array.reshape((1,) * (ndim - array.ndim) + array.shape)


def counting(size: int, dim: int, ndim: int) -> Positions:
    """The coordinate along one dimension."""
    return np.arange(size).reshape(_resized((1,) * ndim, dim, size))


def along(sets: Mask, dim: int, ndim: int) -> Mask:
    """A mask for each row of `sets`, which marks positions along one dimension."""
    return sets.reshape(len(sets), *_resized((1,) * ndim, dim, sets.shape[1]))


def bit_sets(count: int) -> Mask:
    """For each bit, the positions that have it set, and then for each those that do not. Any two are parted by some."""
    bits = (np.arange(count) >> np.arange(max(1, (count - 1).bit_length()))[:, None]) & 1 == 1
    return np.concatenate([bits, ~bits])
