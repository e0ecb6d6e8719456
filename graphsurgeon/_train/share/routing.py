"""Rules for ops that pick, join or route rows: only labels move, on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base.tree import Tree
from graphsurgeon._train.share.apart import aligned, along, derived
from graphsurgeon._train.share.attention import with_shape
from graphsurgeon._train.share.kernel import RowKernel, rule, whole
from graphsurgeon._train.share.partitions import (
    READS_PADDING,
    SKIPPED,
    Labels,
    NeedsWhole,
    downloaded,
    paired,
    uploaded,
)
from graphsurgeon._train.share.rows import Axis, Rows, Selection, from_stack, picked


def _spanning(kernel: RowKernel, rows: Rows | Tensor, dims: list[int], like: Rows) -> Rows:
    """With each of `dims` as an axis, and then the other axes of `like`."""
    others = [axis for axis in like.axes if axis.dim not in dims]
    if any([axis.size != like.shape[axis.dim] for axis in like.axes if axis.dim in dims]):
        raise NeedsWhole("it cuts across rows")
    axes = [*(Axis(dim, rows.shape[dim]) for dim in dims), *others]
    return along(kernel.batch, rows, sorted(axes))


def _positions(index: Rows | Tensor, size: int) -> Labels:
    found = downloaded(whole(index)).astype(np.int64)
    if found.size and not -size <= found.min() <= found.max() < size:
        raise NeedsWhole("an index is out of range")
    return found % size


@rule("index index_select")
def _index(kernel: RowKernel) -> Tree:
    rows = kernel["self"]
    given = kernel["indices"] or [*[None] * (kernel["dim"] % max(1, rows.ndim)), kernel["index"]]
    if not isinstance(rows, Rows):
        return derived(kernel)
    spans, dim = {}, 0
    for index in given:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        width = index.ndim if is_mask else 1
        if index is not None:
            spans[range(dim, dim + width)] = index, is_mask
        dim += width
    dims = [dim for span in spans for dim in span]
    if not any([rows.axis_at(dim) is not None for dim in dims]):
        return derived(kernel)
    coordinates: list[Labels] = []
    for span, (index, is_mask) in spans.items():
        if is_mask and (not span or tuple(index.shape) != rows.shape[span.start : span.stop]):
            raise NeedsWhole("its mask has another shape")
        found = np.nonzero(downloaded(whole(index))) if is_mask else [_positions(index, rows.shape[span.start])]
        coordinates += [np.atleast_1d(each) for each in found] if kernel.name == "index_select" else found
    return _taken(_spanning(kernel, rows, dims, rows), dims, coordinates)


def _taken(rows: Rows, dims: list[int], coordinates: list[Labels]) -> Rows:
    """As advanced indexing does it: the indices' dimensions go where `dims` were, or first if those have gaps."""
    indexed = [i for i, axis in enumerate(rows.axes) if axis.dim in dims]
    labels = np.moveaxis(rows.partition.index, indexed, range(len(indexed)))[tuple(coordinates)]
    common = np.broadcast_shapes(*(each.shape for each in coordinates))
    others = [dim for dim in range(rows.ndim) if dim not in dims]
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    shape = (*(rows.shape[d] for d in others[:start]), *common, *(rows.shape[d] for d in others[start:]))
    axes = [Axis(start + i, size) for i, size in enumerate(common)]
    for axis in rows.axes:
        if axis.dim in others:
            place = others.index(axis.dim)
            axes.append(axis._replace(dim=place + len(common) * (place >= start)))
    selection = Selection(rows.partition.table, np.asarray(labels), rows.partition.count, rows.device)
    return selection.of(rows.stacked()[0], axes, shape)


