"""Variants of a value, held as the rows in which they differ from the recorded one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphsurgeon._graphs.kernels.graph import Value

Dims = tuple[int, ...]
Flat = NDArray[np.intp]


class RowSet(NamedTuple):
    """A selection of rows. Each is a variant with a position along each of `dims`, and spans all other dimensions."""

    dims: Dims  # Ascending, and none of size one.
    sizes: Dims
    flat: Flat  # Positions in an array of shape (variants, *sizes). Their variants ascend.

    @classmethod
    def at(cls, shape: Sequence[int], variants: Flat, places: dict[int, Any]) -> "RowSet":
        dims = tuple(sorted(dim for dim in places if shape[dim] > 1))
        for dim in dims:
            variants = variants * shape[dim] + places[dim]
        return cls(dims, tuple(shape[dim] for dim in dims), variants.ravel())

    def places(self) -> tuple[Flat, dict[int, Flat]]:
        rest, places = self.flat, {}
        for dim, size in zip(reversed(self.dims), reversed(self.sizes), strict=True):
            rest, places[dim] = np.divmod(rest, size)
        return rest, places

    def split(self, shape: Sequence[int], more: Sequence[int]) -> "RowSet":
        """Each row as its parts along `more` dimensions."""
        variants, places = self.places()
        grid = np.indices([shape[dim] for dim in more]).reshape(len(more), 1, -1)
        places = {dim: place[:, None] for dim, place in places.items()} | dict(zip(more, grid, strict=True))
        return RowSet.at(shape, variants[:, None], places)

    def shape_of(self, shape: Sequence[int]) -> list[int]:
        return [len(self.flat), *[1 if dim in self.dims else size for dim, size in enumerate(shape)]]


class Patch(NamedTuple):
    """The rows of one value that differ from the recording, and what they hold instead."""

    rows: RowSet
    values: Tensor  # Of shape `rows.shape_of(...)`. Nothing writes to it.


def beside(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    """The array on the tensor's device. A blocking copy would wait for all that is queued there."""
    return torch.from_numpy(array).to(tensor.device, non_blocking=tensor.is_cuda)


def picked(tensor: Tensor, index: Flat, dim: int = 0) -> Tensor:
    if len(index) and index[-1] - index[0] == len(index) - 1 and (index[1:] > index[:-1]).all():
        return tensor.narrow(dim, int(index[0]), len(index))
    if not tensor.is_contiguous():  # `index_select` would first copy all of it, such as a whole transposed weight.
        where: tuple[slice | Tensor, ...] = (*[slice(None)] * (dim % tensor.ndim), beside(tensor, index))
        return tensor[where]
    return tensor.index_select(dim, beside(tensor, index))


def table_of(batch: Tensor, dims: Sequence[int]) -> Tensor:
    """A batch of tensors as one of their rows along `dims`."""
    if not dims:
        return batch
    shape = [1 if dim in dims else size for dim, size in enumerate(batch.shape[1:])]
    return batch.movedim([dim + 1 for dim in dims], list(range(1, len(dims) + 1))).reshape(-1, *shape)


class Patches(dict[Value, Patch]):
    """The changed rows of each value, for a chunk of variants. Every other row is read from the recording."""

    def __init__(self, count: int, tables: dict[Any, Any]) -> None:
        """`tables` keeps what is worked out of the recording from one chunk of variants to the next."""
        self.count, self.tables = count, tables

    def _recorded(self, value: Value, rows: RowSet) -> Tensor:
        """In memory of its own."""
        if (value, rows.dims) not in self.tables:
            self.tables[value, rows.dims] = table_of(value.tensor()[None], rows.dims).contiguous()
        table = self.tables[value, rows.dims]
        return table.index_select(0, beside(table, rows.flat % len(table)))

    def take(self, value: Value, rows: RowSet) -> Tensor:
        patch = self.get(value)
        if patch is None:
            return self._recorded(value, rows)
        own = patch.rows
        if own.dims == rows.dims and (own.flat is rows.flat or np.array_equal(own.flat, rows.flat)):
            return patch.values
        if finer := [dim for dim in own.dims if dim not in rows.dims]:
            parts = self.take(value, rows.split(value.shape, finer))
            rest = [size for dim, size in enumerate(parts.shape[1:]) if dim not in finer]
            parts = parts.reshape(len(rows.flat), *[value.shape[dim] for dim in finer], *rest)
            return parts.movedim(list(range(1, len(finer) + 1)), [dim + 1 for dim in finer])

        lookup = np.full(self.count * math.prod(own.sizes), -1)
        lookup[own.flat] = np.arange(len(own.flat))
        more = [dim for dim in rows.dims if dim not in own.dims]
        variants, places = rows.places() if more else (rows.flat, {})
        found = lookup[
            RowSet.at(value.shape, variants, {dim: places[dim] for dim in own.dims}).flat if more else rows.flat
        ]
        hits = np.flatnonzero(found >= 0)
        found = RowSet.at(value.shape, found, {dim: places[dim] for dim in more}).flat
        changed = picked(table_of(patch.values, more), found[hits])
        if len(hits) == len(found):
            return changed
        return self._recorded(value, rows).index_copy_(0, beside(changed, hits), changed)

    def variants(self, value: Value) -> set[int]:
        return set(self[value].rows.places()[0].tolist()) if value in self else set()

    def whole(self, value: Value, variant: int) -> Tensor | None:
        """One variant in memory of its own, or None if it equals the recorded value."""
        patch = self.get(value)
        if patch is None:
            return None
        rows, each = patch.rows, math.prod(patch.rows.sizes)
        start, stop = np.searchsorted(rows.flat // each, (variant, variant + 1))
        if start == stop:
            return None
        recorded, values = value.tensor(), patch.values[start:stop]
        if not rows.dims:
            return torch.empty_like(recorded).copy_(values[0])
        result = torch.empty_like(recorded) if stop - start == each else recorded.clone()
        places = [beside(result, place) for place in np.unravel_index(rows.flat[start:stop] % each, rows.sizes)]
        target = result.movedim(rows.dims, tuple(range(len(places))))
        target[tuple(places)] = values.reshape(-1, *target.shape[len(places) :])
        return result
