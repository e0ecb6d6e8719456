"""The tree of a batch's shared prefixes, from the number of the distinct row at each position."""

import heapq
from dataclasses import dataclass

import numpy as np

from graphsurgeon._train.share.partitions import SKIPPED, Labels

ROOT = -1
_MAX_BRANCHES = 8


@dataclass
class Prefixes:
    """A stretch is a run of positions that always occur together. Each comes after its parent in these arrays."""

    starts: Labels  # Where each first occurs, among the real positions.
    lengths: Labels
    copies: Labels
    parents: Labels  # The stretch before it there, or `ROOT`.
    stretch_at: Labels  # For each real position, like the next two.
    row_at: Labels
    before: Labels  # The stretch that ends just before it, or `ROOT`.

    @classmethod
    def of(cls, index: Labels) -> "Prefixes":
        """`index` has the shape [batch, positions]."""
        row_at = np.nonzero(index != SKIPPED)[0]
        _, firsts, labels = np.unique(index[index != SKIPPED], return_index=True, return_inverse=True)
        labels, firsts = np.argsort(np.argsort(firsts))[labels], np.sort(firsts)
        previous = np.where(np.diff(row_at, prepend=-1), ROOT, np.roll(labels, 1))
        # What comes again in its own row, after something else, starts a packed sequence.
        _, in_row, pair = np.unique(row_at * len(firsts) + labels, return_index=True, return_inverse=True)
        previous[np.isin(labels, labels[previous != previous[in_row[pair]]])] = ROOT
        copies, usual = np.bincount(labels), previous[firsts]
        is_head = (usual == ROOT) | (copies != copies[usual])
        is_head[labels[previous != usual[labels]]] = True
        stretches = np.cumsum(is_head) - 1
        before = np.where(is_head[labels] & (previous != ROOT), stretches[previous], ROOT)
        starts = firsts[is_head]
        return cls(starts, np.bincount(stretches), copies[is_head], before[starts], stretches[labels], row_at, before)

    def rows_of(self, stretches: list[int]) -> Labels:
        return np.unique(self.row_at[np.isin(self.stretch_at, stretches)])

    def below(self, values: Labels) -> list[int]:
        """For each stretch, the sum over it and all that branch from it."""
        sums = values.tolist()
        for stretch, parent in reversed(list(enumerate(self.parents.tolist()))):
            if parent != ROOT:
                sums[parent] += sums[stretch]
        return sums

    def pruned(self, budget: int) -> tuple[list[int], dict[int, list[int]]]:
        """The stretches that save the most, and by parent the branches that are left out."""
        saved = self.below(self.lengths * (self.copies - 1))
        branches: dict[int, list[int]] = {}
        queue: list[tuple[int, int, int]] = []
        shown: list[int] = []

        def open_up(parent: int) -> None:
            branches[parent] = np.flatnonzero(self.parents == parent).tolist()
            best = heapq.nlargest(max(_MAX_BRANCHES, budget // 3), branches[parent], key=saved.__getitem__)
            for rank, stretch in enumerate(best):
                heapq.heappush(queue, (-saved[stretch], rank, stretch))

        open_up(ROOT)
        while queue and len(shown) < budget:
            shown.append(heapq.heappop(queue)[-1])
            open_up(shown[-1])
        left = {parent: sorted(set(each).difference(shown)) for parent, each in branches.items()}
        return sorted(shown), {parent: each for parent, each in left.items() if each}

    def joins(self, shown: list[int]) -> list[tuple[int, int]]:
        """Other ways into a stretch than from its parent, as where a sliding window has left a difference behind."""
        chosen = np.isin(self.stretch_at, shown) & np.isin(self.before, shown)
        chosen &= self.before != self.parents[self.stretch_at]
        return sorted(set(zip(self.before[chosen].tolist(), self.stretch_at[chosen].tolist(), strict=True)))
