"""Carry a sparse matrix along the element rules' relations, at a cost that follows its entries."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphsurgeon._graphs.elements.relations import (
    Dims,
    Gate,
    Gather,
    Groups,
    Mask,
    Matrix,
    Pairs,
    Relation,
    Reshape,
    Scan,
    Shape,
    Window,
)
from graphsurgeon._graphs.elements.rules.windows import _SparseConvolution

Csr: TypeAlias = Any  # SciPy's CSR, of Booleans. SciPy is imported only when it is needed.
Indices = NDArray[Any]
BYTES_PER_ENTRY = 64  # Indices, values, where to read each, and the copies made on the way.


def max_entries() -> int:
    """As many as fill a quarter of the machine's memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
    return memory // 4 // BYTES_PER_ENTRY


class TooLarge(Exception):
    """Raised before the entries are allocated."""

    def __init__(self, entries: int) -> None:
        self.entries = entries
        self.kernel = ""  # The one at which the pattern grew so large.


def require_room(entries: int) -> None:
    if entries > max_entries():
        raise TooLarge(entries)


def boolean_matrix(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((np.ones(len(rows), bool), (rows, columns)), shape=shape)


def _numbered(shape: Shape) -> Indices:
    return np.arange(math.prod(shape)).reshape(shape)


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


class Reach(NamedTuple):
    """For each element of a tensor, a row that marks the elements of the seed that reach it.

    Like a mask, it has size one along a dimension where it does not vary, so a sum that is broadcast stays one row.
    """

    shape: Shape
    matrix: Csr

    def taken(self, rows: Indices) -> "Reach":
        require_room(int(np.diff(self.matrix.indptr)[rows].sum(dtype=np.int64)))
        return Reach(rows.shape, self.matrix[rows.ravel()])

    def moved(self, move: Callable[[Any], Any]) -> "Reach":
        """`move` only moves the elements of a mask, so it shows where the rows go when it is given their numbers."""
        rows = move(_numbered(self.shape)[None])[0, ...]
        is_in_order = np.array_equal(rows.ravel(), np.arange(self.matrix.shape[0]))
        return Reach(rows.shape, self.matrix) if is_in_order else self.taken(rows)

    def expanded(self, shape: Shape) -> "Reach":
        return self if shape == self.shape else self.taken(np.broadcast_to(_numbered(self.shape), shape))

    def sent(self, sources: Indices, targets: Indices, shape: Shape, valid: Mask | None = None) -> "Reach":
        """Each of `targets`, in a tensor of this shape, gets the row of its counterpart in `sources`."""
        require_room(math.prod(np.broadcast_shapes(sources.shape, targets.shape)))
        sources, targets, valid = np.broadcast_arrays(sources, targets, True if valid is None else valid)
        links = boolean_matrix(targets[valid], sources[valid], (math.prod(shape), self.matrix.shape[0]))
        counts = links @ np.diff(self.matrix.indptr).astype(np.int64)
        require_room(int(counts.clip(max=self.matrix.shape[1]).sum()))
        return Reach(shape, links @ self.matrix)

    def merged(self, dims: Sequence[int]) -> "Reach":
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        return self if shape == self.shape else self.sent(_numbered(self.shape), _numbered(shape), shape)

    def gated(self, pattern: Mask) -> "Reach":
        if pattern.all():
            return self
        shape = np.broadcast_shapes(self.shape, pattern.shape)
        return self.sent(_numbered(self.shape), _numbered(shape), shape, pattern)

    def paired(self, dim: int, sources: Indices, targets: Indices, size: int) -> "Reach":
        shape = _resized(self.shape, dim, size)
        require_room(math.prod(_resized(shape, dim, len(sources))))
        sources = sources * (self.shape[dim] > 1)
        return self.sent(_numbered(self.shape).take(sources, dim), _numbered(shape).take(targets, dim), shape)

    def joined(self, other: "Reach") -> "Reach":
        shape = np.broadcast_shapes(self.shape, other.shape)
        matrix = self.expanded(shape).matrix + other.expanded(shape).matrix
        require_room(matrix.nnz)
        return Reach(shape, matrix)


def carried(reach: Reach, relation: Relation) -> Reach:
    """What `relation.forward` does to a mask, for all elements of the seed at once."""
    method: Any = relation.forward  # Of a reversed relation, this is the other's `backward`.
    carry = _CARRIERS.get(type(method.__self__))
    if carry is None:
        raise NotImplementedError
    return carry(reach, method.__self__, method.__name__ == "backward")


def _gate(reach: Reach, relation: Gate, backward: bool) -> Reach:
    return reach.gated(relation._pattern)


def _dims(reach: Reach, relation: Dims, backward: bool) -> Reach:
    sources = relation._targets if backward else relation._sources
    dropped = [dim for dim in range(len(reach.shape)) if dim not in sources]
    return reach.merged(dropped).moved(relation.backward if backward else relation.forward)


def _reshape(reach: Reach, relation: Reshape, backward: bool) -> Reach:
    return reach.moved(relation.backward if backward else relation.forward)


def _window(reach: Reach, relation: Window, backward: bool) -> Reach:
    if relation._is_whole or not backward:
        return reach.moved(relation.forward)
    part = np.arange(relation._size)[relation._index[-1]]
    return reach.paired(relation._axis - 1, np.arange(len(part)), part, relation._size)


def _pairs(reach: Reach, relation: Pairs, backward: bool) -> Reach:
    sources, starts, reached, size = relation._backward if backward else relation._forward
    return reach.paired(relation._axis - 1, sources, np.repeat(reached, np.diff(starts, append=len(sources))), size)


def _groups(reach: Reach, relation: Groups, backward: bool) -> Reach:
    dim, count = relation._axis - 1, relation._count
    if count == 1 or reach.shape[dim] == 1:
        return reach.merged([dim])
    old, new = np.arange(reach.shape[dim]), np.arange(relation._sizes[not backward])
    reach = reach.paired(dim, old, old // (len(old) // count), count)
    return reach.taken(_numbered(reach.shape).take(new // (len(new) // count), dim))


def _scan(reach: Reach, relation: Scan, backward: bool) -> Reach:
    dim = relation._axis - 1
    size = reach.shape[dim]
    # Only the positions that something reaches start a run of entries.
    counts = np.moveaxis(np.diff(reach.matrix.indptr).reshape(reach.shape), dim, 0)
    starts = np.flatnonzero(counts.reshape(size, -1).any(1))
    lengths = starts + 1 if backward else size - starts
    require_room(int(lengths.sum()))
    sources = np.repeat(starts, lengths)
    steps = np.arange(len(sources)) - np.repeat(lengths.cumsum() - lengths, lengths)
    return reach.paired(dim, sources, sources - steps if backward else sources + steps, size)


def _matrix(reach: Reach, relation: Matrix, backward: bool) -> Reach:
    pattern = relation._pattern.swapaxes(-1, -2) if backward else relation._pattern
    dim = len(reach.shape) - 1 - relation._rows
    if reach.shape[dim] == 1 or pattern.shape[-1] == 1:
        reached = np.asarray(pattern.any(-1, keepdims=True))
        return reach.merged([dim]).gated(reached if relation._rows else reached.swapaxes(-1, -2))
    batch = np.broadcast_shapes(reach.shape[:-2], pattern.shape[:-2])
    wide = (*batch, *reach.shape[-2:])
    shape = _resized(wide, dim, pattern.shape[-2])
    pattern = np.broadcast_to(pattern, (*batch, *pattern.shape[-2:]))
    require_room(int(np.count_nonzero(pattern)) * (wide[-1] if relation._rows else wide[-2]))
    *samples, new, old = np.nonzero(pattern)
    sources = np.moveaxis(np.broadcast_to(_numbered(reach.shape), wide), dim, -2)[(*samples, old)]
    return reach.sent(sources, np.moveaxis(_numbered(shape), dim, -2)[(*samples, new)], shape)


def _gather(reach: Reach, relation: Gather, backward: bool) -> Reach:
    coordinates, valid = relation._coordinates, relation._valid
    if not backward:
        reach = reach.merged([dim for dim, c in enumerate(coordinates) if c is None])
    whole = relation._source if backward else reach.shape
    shape = tuple(1 if c is None else size for c, size in zip(coordinates, whole, strict=True))
    places = np.zeros((1,) * len(relation._target), np.intp)
    for coordinate, size in zip(coordinates, shape, strict=True):
        if coordinate is not None and size > 1:
            places = np.asarray(places * size + coordinate)
    if backward:
        both = np.broadcast_shapes(reach.shape, places.shape, () if valid is None else valid.shape)
        return reach.sent(np.broadcast_to(_numbered(reach.shape), both), places, shape, valid)
    reach = reach.taken(places)
    return reach if valid is None else reach.gated(valid)


def _convolution(reach: Reach, relation: _SparseConvolution, backward: bool) -> Reach:
    stride, padding, dilation, transposed, _, groups = relation._options
    wide, narrow = reversed(relation._shapes) if transposed else relation._shapes
    weight, count = relation._weight.numpy(), len(wide) - 1
    outer, inner, *taps = (each.reshape(-1, *(1,) * count) for each in np.nonzero(weight))
    require_room(reach.shape[0] * len(outer) * math.prod(narrow[1:]))
    in_narrow, in_wide = outer, outer // (len(weight) // groups) * weight.shape[1] + inner
    inside = np.ones((), bool)
    for dim, steps in enumerate(np.indices(narrow[1:], sparse=True)):
        step, pad, gap = (option[dim % len(option)] for option in (stride, padding, dilation))
        positions = steps * step - pad + taps[dim] * gap
        inside = inside & (positions >= 0) & (positions < wide[dim + 1])
        in_narrow, in_wide = in_narrow * narrow[dim + 1] + steps, in_wide * wide[dim + 1] + positions
    sides = [(wide, in_wide), (narrow, in_narrow)]
    (source, old), (target, new) = sides if backward == bool(transposed) else sides[::-1]
    samples = np.arange(reach.shape[0]).reshape(-1, *(1,) * (count + 1))
    old, new = samples * math.prod(source) + old, samples * math.prod(target) + new
    return reach.expanded((len(samples), *source)).sent(old, new, (len(samples), *target), inside)


_CARRIERS: dict[type, Callable[[Reach, Any, bool], Reach]] = {
    Gate: _gate,
    Dims: _dims,
    Reshape: _reshape,
    Window: _window,
    Pairs: _pairs,
    Groups: _groups,
    Scan: _scan,
    Matrix: _matrix,
    Gather: _gather,
    _SparseConvolution: _convolution,
}
