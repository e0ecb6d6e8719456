"""A tensor that is held as its distinct rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._train.share.partitions import (
    READS_PADDING,
    SKIPPED,
    Labels,
    NeedsWhole,
    Partition,
    Partitions,
    by_rows,
    uploaded,
)

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """A direction along which rows may repeat. It is a dimension, or a factor of one, as in `[batch * heads]`."""

    dim: int
    size: int
    inner: int = 1  # How many elements of the dimension lie between one position and the next.


class Rows:
    """Stands for a tensor of `shape`, with one row for each class of `partition`, which lies along `axes`.

    `data` has the same number of dimensions. The rows run along its last axis, and its other axes have size one. So an
    op that treats those axes apart runs on `data` with the arguments that it was given.
    """

    __slots__ = ("axes", "data", "deferred", "partition", "shape")

    def __init__(self, data: Tensor, partition: Partition, axes: tuple[Axis, ...], shape: Shape) -> None:
        self.data, self.partition, self.axes, self.shape = data, partition, axes, shape
        self.deferred: Any = None  # How to compute the whole tensor with its padded positions, if some are skipped.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def requires_grad(self) -> bool:
        return self.data.requires_grad

    def with_data(self, data: Any) -> Rows:
        """The same value, with another history."""
        rows = Rows(data, self.partition, self.axes, self.shape)
        rows.deferred = self.deferred
        return rows

    def axis_at(self, dim: int) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if axis.dim == dim), None)

    def stacked(self) -> tuple[Tensor, list[int]]:
        """The rows along a first dimension, and where the axes belong among the others."""
        view, places = parted(self.data, self.axes, counts_of(self.partition))
        return in_front(view, places)[(0,) * (len(places) - 1)], places

    def only_along(self, kept: Sequence[int]) -> Rows:
        """With its other axes as part of each row. Then rows are equal only if they are so all along those."""
        old, dropped = self.partition, [i for i in range(len(self.axes)) if i not in kept]
        if not dropped:
            return self
        if not kept:
            raise NeedsWhole("it mixes rows")

        def find() -> tuple[Partition, Labels]:
            table = old.index.transpose(*kept, *dropped).reshape(math.prod(old.shape[i] for i in kept), -1)
            labels = np.where((table == SKIPPED).all(1), SKIPPED, by_rows(table))
            new = old.table.of(labels.reshape([old.shape[i] for i in kept]))
            return new, table[new.first].ravel()

        new, chosen = old.memo(("along", *kept), find)
        if new.count == new.size or (chosen == SKIPPED).any():
            raise NeedsWhole("it mixes rows")
        rows, places = self.stacked()
        rows = picked(rows, old.on(self.device, ("along", *kept), lambda: chosen))
        rows = rows.unflatten(0, [*counts_of(new), *(old.shape[i] for i in dropped)])
        axes = tuple(self.axes[i] for i in kept)
        data = rows.movedim(tuple(range(len(places))), tuple(places[i] for i in (*kept, *dropped)))
        return Rows(data.reshape(compact_shape(self.shape, axes, new)), new, axes, self.shape)

    def permuted(self, order: Sequence[int]) -> Rows:
        axes = tuple(axis._replace(dim=order.index(axis.dim)) for axis in self.axes)
        return Rows(self.data.permute(tuple(order)), self.partition, axes, tuple(self.shape[dim] for dim in order))

    def expanded(self, strides: Sequence[int] | None = None) -> Tensor:
        """The whole tensor, with zeros where positions are skipped. Its dimensions lie in the order of `strides`."""
        order = order_of(self.shape, tuple(strides or ()))
        if order is not None:
            return self.permuted(order).expanded().permute([order.index(dim) for dim in range(self.ndim)])
        partition, (rows, places) = self.partition, self.stacked()
        if partition.count < partition.size:
            if partition.skips:
                rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
            index = partition.on(self.device, "all", lambda: partition.index.ravel() % (partition.count + 1))
            rows = rows.index_select(0, index)
            if places == list(range(len(places))):  # The result owns its memory, as the op's would.
                return torch.ops.aten._unsafe_view(rows, self.shape)
        whole = rows.unflatten(0, partition.shape).movedim(tuple(range(len(places))), tuple(places))
        return whole.contiguous().view(self.shape)


@functools.lru_cache(maxsize=1024)
def order_of(shape: Shape, strides: Shape) -> tuple[int, ...] | None:
    """The dimensions from the outermost in memory to the innermost, unless that is the usual order."""
    real = [dim for dim, stride in enumerate(strides) if stride and shape[dim] > 1]
    moved = dict(zip(real, sorted(real, key=lambda dim: -strides[dim]), strict=True))
    return None if real == list(moved.values()) else tuple(moved.get(dim, dim) for dim in range(len(shape)))


def counts_of(partition: Partition) -> list[int]:
    """The sizes of the axes in `Rows.data`."""
    return [*[1] * (len(partition.shape) - 1), partition.count]


def compact_shape(shape: Shape, axes: Sequence[Axis], partition: Partition) -> list[int]:
    sizes = list(shape)
    for axis in axes:
        sizes[axis.dim] //= axis.size
    sizes[axes[-1].dim] *= partition.count
    return sizes


def parted_shape(shape: Sequence[int], axes: Sequence[Axis], counts: Sequence[int]) -> tuple[list[int], list[int]]:
    """The shape in which each axis is a dimension of its own, and those dimensions."""
    by_dim = {axis.dim: i for i, axis in enumerate(axes)}
    sizes: list[int] = []
    places = [0] * len(axes)
    for dim, size in enumerate(shape):
        if (i := by_dim.get(dim)) is None:
            sizes.append(size)
            continue
        outer, inner = size // (counts[i] * axes[i].inner), axes[i].inner
        places[i] = len(sizes) + (outer > 1)
        sizes += [*[outer] * (outer > 1), counts[i], *[inner] * (inner > 1)]
    return sizes, places


def parted(tensor: Tensor, axes: Sequence[Axis], counts: Sequence[int]) -> tuple[Tensor, list[int]]:
    sizes, places = parted_shape(tensor.shape, axes, counts)
    return (tensor if len(sizes) == tensor.ndim else tensor.view(sizes)), places


def in_front(tensor: Tensor, places: list[int]) -> Tensor:
    front = list(range(len(places)))
    return tensor if places == front else tensor.movedim(places, front)


def picked(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with the layout of a row kept. The backward of `index_select` is the quicker."""
    order = order_of(tuple(rows.shape[1:]), rows.stride()[1:])
    if order is None:
        return rows.index_select(0, index)
    back = [0, *(order.index(dim) + 1 for dim in range(len(order)))]
    return rows.permute(0, *(dim + 1 for dim in order)).index_select(0, index).permute(back)


