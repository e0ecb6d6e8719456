"""Where sharing starts: at a lookup by ids, or at the first real work on data that came in with the call.

The arguments themselves stay as they are, so whatever the code does to them before that needs no rule.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.function_kinds import Need
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.share.attention import WORTH_SHARING
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.kernel import Given, leaves
from graphsurgeon._train.share.partitions import SKIPPED, Labels, Partition, downloaded, numbered, paired
from graphsurgeon._train.share.rows import Axis, Rows

COPIES = {"getitem", "repeat", "contiguous"}  # By these a weight gets a copy for each sample or position.


class Seed(NamedTuple):
    """An argument that is to be shared."""

    tensor: Tensor
    rows: Rows
    args: tuple[Any, ...] = ()  # The function's, if they are others now.


class Seeds:
    """Finds the repeats in a tensor that is about to get a history, or to cost something."""

    def __init__(self, batch: Batch, inputs: list[Tensor], padded: tuple[Tensor, Labels] | None) -> None:
        """`padded` is an argument, and where along its first dimensions it is real."""
        self._batch, self.has_started = batch, False
        self._raw: weakref.WeakSet[Any] = weakref.WeakSet()  # The storages of the inputs, and of cheap work on them.
        self._padded = padded
        self.follows = True  # Whether the inputs may yet lead to a start other than a lookup.
        self._are_ids = all([t.dtype in (torch.long, torch.int, torch.bool) or t.requires_grad for t in inputs])
        for tensor in inputs:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and not tensor.requires_grad and _torch.has_plain_memory(tensor):
            self._raw.add(tensor.untyped_storage())

    def is_raw(self, value: object) -> bool:
        if type(value) is not Tensor or value.requires_grad or not _torch.has_plain_memory(value):
            return False
        return value.untyped_storage() in self._raw

    def follow(self, args: Any, result: Tree) -> None:
        with _torch.no_function_modes():
            made = [tensor for tensor in leaves(result, Tensor) if not tensor.requires_grad]
            if made and any(map(self.is_raw, leaves(args, Tensor))):
                for tensor in made:
                    self.add(tensor)

    def start(self, name: str, kind: Need, args: Any, kwargs: dict[str, Any]) -> Seed | None:
        """The argument to share, if any, with its rows."""
        if kind is Need.LOOKUP:
            self.follows = not self._are_ids
            tensors = [each for each in args[:2] if type(each) is Tensor and not each.is_floating_point()]
            if not tensors or kwargs.get("scale_grad_by_freq") or kwargs.get("max_norm") is not None or any(args[3:4]):
                return None
            return self._seeded(tensors[0], tensors[0].ndim, is_lookup=True)
        if name in COPIES:
            return self._copied(name, args) if self.has_started and args[0].requires_grad and not kwargs else None
        if kind not in (Need.OPS, Need.COSTLY):
            return None
        if kind is Need.OPS:
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            if len(given) < 2 or not torch.is_grad_enabled() or not any([each.requires_grad for each in given]):
                return None
        raw = [each for each in args if self.is_raw(each) and _is_inexact(each) and each.ndim > 1]
        if not raw or (kind is Need.OPS and any([each.requires_grad and not each.is_leaf for each in given])):
            return None
        tensor = max(raw, key=Tensor.numel)
        return self._seeded(tensor, 2 if tensor.ndim == 3 and not name.startswith("conv") else 1, is_lookup=False)

    def _copied(self, name: str, args: Any) -> Seed | None:
        """Once made, the copies would count as distinct, since they have a history."""
        tensor = args[0]
        if name == "getitem":
            is_lookup = type(args[1]) is Tensor and args[1].dtype == torch.long
            return self._seeded(args[1], args[1].ndim, is_lookup=True) if is_lookup else None
        if name == "contiguous":
            return self._seeded(tensor, 1, is_lookup=False) if tensor.ndim and not tensor.stride(0) else None
        counts = tuple(args[1]) if isinstance(args[1], (tuple, list)) else args[1:]
        if not counts or len(counts) != tensor.ndim + (len(counts) > tensor.ndim) or counts[0] < 2:
            return None
        if len(counts) == tensor.ndim and len(tensor) > 1:
            return None
        tensor = tensor.expand(counts[0], *[-1] * (len(counts) - 1))
        seed = self._seeded(tensor, 1, is_lookup=False)
        return seed and seed._replace(args=(tensor, (1, *counts[1:])))

    def _is_padded(self, tensor: Tensor, dims: int) -> bool:
        """Whether it is the argument that the mask describes, perhaps with its leading dimensions joined."""
        if self._padded is None or self._padded[1].size != tensor.shape[:dims].numel():
            return False
        given, state = self._padded[0], self._batch.state_of
        if given.is_contiguous() and tensor.is_contiguous() and given.numel() == tensor.numel():
            given = given.view(tensor.shape)
        return state(given) == state(tensor)

    def _seeded(self, tensor: Tensor, dims: int, is_lookup: bool) -> Seed | None:
        axes = tuple(Axis(dim, size) for dim, size in enumerate(tensor.shape[:dims]) if size > 1)
        if not axes or not tensor.numel() or not _torch.has_plain_memory(tensor):
            return None
        batch, sizes = self._batch, tuple(axis.size for axis in axes)
        partition = batch.partition_of(tensor, axes, sizes) or batch.partitions.of(np.zeros(sizes, np.int64))
        if self._padded and self._is_padded(tensor, dims):
            partition = batch.partitions.of(np.where(self._padded[1].reshape(sizes), partition.index, SKIPPED))
        limit = partition.size - 1 if self.has_started else WORTH_SHARING * partition.size
        if not partition.count or (partition.count if self.has_started else _contexts(partition, is_lookup)) > limit:
            return None
        if is_lookup and not self.has_started and batch.tally.is_open:
            batch.tally.tokens = downloaded(tensor)
        self.has_started = True
        rows = Rows(batch.rows_of(tensor, axes, partition), partition, axes, tuple(tensor.shape))
        rows.deferred = Given(tensor) if partition.skips else None
        return Seed(tensor, rows)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _contexts(partition: Partition, is_lookup: bool) -> int:
    """At least so many rows are distinct once tokens have seen their neighbours. Any text repeats single tokens."""
    index = partition.index
    if not is_lookup or index.shape[-1] < 3 or (index.ndim == 1 and partition.count * 2 < partition.size):
        return partition.count
    for shift in (1, 2):
        before = np.concatenate([np.full_like(index[..., :shift], SKIPPED), index[..., :-shift]], -1)
        index = np.where(index == SKIPPED, SKIPPED, numbered(paired(index, before + 1)))
    return len(np.unique(index[index != SKIPPED]))