@rule("cat")
def _cat(kernel: RowKernel) -> Tree:
    parts = [each for each in kernel.operands if 0 not in each.shape]
    # A cache starts from an empty tensor. Those count only for the result's dtype and history.
    empties = [each.reshape(0) for each in kernel.operands if 0 in each.shape]
    dim = kernel["dim"] % parts[0].ndim
    if len({(*each.shape[:dim], *each.shape[dim + 1 :]) for each in kernel.operands if tuple(each.shape) != (0,)}) > 1:
        raise NeedsWhole("its shapes differ")
    size = sum(each.shape[dim] for each in parts)
    shape = (*parts[0].shape[:dim], size, *parts[0].shape[dim + 1 :])
    lead = next((each for each in parts if isinstance(each, Rows) and each.axis_at(dim) is not None), None)
    if lead is None:
        others = {each: each for each in range(len(shape)) if each != dim}
        tensors, partition, axes = aligned(kernel.batch, parts, [others] * len(parts), shape, list(others))
        kernel.ran_on = None if empties else tensors
        return Rows(torch.cat([*tensors, *empties], dim), partition, axes, shape)
    if len(parts) > 1 and any([isinstance(each, Rows) and each.partition.skips for each in parts]):
        raise NeedsWhole(READS_PADDING)
    keys = [(id(each.data), each.partition, each.axes) if isinstance(each, Rows) else id(each) for each in parts]
    distinct = dict(zip(keys, parts, strict=True))
    spanned = [_spanning(kernel, each, [dim], lead) for each in distinct.values()]
    stack, place = torch.cat([*(each.stacked()[0] for each in spanned), *empties]), spanned[0].axis_at(dim)
    assert place is not None
    partitions, order = [each.partition for each in spanned], tuple(map(list(distinct).index, keys))

    def select() -> Selection:
        starts = np.cumsum([0, *(each.count for each in partitions)])
        labels = np.concatenate([partitions[i].index + starts[i] for i in order], place)
        return Selection(kernel.batch.partitions, labels, len(stack), stack.device)

    axes = (*spanned[0].axes[:place], Axis(dim, size), *spanned[0].axes[place + 1 :])
    selection = partitions[0].memo(("cat", order, place, stack.device, *partitions), select)
    return selection.of(stack, axes, shape, is_view=True)