def unstacked(rows: Tensor, partition: Partition, axes: Sequence[Axis], shape: Shape) -> Tensor:
    """`Rows.data`, from rows that run along a first dimension."""
    compact, counts = compact_shape(shape, axes, partition), counts_of(partition)[-len(axes) :]
    sizes, places = parted_shape(compact, axes, counts)
    rest = [size for dim, size in enumerate(sizes) if dim not in places]
    data = rows.reshape(*counts, *rest)
    if places != list(range(len(places))):
        data = data.movedim(tuple(range(len(places))), tuple(places))
    return data if len(sizes) == len(compact) else data.reshape(compact)


def from_stack(rows: Tensor, partition: Partition, axes: Sequence[Axis], shape: Shape) -> Rows:
    """Axes of size one are left out."""
    axes = tuple(axis for axis in axes if axis.size > 1)
    if not axes:
        raise NeedsWhole("it takes a single row")
    partition = partition.reshaped(tuple(axis.size for axis in axes))
    return Rows(unstacked(rows, partition, axes, shape), partition, axes, shape)


class Selection:
    """Positions that each hold the row with their label, out of `count`."""

    def __init__(self, table: Partitions, labels: Labels, count: int, device: torch.device) -> None:
        self.partition = table.of(labels)
        if not self.partition.count:
            raise NeedsWhole(READS_PADDING if labels.size else "it gives no rows")
        chosen = labels.ravel()[self.partition.first]
        self.index = None if np.array_equal(chosen, np.arange(count)) else uploaded(chosen, device)

    def of(self, rows: Tensor, axes: Sequence[Axis], shape: Shape, is_view: bool = False) -> Rows:
        """Skipped positions must not move to where real ones were, so only a view of a range may have any."""
        if self.partition.skips and not is_view:
            raise NeedsWhole(READS_PADDING)
        taken = picked(rows, self.index) if self.index is not None else rows if is_view else rows.clone()
        return from_stack(taken, self.partition, axes, shape)
