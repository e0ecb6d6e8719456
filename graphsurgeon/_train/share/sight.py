"""Which keys each query of an attention sees, and so which queries have equal results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.elements.rules.table import is_masking
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.partitions import (
    READS_PADDING,
    SKIPPED,
    Labels,
    NeedsWhole,
    Partition,
    by_runs,
    downloaded,
    paired,
)
from graphsurgeon._train.share.rows import Axis

_HUGE = 9e8  # Many models mask with -1e9. As with a dtype's minimum, the softmax then gives an exact zero.


def hides(tensor: Tensor) -> Tensor:
    """Where a term that is added to the scores hides the key."""
    return is_masking(tensor) | (tensor.float() < -_HUGE)


class Term(NamedTuple):
    """A tensor that acts on the scores. It broadcasts to `[batch, heads, queries, keys]`."""

    tensor: Tensor
    hidden: Callable[[Tensor], Tensor] | None = None  # Where it hides a key. None for a term that only weighs them.
    is_added: bool = False  # Then it weighs the keys that it does not hide, unless it is zero there.


class Sight:
    """Query `[b, t]` sees the `valid` keys of `starts[b, t] <= s < stops[b, t]`.

    If it `is_plain`, no more is to be said, and equal runs of keys give equal results wherever they lie. Otherwise
    `by_query` and `by_key` tell apart the positions on which the terms act differently.
    """

    def __init__(self, batch: Batch, terms: Sequence[Term], is_causal: bool, sizes: tuple[int, int, int]) -> None:
        count, queries, keys = sizes
        self.starts = np.zeros((count, queries), np.int64)
        self.stops = np.broadcast_to(np.arange(1, queries + 1).clip(max=keys) if is_causal else keys, (count, queries))
        self.valid = np.ones((count, keys), bool)
        self.is_plain, self.weighs_keys = True, False
        self.by_query: Partition | None = None
        self.by_key: Partition | None = None
        with _torch.no_dispatch_modes(), torch.no_grad():
            self._read(terms, is_causal)
        self.is_blind = self.stops <= self.starts
        for term in terms:
            if _is_by_key(term):
                self.weighs_keys = True
                self.by_key = _joined(self.by_key, _partition(batch, term.tensor, 3, (count, keys)))
            elif not self.is_plain:
                self.by_query = _joined(self.by_query, _partition(batch, term.tensor, 2, (count, queries)))
        if not self.is_plain:
            self.valid = np.ones((count, keys), bool)

    def _read(self, terms: Sequence[Term], is_causal: bool) -> None:
        """All that is asked of the device comes back in one transfer."""
        self.is_plain = all([_is_by_key(term) for term in terms if term.hidden is None])
        masks = [(term, term.hidden(term.tensor)) for term in terms if term.hidden is not None]
        if not masks:
            return
        (count, queries), keys, device = self.starts.shape, self.valid.shape[1], masks[0][1].device
        seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
        seen = seen.tril() if is_causal else seen
        for _, hidden in masks:
            seen = seen & ~hidden
        odd = [(seen & (term.tensor != 0)).any() for term, _ in masks if term.is_added and not _is_by_key(term)]
        if seen.shape[1] > 1:
            odd.append((seen != seen[:, :1]).any())
        seen = seen.any(1) if seen.shape[1] > 1 else seen[:, 0]
        marks = seen.view(torch.uint8)
        parts = [marks.argmax(2), keys - marks.flip(2).argmax(2), marks.sum(2, dtype=torch.int32), marks.amax(1)]
        flags = torch.stack([seen.new_zeros(()), *odd]).any().expand(len(seen), 1)
        found = np.broadcast_to(downloaded(torch.cat([*parts, flags], 1)), (count, 3 * queries + keys + 1))
        starts, stops, sums, valid, is_odd = np.split(found, np.cumsum([queries, queries, queries, keys]), 1)
        self.starts, self.stops, self.valid = starts * (sums > 0), stops * (sums > 0), valid > 0
        first, last = self.ranks()
        has_history = any([term.tensor.requires_grad and not _is_by_key(term) for term, _ in masks])
        self.is_plain &= not (is_odd.any() or has_history) and np.array_equal(last - first, sums)

    def ranks(self) -> tuple[Labels, Labels]:
        """Where each query's keys start and stop among the valid keys of the whole batch."""
        before = np.concatenate([[0], np.cumsum(self.valid)])
        rows = np.arange(len(self.valid))[:, None] * self.valid.shape[1]
        return before[rows + self.starts], before[rows + self.stops]

    def partition(self, queries: Partition, keys: Partition, blind_sees_all: bool) -> Partition:
        """Of the results. A query that sees no key gives zeros, or if finite numbers mask it, some mean of its row."""
        keys, (first, last) = keys.joined(self.by_key), self.ranks()
        labels, is_real = keys.index[self.valid], queries.index != SKIPPED
        skipped = np.concatenate([[0], np.cumsum(labels == SKIPPED)])
        reads_padding = skipped[last] > skipped[first]
        if blind_sees_all:
            reads_padding |= self.is_blind & (keys.index == SKIPPED).any(1, keepdims=True)
        if (reads_padding & is_real).any():
            raise NeedsWhole(READS_PADDING)
        runs = by_runs(labels, first, last)
        if blind_sees_all:
            runs = np.where(self.is_blind, runs.max() + 1 + _counting(runs), runs)
        found = queries.joined(queries.table.of(runs)).joined(self.by_query)
        return found if self.is_plain else queries.table.of(paired(found.index, self.starts))


def _is_by_key(term: Term) -> bool:
    """Whether it weighs each key alike for all queries, as ALiBi may. It then counts as a part of the key."""
    return term.tensor.shape[2] == 1 and (term.hidden is None or term.is_added)


def _counting(like: Labels) -> Labels:
    return np.arange(like.size).reshape(like.shape)


def _partition(batch: Batch, tensor: Tensor, dim: int, sizes: tuple[int, int]) -> Partition | None:
    own = [Axis(each, size) if tensor.shape[each] > 1 else None for each, size in zip((0, dim), sizes, strict=True)]
    return batch.partition_of(tensor, own, sizes)


def _joined(a: Partition | None, b: Partition | None) -> Partition | None:
    return b if a is None else a.joined(b)
