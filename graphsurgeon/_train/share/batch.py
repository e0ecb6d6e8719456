"""What one call knows of its batch: which rows of ordinary tensors are equal, and the work done so far."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.kernels.strides import unexpanded
from graphsurgeon._train.share.partitions import Labels, Partition, Partitions, downloaded, numbered, uploaded
from graphsurgeon._train.share.rows import Axis, Rows, counts_of, in_front, parted, picked, unstacked
from graphsurgeon._train.share.share_report import RowTally

T = TypeVar("T")
Operand = Rows | Tensor
Own = Sequence[Axis | None]  # For each axis of a partition: where an operand has it, if it does.

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HASHED_AT_ONCE = 2**22


class Batch:
    """It brings the operands of an op under one partition."""

    def __init__(self) -> None:
        self.partitions, self.tally = Partitions(), RowTally()
        self.uncounted_writes: Counter[int] = Counter()  # By storage.
        self.readers: dict[int, weakref.WeakSet[Any]] = {}  # By storage: the deferred values that will read it.
        self._memos: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()

    def state_of(self, tensor: Tensor) -> Hashable:
        """Equal while the tensor's storage lives only for tensors with the same elements."""
        storage = _torch.storage_id(tensor)
        writes = _torch.version(tensor) + self.uncounted_writes[storage]
        return storage, writes, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

    def memo(self, tensors: Sequence[Tensor], key: Hashable, make: Callable[[], T]) -> T:
        """What `make` found in these tensors. Each layer gets the same mask and positions, in views of its own."""
        storages = [tensor.untyped_storage() for tensor in tensors]
        known, key = self._memos.setdefault(storages[0], {}), (key, *map(self.state_of, tensors))
        if key not in known or not all([ref() for ref in known[key][1]]):
            known[key] = make(), [weakref.ref(storage) for storage in storages]
        return known[key][0]

    def partition_of(self, operand: Operand, own: Own, sizes: tuple[int, ...]) -> Partition | None:
        """Which positions of the operand are equal. None if all are."""
        if isinstance(operand, Tensor):
            return self._partition_of_tensor(operand, own, sizes)
        if operand.axes == tuple(own):
            return operand.partition
        order = tuple(own.index(axis) for axis in operand.axes)
        others = tuple(i for i in _varying(operand.data, own) if i not in order)

        def find() -> Partition:
            labels = _spread(operand.partition.index, order, sizes)
            counted = _spread(_counting([sizes[i] for i in others]), others, sizes)
            return self.partitions.of(np.where(labels < 0, labels, labels * counted.size + counted))

        return operand.partition.memo(("spread", order, others, sizes), find)

    def _partition_of_tensor(self, tensor: Tensor, own: Own, sizes: tuple[int, ...]) -> Partition | None:
        """A tensor with history has equal rows only where it is broadcast, since each gets a gradient of its own."""
        if not (varying := _varying(tensor, own)):
            return None
        axes, counts = [_known(own[i]) for i in varying], [sizes[i] for i in varying]

        def find() -> Partition:
            if tensor.requires_grad:
                return self.partitions.of(_spread(_counting(counts), varying, sizes))
            with _torch.no_dispatch_modes():
                labels = by_bits(unexpanded(in_front(*parted(tensor, axes, counts))), len(axes))
            return self.partitions.of(_spread(labels, varying, sizes))

        return self.memo([tensor], (tuple(own), sizes, tensor.requires_grad), find)

    def rows_of(self, operand: Operand, own: Own, partition: Partition) -> Tensor:
        """The operand's row for each class of a finer partition, as `Rows.data` has them. It has the last axis."""
        if isinstance(operand, Rows) and operand.partition is partition and operand.axes == tuple(own):
            return operand.data
        return _gathered(operand, own, partition)


def _gathered(operand: Operand, own: Own, partition: Partition) -> Tensor:
    present = [i for i, axis in enumerate(own) if axis is not None]
    axes, device = [_known(own[i]) for i in present], operand.device
    tensor, shared = (operand.data, operand.axes) if isinstance(operand, Rows) else (operand, ())
    counts = dict(zip(shared, counts_of(operand.partition), strict=True)) if isinstance(operand, Rows) else {}
    rows = in_front(*parted(tensor, axes, [counts.get(axis, axis.size) for axis in axes]))
    indices: list[Any] = []
    for place, (i, axis) in enumerate(zip(present, axes, strict=True)):
        if isinstance(operand, Rows) and axis == shared[-1]:
            old, order = operand.partition, tuple(own.index(each) for each in shared)
            indices.append(partition.on(device, (old, order), lambda: _at_firsts(old, order, partition)))  # noqa: B023
        elif axis in shared or not rows.stride(place) or axis.size == 1:
            indices.append(0)
        else:
            indices.append(partition.on(device, i, lambda: partition.places[i]))  # noqa: B023
    rows = rows[tuple(index if isinstance(index, int) else slice(None) for index in indices)]
    given = [index for index in indices if not isinstance(index, int)]
    if not given:
        rows = rows.expand(partition.count, *rows.shape)
    else:
        rows = picked(rows, given[0]) if len(given) == 1 else rows[tuple(given)]
    return unstacked(rows, partition, axes, tuple(operand.shape))


def _at_firsts(old: Partition, order: tuple[int, ...], new: Partition) -> Labels:
    return old.index[tuple(new.places[i] for i in order)]


def _known(axis: Axis | None) -> Axis:
    assert axis is not None
    return axis


def _varying(tensor: Tensor, own: Own) -> tuple[int, ...]:
    return tuple(i for i, axis in enumerate(own) if axis is not None and axis.size > 1 and tensor.stride(axis.dim))


def _counting(sizes: list[int]) -> Labels:
    return np.arange(np.prod(sizes, dtype=np.int64)).reshape(sizes)


def _spread(labels: Labels, order: tuple[int, ...], sizes: tuple[int, ...]) -> Labels:
    """Labels whose dimensions are the axes `order`, broadcast over the others."""
    labels = labels.transpose(np.argsort(order).tolist())
    return np.broadcast_to(labels.reshape([size if i in order else 1 for i, size in enumerate(sizes)]), sizes)


def by_bits(tensor: Tensor, dims: int) -> Labels:
    """Labels for the rows along the first `dims` dimensions. A hash proposes them, and a comparison confirms."""
    shape, tensor = tensor.shape[:dims], tensor.resolve_conj().resolve_neg().contiguous()
    flat = tensor.view(shape.numel(), -1).flatten().view(torch.uint8).view(shape.numel(), -1)
    width = next(size for size in (8, 4, 2, 1) if not flat.shape[1] % size and not flat.storage_offset() % size)
    bits = flat.view(_INTEGERS[width])
    if bits.shape[1] == 1:
        return numbered(downloaded(bits)).reshape(shape)
    salt = uploaded(np.random.default_rng(0).integers(-(2**63), 2**63, bits.shape[1]) | 1, bits.device)
    step = max(1, _HASHED_AT_ONCE // bits.shape[1])
    hashes = torch.cat(
        [((mixed := part * salt) ^ (mixed >> 29) ^ (part.long() >> 32)).mul_(salt).sum(1) for part in bits.split(step)]
    )
    _, first, labels = np.unique(downloaded(hashes), return_index=True, return_inverse=True)
    if len(first) < len(labels):
        twins = uploaded(first[labels], bits.device).split(step)
        same = torch.cat([(part == bits[twin]).all(1) for part, twin in zip(bits.split(step), twins, strict=True)])
        labels = np.where(downloaded(same), labels, len(first) + np.arange(len(labels)))
    return labels.reshape(shape)
