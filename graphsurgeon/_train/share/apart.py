"""Ops that treat rows apart. Two rows of a result are equal if those of all its operands are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.alongside import Alongside, alongside
from graphsurgeon._train.share.batch import Batch, Operand
from graphsurgeon._train.share.kernel import RowKernel, mapped, rule
from graphsurgeon._train.share.layouts import dense_copy
from graphsurgeon._train.share.partitions import READS_PADDING, SKIPPED, NeedsWhole, Partition, downloaded
from graphsurgeon._train.share.rows import Axis, Rows, Selection, Shape, compact_shape, in_front

Dims = Mapping[int, int]  # For each dimension of a result that an operand runs along: the operand's own.


def _moved(axis: Axis, dims: Dims) -> Axis | None:
    return axis._replace(dim=dims[axis.dim]) if axis.dim in dims else None


def _common_axes(operands: list[Operand], maps: Sequence[Dims], apart: Sequence[int]) -> tuple[Axis, ...]:
    """Those of the result. An operand loses the axes that the op mixes along, or that clash with another's."""
    found: dict[int, Axis] = {}
    shared = [(i, each) for i, each in enumerate(operands) if isinstance(each, Rows)]
    for i, operand in sorted(shared, key=lambda item: -item[1].partition.size):
        back = {own: dim for dim, own in maps[i].items() if dim in apart}
        moved = [_moved(axis, back) for axis in operand.axes]
        operands[i] = operand.only_along([j for j, a in enumerate(moved) if a and found.setdefault(a.dim, a) == a])
    return tuple(found.values())


def aligned(
    batch: Batch, operands: Sequence[Operand], maps: Sequence[Dims], shape: Shape, apart: Sequence[int]
) -> tuple[list[Tensor], Partition, tuple[Axis, ...]]:
    """What to run an op on, and the partition and axes of its result. It treats the dimensions `apart` apart."""
    operands = list(operands)
    axes = _common_axes(operands, maps, apart)
    while any([axes[-1].dim not in d and _varies(each, d, axes) for each, d in zip(operands, maps, strict=True)]):
        apart = [axis.dim for axis in axes[:-1]]  # That operand has no dimension to hold the rows.
        axes = _common_axes(operands, maps, apart)
    sizes, partition = tuple(axis.size for axis in axes), None
    owns: list[Any] = []
    for i, (operand, dims) in enumerate(zip(operands, maps, strict=True)):
        if not _varies(operand, dims, axes):
            owns.append(None)
            continue
        operands[i] = operand = _stretched(operand, dims[axes[-1].dim], shape[axes[-1].dim])
        owns.append([own if (own := _moved(a, dims)) and operand.shape[own.dim] > 1 else None for a in axes])
        own_partition = batch.partition_of(operand, owns[-1], sizes)
        partition = own_partition if partition is None else partition.joined(own_partition)
    assert partition is not None
    if not partition.count:
        raise NeedsWhole(READS_PADDING)
    tensors: list[Any] = [
        o if own is None else batch.rows_of(o, own, partition) for o, own in zip(operands, owns, strict=True)
    ]
    return tensors, partition, axes


def along(batch: Batch, operand: Operand, axes: Sequence[Axis]) -> Rows:
    """The operand as rows along exactly these axes."""
    if isinstance(operand, Rows):
        operand = operand.only_along([i for i, axis in enumerate(operand.axes) if axis in axes])
    sizes = tuple(axis.size for axis in axes)
    partition = batch.partition_of(operand, axes, sizes) or batch.partitions.of(np.zeros(sizes, np.int64))
    return Rows(batch.rows_of(operand, axes, partition), partition, tuple(axes), tuple(operand.shape))


def _varies(operand: Operand, dims: Dims, axes: Sequence[Axis]) -> bool:
    return any([axis.dim in dims and operand.shape[dims[axis.dim]] > 1 for axis in axes])


def _stretched(operand: Operand, dim: int, size: int) -> Operand:
    if operand.shape[dim] == size:
        return operand
    sizes = [size if each == dim else -1 for each in range(operand.ndim)]
    if isinstance(operand, Tensor):
        return operand.expand(sizes)
    shape = (*operand.shape[:dim], size, *operand.shape[dim + 1 :])
    return Rows(operand.data.expand(sizes), operand.partition, operand.axes, shape)


def with_ndim(operand: Operand, ndim: int) -> Operand:
    """With leading dimensions of size one, as broadcasting adds them."""
    if not (extra := ndim - operand.ndim):
        return operand
    if isinstance(operand, Tensor):
        return operand[(None,) * extra] if operand.ndim else operand
    axes = tuple(axis._replace(dim=axis.dim + extra) for axis in operand.axes)
    return Rows(operand.data[(None,) * extra], operand.partition, axes, (*[1] * extra, *operand.shape))


def _broadcast_together(kernel: RowKernel) -> tuple[list[Tensor], Partition, tuple[Axis, ...], Shape]:
    """`aligned` for a pointwise op, and the shape of its result."""
    operands = kernel.operands
    lead = next(each for each in operands if type(each) is Rows)
    if all([each is lead or _fits(each, lead) for each in operands]):
        return [each.data if type(each) is Rows else each for each in operands], lead.partition, lead.axes, lead.shape
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    operands, same = [with_ndim(each, len(shape)) for each in operands], dict(enumerate(range(len(shape))))
    maps = [same if each.ndim else {} for each in operands]
    return *aligned(kernel.batch, operands, maps, shape, range(len(shape))), shape