@rule("masked_scatter")
def _scatter_rows(kernel: RowKernel) -> Tree:
    """An image's features take the places of its tokens so."""
    old, mask, new = kernel["self"], kernel["mask"], kernel["source"]
    if not isinstance(old, Rows) or not isinstance(mask, Tensor) or kernel.facts.writes or old.dtype != new.dtype:
        raise NeedsWhole("it mixes rows")
    mask, width = mask.expand(old.shape), old.shape[-1]
    if mask.dtype != torch.bool or mask.stride(-1) or math.prod(new.shape) % width:
        raise NeedsWhole("it mixes rows")
    old = _spanning(kernel, old, list(range(old.ndim - 1)), old)
    count = math.prod(new.shape) // width
    new = with_shape(kernel.batch, new, (count, width))
    if isinstance(new, Rows) and len(new.axes) == 1 and (axis := new.axes[0]).dim == 0 and axis.size < count:
        # Only whole images are known to repeat. Then so does each of their patches.
        shape = (count // (axis.size * axis.inner), axis.size, axis.inner, width)
        patches = [Axis(dim, size) for dim, size in enumerate(shape[:-1]) if size > 1]
        new = along(kernel.batch, with_shape(kernel.batch, new, shape), patches)
    new = along(kernel.batch, with_shape(kernel.batch, new, (count, width)), [Axis(0, count)])
    labels, places = old.partition.index.copy(), downloaded(mask[..., 0])
    if len(old.axes) == old.ndim or places.sum() > new.shape[0] or new.partition.skips:
        raise NeedsWhole("it mixes rows")
    labels[places] = old.partition.count + new.partition.index[: places.sum()]
    stack = torch.cat([old.stacked()[0], new.stacked()[0]])
    selection = Selection(kernel.batch.partitions, labels, len(stack), old.device)
    return selection.of(stack, old.axes, old.shape, is_view=True)


@rule("index_copy index_add")
def _put(kernel: RowKernel) -> Tree:
    """Experts put their results back in the tokens' order so."""
    old, new = kernel["self"], kernel["source"]
    dim = kernel["dim"] % max(1, old.ndim)
    if not isinstance(old, Rows) or old.axis_at(dim) is None:
        return derived(kernel)
    places = _positions(kernel["index"], old.shape[dim]).ravel()
    if len(old.axes) > 1 or len(np.unique(places)) < len(places) or new.shape[dim : dim + 1] != (len(places),):
        raise NeedsWhole("it mixes rows")
    if not len(places):
        raise NeedsWhole("it puts no rows")
    old, new = _spanning(kernel, old, [dim], old), _spanning(kernel, new, [dim], old)
    if old.partition.skips or new.partition.skips:
        raise NeedsWhole(READS_PADDING)
    incoming = np.zeros_like(old.partition.index)
    incoming[places] = new.partition.index + 1
    before = old.partition.index if kernel.name == "index_add" else np.where(incoming, 0, old.partition.index)
    partition = kernel.batch.partitions.of(paired(before, incoming))
    sources, device = incoming[partition.first], old.device
    written = np.flatnonzero(sources)
    rows = picked(old.stacked()[0], uploaded(old.partition.index[partition.first], device))
    added = picked(new.stacked()[0], uploaded(sources[written] - 1, device))
    kernel.target = rows
    return from_stack(kernel.run([rows, uploaded(written, device), added], dim=0), partition, old.axes, old.shape)


@rule("_grouped_mm")
def _by_experts(kernel: RowKernel) -> Tree:
    """Rows are sorted by expert. So are their first occurrences, once equal rows of two experts count as distinct."""
    rows, weights, ends = kernel["self"], kernel["mat2"], kernel["offs"]
    if not isinstance(rows, Rows) or rows.axes != (Axis(0, rows.shape[0]),) or (rows.ndim, weights.ndim) != (2, 3):
        raise NeedsWhole("it mixes rows")
    if not isinstance(weights, Tensor) or kernel["bias"] is not None:
        raise NeedsWhole("it mixes rows")
    stops = kernel.batch.memo([ends := whole(ends)], "ends", lambda: downloaded(ends))
    experts = np.searchsorted(stops, np.arange(rows.shape[0]), side="right")
    partition = rows.partition.joined(kernel.batch.partitions.of(experts))
    new_ends = uploaded(np.searchsorted(partition.first, stops).astype(stops.dtype), ends.device)
    data = kernel.run([kernel.batch.rows_of(rows, rows.axes, partition), weights, new_ends], partition)
    kernel.ran_on = None  # Its partition depends on `offs`.
    return Rows(data, partition, rows.axes, (rows.shape[0], data.shape[1]))


@rule("nll_loss_forward")
def _negative_log_likelihood(kernel: RowKernel) -> Tree:
    """Only the chosen scores become whole. Equal rows may well have different targets."""
    rows, ignored = kernel["self"], kernel["ignore_index"]
    if not isinstance(rows, Rows) or rows.axes != (Axis(0, rows.shape[0]),) or rows.ndim != 2:
        raise NeedsWhole("it mixes rows")
    target, partition = whole(kernel["target"]), rows.partition
    if kernel["weight"] is not None or target.shape != rows.shape[:1]:
        raise NeedsWhole("it weighs the classes")
    is_counted = target != ignored
    if partition.skips and (downloaded(is_counted) & (partition.index == SKIPPED)).any():
        raise NeedsWhole(READS_PADDING)
    index = partition.on(rows.device, "clipped", lambda: partition.index.clip(0))
    classes = torch.where(target < 0, rows.shape[1], target.long()) * is_counted  # A bad target still fails.
    chosen = rows.data[index, classes]
    return kernel.run([chosen[:, None], is_counted.long() - 1], ignore_index=-1)
