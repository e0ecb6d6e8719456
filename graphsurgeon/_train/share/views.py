"""Rules for views, which move the axes about."""

import functools
import math

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.rules.movement import PERMUTES, SLICES, order_of, parts_of
from graphsurgeon._graphs.kernels.graph import RESHAPES
from graphsurgeon._train.share.apart import along, with_ndim
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.kernel import RowKernel, rule
from graphsurgeon._train.share.partitions import READS_PADDING, NeedsWhole
from graphsurgeon._train.share.rows import Axis, Rows, Selection, Shape, compact_shape


@rule("detach alias")
def _same(kernel: RowKernel) -> Rows:
    rows = kernel["self"]
    return Rows(kernel.run([rows.data]), rows.partition, rows.axes, rows.shape)


@rule(*RESHAPES)
def _reshape(kernel: RowKernel) -> Rows:
    if kernel["dtype"] is not None:
        raise NeedsWhole("it reads the memory as another dtype")
    rows, shape = kernel["self"], kernel.shapes[0]
    kernel.only_reshapes = _reshaped_axes(rows.shape, rows.axes, shape) is not None
    return reshaped(kernel.batch, rows, shape)


def reshaped(batch: Batch, rows: Rows, shape: Shape) -> Rows:
    axes = _reshaped_axes(rows.shape, rows.axes, shape)
    if axes is None:
        in_order = tuple(sorted(rows.axes))
        if (axes := _reshaped_axes(rows.shape, in_order, shape)) is None:
            raise NeedsWhole("it shuffles the rows' elements together")
        rows = along(batch, rows, in_order)
    partition = rows.partition.reshaped(tuple(axis.size for axis in axes))
    return Rows(rows.data.reshape(compact_shape(shape, axes, partition)), partition, axes, shape)


@functools.lru_cache(maxsize=4096)
def _reshaped_axes(old: Shape, axes: tuple[Axis, ...], new: Shape) -> tuple[Axis, ...] | None:
    """An axis keeps its step in row-major order. It may be cut in pieces, or be joined to the one after it."""
    found: list[Axis] = []
    for axis in axes:
        low = axis.inner * math.prod(old[axis.dim + 1 :])
        for dim, size in enumerate(new):
            step = math.prod(new[dim + 1 :])
            start, stop = max(low, step), min(low * axis.size, step * size)
            if start >= stop:
                continue
            if start % step or start % low or stop % start or step * size % stop or low * axis.size % stop:
                return None
            piece = Axis(dim, stop // start, start // step)
            if found and found[-1].dim == dim and found[-1].inner == piece.size * piece.inner:
                piece = Axis(dim, found.pop().size * piece.size, piece.inner)
            found.append(piece)
    return tuple(found) if len({axis.dim for axis in found}) == len(found) else None


@rule(PERMUTES)
def _permute(kernel: RowKernel) -> Rows:
    rows = kernel["self"]
    kernel.ran_on = [rows.data]
    return rows.permuted(order_of(kernel))


@rule("expand")
def _expand(kernel: RowKernel) -> Rows:
    shape = kernel.shapes[0]
    rows = with_ndim(kernel["self"], len(shape))
    assert isinstance(rows, Rows)
    return Rows(rows.data.expand(compact_shape(shape, rows.axes, rows.partition)), rows.partition, rows.axes, shape)


@rule(SLICES)
def _slice(kernel: RowKernel) -> Tree:
    rows = kernel["self"]
    (dim, slices), drops = parts_of(kernel, kernel.shapes), len(kernel.shapes[0]) < rows.ndim
    is_single = kernel.name in ("slice", "select")
    axes = tuple(axis._replace(dim=axis.dim - (drops and axis.dim > dim)) for axis in rows.axes)
    if (cut := rows.axis_at(dim)) is None:
        made = kernel.run([rows.data])
        pairs = zip([made] if is_single else made, kernel.shapes, strict=True)
        results = [Rows(data, rows.partition, axes, shape) for data, shape in pairs]
        return results[0] if is_single else results
    if kernel.shapes == [rows.shape]:
        same = Rows(rows.data.view_as(rows.data), rows.partition, axes, rows.shape)
        return same if is_single else [same]
    if axes[cut].size != rows.shape[dim]:
        raise NeedsWhole("it cuts across rows")
    parts = [range(rows.shape[dim])[each] for each in slices]
    inner = next((each for each, size in enumerate(rows.shape) if each > dim and size > 1), None)
    if len(axes) == 1 and inner is not None and min(map(len, parts)) == 1:  # A single row needs an axis of its own.
        rows = along(kernel.batch, rows, [*rows.axes, Axis(inner, rows.shape[inner])])
        axes = (*axes, Axis(inner - drops, rows.shape[inner]))
    stack, partition, results = rows.stacked()[0], rows.partition, []
    taken: dict[bytes, Rows] = {}  # Equal parts get the same rows, so that they are still equal when joined again.
    for part, shape in zip(parts, kernel.shapes, strict=True):
        labels = partition.index[(*[slice(None)] * cut, slice(part.start, part.stop, part.step))]
        select = functools.partial(Selection, partition.table, labels, partition.count, rows.device)
        new_axes = [*axes[:cut], Axis(dim, len(part)), *axes[cut + 1 :]]
        selection = partition.memo((cut, part, rows.device), select)
        if selection.partition.skips and len(part) == 1:  # It may be broadcast to real positions.
            raise NeedsWhole(READS_PADDING)
        if (key := labels.tobytes()) not in taken:
            taken[key] = selection.of(stack, new_axes, shape, is_view=True)
        results.append(taken[key].with_data(taken[key].data))
    return results[0] if is_single else results
