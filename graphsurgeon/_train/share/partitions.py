"""Which positions of a batch hold the same row. All of it is kept on the host, so no layer waits for a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphsurgeon._base import _torch

Labels = NDArray[np.int64]  # Equal labels mean equal rows.
SKIPPED = -1  # The label of a padded position that has not been computed.
READS_PADDING = "it reads padded positions"
T = TypeVar("T")


class NeedsWhole(Exception):
    """The op cannot run on rows. The message says why, and what to change if anything helps."""


class Partition:
    """`index` numbers the distinct rows in the order in which they first occur, and `first` says where that is."""

    def __init__(self, index: Labels, first: Labels, table: Partitions) -> None:
        self.index, self.first, self.table = index, first, table
        self.count, self.size, self.shape = len(first), index.size, index.shape
        self.skips = bool((index == SKIPPED).any())
        self._memo: dict[Hashable, Any] = {}

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Every layer asks the same questions."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def on(self, device: torch.device, key: Hashable, make: Callable[[], NDArray[Any]]) -> Tensor:
        return self.memo((device, key), lambda: uploaded(make(), device))

    def joined(self, other: Partition | None) -> Partition:
        """Positions are equal if they are in both."""
        if other is None or other is self:
            return self
        return self.memo(other, lambda: self._joined(other))

    def _joined(self, other: Partition) -> Partition:
        if self.skips and other.skips and not np.array_equal(self.index == SKIPPED, other.index == SKIPPED):
            raise NeedsWhole(READS_PADDING)
        return self.table.of(paired(self.index, other.index))

    def reshaped(self, shape: tuple[int, ...]) -> Partition:
        return self if shape == self.shape else self.memo(shape, lambda: self.table.of(self.index.reshape(shape)))

    @functools.cached_property
    def places(self) -> tuple[Labels, ...]:
        """The coordinates of each row's first position."""
        return np.unravel_index(self.first, self.shape)


class Partitions:
    """Makes one object of equal partitions, so that what was worked out for one serves them all."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[int, ...], bytes], Partition] = {}

    def of(self, labels: Labels) -> Partition:
        values, first, inverse = np.unique(labels.ravel(), return_index=True, return_inverse=True)
        real = np.flatnonzero(values != SKIPPED)
        order = real[np.argsort(first[real])]
        numbers = np.full(len(values), SKIPPED)
        numbers[order] = np.arange(len(order))
        index = numbers[inverse].reshape(labels.shape)
        key = index.shape, index.tobytes()
        return self._known.get(key) or self._known.setdefault(key, Partition(index, first[order], self))


def numbered(labels: NDArray[Any]) -> Labels:
    """Small labels for any values."""
    return np.unique(labels.ravel(), return_inverse=True)[1].reshape(labels.shape)


def paired(a: Labels, b: Labels) -> Labels:
    """One label for each pair of small labels. What is skipped in either stays so."""
    return np.where((a == SKIPPED) | (b == SKIPPED), SKIPPED, a * (b.max(initial=0) + 1) + b)


def by_rows(labels: Labels) -> Labels:
    """One label for each row of a matrix of labels."""
    rows = np.ascontiguousarray(labels)
    return numbered(rows.view(np.dtype((np.void, rows.shape[1] * rows.itemsize)))[:, 0])


def by_runs(labels: Labels, starts: Labels, stops: Labels) -> Labels:
    """One label for each run `labels[start:stop]`.

    Runs of a length that is a power of two are numbered from their halves. Any other is two of those that overlap.
    """
    lengths, ranks, width = stops - starts, numbered(labels), 1
    found = np.zeros(starts.shape, np.int64)
    while width <= lengths.max(initial=0):
        chosen = (lengths >= width) & (lengths < 2 * width)
        found[chosen] = ranks[starts[chosen]] * len(labels) + ranks[stops[chosen] - width]
        ranks, width = numbered(ranks[:-width] * len(labels) + ranks[width:]), 2 * width
    return paired(numbered(found), lengths)


def uploaded(array: NDArray[Any], device: torch.device) -> Tensor:
    with _torch.no_dispatch_modes():
        return torch.from_numpy(np.array(array)).to(device, non_blocking=True)


def downloaded(tensor: Tensor) -> NDArray[Any]:
    """It waits for the device."""
    return np.array(tensor.tolist() if tensor.numel() < 2 else tensor.cpu().clone().numpy()).reshape(tensor.shape)