def _fits(operand: Operand, lead: Rows) -> bool:
    """Whether it needs no gathering, and leaves the shape as it is."""
    shape, extra = operand.shape, lead.ndim - operand.ndim
    if extra < 0 or any([size != 1 and size != full for size, full in zip(shape, lead.shape[extra:], strict=True)]):
        return False
    if isinstance(operand, Rows):
        return operand.partition is lead.partition and operand.axes == lead.axes and not extra
    return all([axis.dim < extra or shape[axis.dim - extra] == 1 for axis in lead.axes])


def pointwise(kernel: RowKernel) -> Tree:
    tensors, partition, axes, shape = _broadcast_together(kernel)
    if partition.skips and (cleared := _clearing_padding(kernel, shape)) is not None:
        return cleared
    compact = tuple(compact_shape(shape, axes, partition))
    return mapped(kernel.run(tensors), lambda t: Rows(t, partition, axes, shape) if t.shape == compact else t)


def _clearing_padding(kernel: RowKernel, shape: Shape) -> Rows | None:
    """A mask that is multiplied or filled in decides the padded positions, as in a mean over the real ones."""
    if kernel.name not in ("mul", "masked_fill") or len(kernel.operands) != 2:
        return None
    rows, mask = sorted(kernel.operands, key=lambda each: isinstance(each, Tensor))
    if not isinstance(mask, Tensor) or mask.requires_grad or rows.shape != shape or not mask.ndim:
        return None
    partition, axes = rows.partition, rows.axes
    sizes = [next((axis.size for axis in axes if axis.dim == dim), 1) for dim in range(len(shape))]
    if list(with_ndim(mask, len(shape)).shape) != sizes:
        return None
    places = [axis.dim for axis in axes]
    kept = in_front(with_ndim(mask, len(shape)), places).reshape(partition.shape)  # type: ignore[arg-type]
    if (downloaded(kept != 0 if kernel.name == "mul" else ~kept) & (partition.index == SKIPPED)).any():
        return None
    stack, count = rows.stacked()[0], partition.count + 1
    filled = Selection(partition.table, partition.index % count, count, rows.device)
    rows = filled.of(torch.cat([stack, stack.new_zeros(1, *stack.shape[1:])]), axes, shape)
    args, kwargs = kernel.with_operands([each if each is mask else rows for each in kernel.operands])
    return pointwise(RowKernel(kernel.batch, kernel.facts, args, kwargs))


@rule("linear matmul")
def _by_a_matrix(kernel: RowKernel) -> Tree:
    """The commonest op of all is not taken to pieces."""
    rows, *others = kernel.operands
    if not isinstance(rows, Rows) or others[0].ndim != 2 or any([not isinstance(t, Tensor) for t in others]):
        return NotImplemented
    if rows.axis_at(rows.ndim - 1) is not None or any([bias.ndim > 1 for bias in others[1:]]):
        return NotImplemented
    data = kernel.run([rows.data, *others])
    kernel.batch.tally.add(2 * data.numel() * rows.shape[-1], rows.partition)
    return Rows(data, rows.partition, rows.axes, (*rows.shape[:-1], data.shape[-1]))


def derived(kernel: RowKernel) -> Tree:
    """Any op whose element rule shows dimensions that it treats apart."""
    found = alongside(kernel.facts, kernel.args, kernel.kwargs)
    if found is None:
        raise NeedsWhole("it has no rule")
    return run_apart(kernel, found)


def run_apart(kernel: RowKernel, found: Alongside) -> Tree:
    tensors, partition, axes = aligned(kernel.batch, kernel.operands, found.operands, found.shapes[0], found.apart)
    replaced = {"N": tensors[0].shape[0]} if kernel["N"] is not None else {}
    if replaced:  # Group norm repeats the batch size, and takes no tensor with gaps.
        tensors[0] = dense_copy(tensors[0], kernel.given[0].stride())
    result, shapes = kernel.run(tensors, partition, **replaced), iter(found.shapes)

    def held(data: Tensor) -> Any:
        shape = next(shapes)
        if not shape:
            return data
        if list(data.shape) != compact_shape(shape, axes, partition):
            raise NeedsWhole("its sizes depend on the batch")
        return Rows(data, partition, axes, shape)

    return mapped(result, held)


def _uniform(rows: Rows, shape: Shape, make: Callable[[list[int]], Tensor]) -> Rows:
    """A new tensor whose rows are all equal. What is then written into it may keep some so."""
    one = rows.partition.memo("one", lambda: rows.partition.table.of(np.zeros_like(rows.partition.index)))
    return Rows(make(compact_shape(shape, rows.axes, one)), one, rows.axes, shape)


@rule("empty_like zeros_like ones_like full_like")
def _constant_like(kernel: RowKernel) -> Tree:
    rows = kernel["self"]
    return _uniform(rows, rows.shape, lambda sizes: kernel.run([rows.data[tuple(map(slice, sizes))]]))


@rule("new_empty new_empty_strided new_zeros new_ones new_full")
def _of_its_kind(kernel: RowKernel) -> Tree:
    rows, shape = kernel["self"], tuple(kernel["size"])
    is_alike = len(shape) == rows.ndim and all([shape[axis.dim] == rows.shape[axis.dim] for axis in rows.axes])
    if not is_alike or 0 in shape or kernel["stride"] is not None:
        return kernel.run([rows.data])
    return _uniform(rows, shape, lambda sizes: kernel.run([rows.data], size=sizes))
