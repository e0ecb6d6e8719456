"""Writes in place to a shared tensor. Whatever cannot reach all its views makes it whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.kernel import Postponed, RowKernel
from graphsurgeon._train.share.layouts import dense_copy, dense_strides
from graphsurgeon._train.share.partitions import NeedsWhole
from graphsurgeon._train.share.rows import Rows
from graphsurgeon._train.share.shared import Cell, Shared


def write(
    kernel: RowKernel, written: list[Tensor], ruled: Callable[[RowKernel], Any], has_others: Callable[[Shared], bool]
) -> Shared:
    """In place if the rows stay as they are. Else the tensor gets new rows."""
    tensor = kernel.given[0]
    if len(written) > 1 or written[0] is not tensor or type(tensor) is not Shared or tensor.cell.memory.is_settled:
        raise NeedsWhole("it writes into a tensor that is whole")
    cell, is_held_twice = tensor.cell, has_others(tensor)
    if cell.is_detached and not is_held_twice and not cell.get().requires_grad:
        cell.parent, cell.is_detached = None, False
    root = cell.root
    if 0 in cell.strides:
        raise NeedsWhole("it writes into a broadcast tensor")
    if cell.is_detached and torch.is_grad_enabled():  # What it gains of history is not its base's.
        raise NeedsWhole("it writes into a detached tensor")
    old = cell.get()
    rows = _shown(old, root.value)
    if rows is not None and not any([getattr(each, "deferred", None) for each in kernel.operands]):
        kernel.target = rows.data
    target, new = kernel.target, ruled(kernel)
    if not isinstance(new, (Rows, Postponed)) or new.shape != old.shape:
        raise NeedsWhole("its shapes do not fit")
    if not (isinstance(new, Rows) and new.data is target):
        if root.value.requires_grad and not torch.is_grad_enabled():
            raise NeedsWhole("it tells rows apart under `no_grad`")
        if not is_held_twice or (cell is root and _has_same_axes(new, old)):
            cell.value, cell.strides, cell.parent = new, dense_strides(new.shape, cell.strides), None
        elif target is None or not _refined(kernel.batch, cell, new):
            raise NeedsWhole("it writes into some of a tensor's rows")
    cell.memory.writes += 1
    tensor.requires_grad_(cell.get().requires_grad)
    return tensor


def _refined(batch: Batch, cell: Cell, new: Any) -> bool:
    """Write through a view that has all the rows, such as `x[..., :8]`, and tell more of them apart."""
    root, old = cell.root, cell.value
    base = root.value
    assert isinstance(base, Rows) and isinstance(old, Rows)
    if not _has_same_axes(new, old) or base.partition.reshaped(old.partition.shape) is not old.partition:
        return False
    partition = base.partition.joined(new.partition.reshaped(base.partition.shape))
    data = dense_copy(batch.rows_of(base, base.axes, partition), root.strides)
    root.value = Rows(data, partition, base.axes, base.shape)
    cell.memory.writes += 1
    if (view := _shown(cell.get(), root.value)) is None:
        return False
    view.data.copy_(batch.rows_of(new, new.axes, view.partition))
    return True


def _shown(view: Any, base: Any) -> Rows | None:
    """The view, if a write to its rows reaches those of `base` at the same positions."""
    if not (isinstance(view, Rows) and isinstance(base, Rows)) or view.partition.size != base.partition.size:
        return None
    return view if _torch.storage_id(view.data) == _torch.storage_id(base.data) else None


def _has_same_axes(new: Any, old: Any) -> bool:
    return isinstance(new, Rows) and isinstance(old, Rows) and new.axes == old.axes
