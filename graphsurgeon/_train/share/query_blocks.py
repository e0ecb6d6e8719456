"""How to compute only the distinct queries of an attention: in blocks, each over the keys that its queries see.

Every block is an ordinary attention, so its gradients are PyTorch's own, on any device. No block is larger than a row
of the batch by more than a fixed factor.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._train.share.partitions import Labels, Partition, uploaded
from graphsurgeon._train.share.sight import Sight

_SLACK = 1.3  # How much more work than it needs a block may do, to spare a kernel or a copy of the keys.
_SMALL = 64 * 64  # Scores that cost less than a kernel's launch.


@dataclass
class _Block:
    """Queries and keys, by their flat positions in the batch."""

    results: Labels  # The row that each query gives, or -1 for one that only fills the block.
    queries: Labels
    keys: Labels
    ranges: Labels  # For each query, two ranges of the block's keys that it sees: start, stop, start, stop.
    is_causal: bool = False
    lead: int = 0  # How many of the keys are those of its first sequence.


class Stack:
    """Blocks that run as one kernel, padded to one size."""

    def __init__(self, blocks: list[_Block]) -> None:
        height, width = max(len(b.queries) for b in blocks), max(len(b.keys) for b in blocks)
        self.results = np.stack([np.pad(b.results, (0, height - len(b.results)), constant_values=-1) for b in blocks])
        self.queries = np.stack([_extended(block.queries, height) for block in blocks])
        self.keys = np.stack([_extended(block.keys, width) for block in blocks])
        self.ranges = np.stack([_extended(block.ranges, height) for block in blocks])
        self.is_causal = blocks[0].is_causal
        self.sees_all = bool(((self.ranges[..., 0] == 0) & (self.ranges[..., 1] == width)).all())
        self._masks: dict[Any, Tensor] = {}

    def hidden(self, device: torch.device, dtype: torch.dtype = torch.bool) -> Tensor:
        """The keys that are not for a query: as a Boolean mask, or as a term to add. Every layer gets the same."""
        if (device, dtype) not in self._masks:
            with _torch.no_dispatch_modes():
                a, b, c, d = uploaded(self.ranges, device)[:, None, :, :, None].unbind(3)
                at = torch.arange(self.keys.shape[1], device=device)
                mask = ((at < a) | (at >= b)) & ((at < c) | (at >= d))
                if dtype != torch.bool:
                    mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
            self._masks[device, dtype] = mask
        return self._masks[device, dtype]


def _extended(array: Labels, size: int) -> Labels:
    return array[np.arange(size).clip(max=len(array) - 1)]


def stacks_for(sight: Sight, results: Partition, keys: Partition, by_shape: bool, blind_sees_all: bool) -> list[Stack]:
    """With `by_shape` no term has to be read at a block's own positions, so one block may serve several sequences."""
    blocks = list(_sequences(sight, results, blind_sees_all))
    if by_shape:
        blocks = _merged([each for block in blocks for each in _with_causal_part(block)], keys.index.ravel())
    groups: list[list[_Block]] = []
    for block in sorted(blocks, key=lambda b: (b.is_causal, -len(b.keys), -len(b.queries))):
        group = next((group for group in reversed(groups[-8:]) if _fits(block, group)), None)
        if group is None:
            groups.append(group := [])
        group.append(block)
    return list(map(Stack, groups))


def _fits(block: _Block, group: list[_Block]) -> bool:
    blocks = [*group, block]
    area = len(blocks) * max(len(b.queries) for b in blocks) * len(group[0].keys)
    needed = sum(len(b.queries) * len(b.keys) for b in blocks)
    return block.is_causal == group[0].is_causal and area <= _SLACK * needed + min(_SMALL, needed)


def _sequences(sight: Sight, results: Partition, blind_sees_all: bool) -> Iterator[_Block]:
    """The distinct queries of each row, cut where a new sequence starts, as it does in a packed row."""
    length, width = results.shape[1], sight.valid.shape[1]
    valid, queries = np.flatnonzero(sight.valid), results.first
    starts, stops = (each.ravel()[queries] for each in sight.ranks())
    is_blind = sight.is_blind.ravel()[queries]
    blind, seeing = np.flatnonzero(is_blind), np.flatnonzero(~is_blind)
    for rows in np.split(blind, np.flatnonzero(np.diff(queries[blind] // length)) + 1) if len(blind) else ():
        keys = queries[rows[0]] // length * width + np.arange(width if blind_sees_all else 1)
        yield _Block(rows, queries[rows], keys, np.tile([0, width * blind_sees_all, 0, 0], (len(rows), 1)))
    seeing = seeing[np.argsort(starts[seeing], kind="stable")]
    cuts = np.flatnonzero(starts[seeing][1:] >= np.maximum.accumulate(stops[seeing])[:-1]) + 1
    for rows in np.split(seeing, cuts) if len(seeing) else ():
        low = starts[rows[0]]
        ranges = np.stack([starts[rows] - low, stops[rows] - low, 0 * rows, 0 * rows], 1)
        yield _Block(rows, queries[rows], valid[low : stops[rows].max()], ranges)


def _with_causal_part(block: _Block) -> Iterator[_Block]:
    """Kernels skip half of a causal square, and need no mask for it. That pays for a few queries that only fill it."""
    starts, stops = block.ranges[:, 0], block.ranges[:, 1]
    on_diagonal = (starts == 0) & (stops > np.maximum.accumulate(np.concatenate([[0], stops[:-1]])))
    size = stops[on_diagonal].max(initial=0)
    if size < 2 or on_diagonal.sum() * _SLACK < size or (~on_diagonal & (starts > 0)).any():
        yield block
        return
    results, queries = np.full(size, -1), np.full(size, block.queries[0])
    results[stops[on_diagonal] - 1], queries[stops[on_diagonal] - 1] = (
        block.results[on_diagonal],
        block.queries[on_diagonal],
    )
    yield _Block(results, queries, block.keys[:size], np.zeros((size, 4), np.int64), is_causal=True)
    if not on_diagonal.all():
        rest = ~on_diagonal
        yield _Block(
            block.results[rest], block.queries[rest], block.keys[: stops[rest].max(initial=1)], block.ranges[rest]
        )


def _merged(blocks: list[_Block], labels: Labels) -> list[_Block]:
    """Short answers to one long prompt become one block, which has the prompt's keys once."""
    kin: dict[int, list[_Block]] = defaultdict(list)
    for block in sorted((block for block in blocks if not block.is_causal), key=lambda b: labels[b.keys].tobytes()):
        others, block.lead = kin[labels[block.keys[0]]], len(block.keys)
        if not others or not _absorbed(others[-1], block, labels):
            others.append(block)
    return [*(block for block in blocks if block.is_causal), *itertools.chain.from_iterable(kin.values())]


def _absorbed(host: _Block, block: _Block, labels: Labels) -> bool:
    size = min(host.lead, len(block.keys))
    common = int(np.argmin(np.append(labels[host.keys[:size]] == labels[block.keys[:size]], False)))
    if len(host.keys) + len(block.keys) - common > _SLACK * size or len(host.queries) + len(block.queries) > 2 * size:
        return False
    own = block.ranges[:, :2]
    ranges = np.concatenate([own.clip(max=common), own.clip(min=common) + len(host.keys) - common], 1)
    host.results, host.queries = np.append(host.results, block.results), np.append(host.queries, block.queries)
    host.keys, host.ranges = np.append(host.keys, block.keys[common:]), np.concatenate([host.ranges, ranges])
    return True
