"""The bytes and seconds of a logged step at another size, given how much each kernel's results have grown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from graphsurgeon._train.memory.log import FIXED, Log, Term
from graphsurgeon._train.memory.timing import LAUNCH


class Amounts(NamedTuple):
    """The arrays of bytes end with a zero, which the index -1 reads."""

    pieces: np.ndarray  # The contents, then each kernel's recipe, then the copies that recipes take.
    workspaces: np.ndarray
    gradients: np.ndarray
    seconds: np.ndarray


def copy_pieces(log: Log) -> dict[int, int]:
    """The place of each copy in `Amounts.pieces`."""
    keys = dict.fromkeys(key for kernel in log.kernels for key in kernel.copies)
    return {key: i for i, key in enumerate(keys, len(log.sizes) + len(log.kernels))}


class Scales:
    """Contents grow as their kernel's results do. Any other tensor grows as the contents with its element count."""

    def __init__(self, log: Log) -> None:
        kernels, origins = log.kernels, list[int]()
        for index, kernel in enumerate(kernels):
            origins += [origins[kernel.inputs[position]] for position in kernel.writes]
            origins += [index] * (len(kernel.outputs) - len(kernel.writes))
        self._origins, self._sizes = np.array(origins, int), np.array(log.sizes, float)
        self._counts = np.array(sorted({FIXED, *log.weights, *log.counts.values()}))
        self._fresh = self._origins[list(log.counts)], np.searchsorted(self._counts, list(log.counts.values()))
        self._least = np.isin(self._counts, [FIXED, *log.weights]).astype(float)
        self._groups: dict[tuple[int, ...], int] = {(FIXED,): 0}
        copies = {key: term for kernel in kernels for key, term in kernel.copies.items()}
        own = [(kernel.own_bytes, (FIXED, kernel.elements)) for kernel in kernels]
        self._extras = self._table([term] for term in (*own, *copies.values()))
        self._workspaces = self._table([(k.workspace, k.counts + (FIXED,) * (k.flops > 0))] for k in kernels)
        self._gradients, self._leaves = self._table(log.gradients), self._table([term] for _, term in log.leaves)
        self._arrivals = np.array([moment for moment, _ in log.leaves], int)
        self._results = np.array(log.extras, int)
        self._seconds = np.array([kernel.seconds for kernel in kernels])
        members = np.array([(number, count) for counts, number in self._groups.items() for count in counts])
        # A slice has a count that no contents have. It goes by the nearest.
        distances = abs(np.log1p(members[:, 1:]) - np.log1p(self._counts))
        self._members = members[:, 0], distances.argmin(1)

    def _table(self, rows: Iterable[list[Term]]) -> tuple[int, np.ndarray]:
        groups, every = self._groups, list(rows)
        cells = [(i, size, groups.setdefault(c, len(groups))) for i, row in enumerate(every) for size, c in row if size]
        return len(every), np.array(cells, int).reshape(-1, 3).T

    def at(self, growth: np.ndarray, lacking: Sequence[bool], keeps_extras: bool) -> Amounts:
        """`lacking` says of each leaf whether it has no gradient yet."""
        by_count, by_group = self._least.copy(), np.zeros(len(self._groups))
        np.maximum.at(by_count, self._fresh[1], growth[self._fresh[0]])
        np.maximum.at(by_group, self._members[0], by_count[self._members[1]])

        def summed(table: tuple[int, np.ndarray]) -> np.ndarray:
            count, (rows, sizes, groups) = table
            return np.bincount(rows, sizes * by_group[groups], count + 1).astype(float)

        gradients = summed(self._gradients)
        new = np.bincount(self._arrivals, summed(self._leaves)[:-1] * np.array(lacking, bool), len(gradients))
        gradients[:-1] += np.cumsum(new)[:-1]
        pieces = np.concatenate([self._sizes * growth[self._origins], summed(self._extras)])
        gradients[:-1] += keeps_extras * pieces[self._results].sum()
        return Amounts(pieces, summed(self._workspaces), gradients, LAUNCH + (self._seconds - LAUNCH) * growth)
