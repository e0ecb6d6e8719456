"""The minimum cut between keeping contents and repeating kernels, with the copies of a block folded into one."""

import re
from collections import Counter
from collections.abc import Hashable

import numpy as np

from graphsurgeon._train.memory.log import Log

_UNCUT = 2**30
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def kinds_of(log: Log) -> np.ndarray:
    """A number for each kernel, which is the same for those that play one part in the copies of a block."""
    numbers: dict[Hashable, int] = {}
    turns: Counter[Hashable] = Counter()
    kinds = []
    for kernel in log.kernels:
        sizes = [log.sizes[number] for number in (*kernel.inputs, *kernel.outputs)]
        part = kernel.op, kernel.source, len(kernel.inputs), kernel.flops, *sizes
        turns[kernel.module, part] += 1
        key = _NUMBER.sub("", kernel.module, count=1), part, turns[kernel.module, part]
        kinds.append(numbers.setdefault((key, *[n in log.pinned for n in kernel.outputs]), len(numbers)))
    return np.array(kinds, int)


class MinCut:
    """A flow network. Cutting contents from their kernel keeps them; cutting a kernel from the sink repeats it."""

    def __init__(
        self,
        log: Log,
        kinds: np.ndarray,
        maker: np.ndarray,
        saved: np.ndarray,
        dirty: np.ndarray,
        pinned: np.ndarray,
        unit: float,
    ) -> None:
        self._kinds, self._maker, self._dirty, self._pinned, self._unit = kinds, maker, dirty, pinned, max(unit, 1e-3)
        places = np.arange(len(maker)) - np.searchsorted(maker, maker)
        names = np.stack([kinds[maker], places, dirty, pinned, saved])
        _, first, nodes = np.unique(names, axis=1, return_index=True, return_inverse=True)
        self._nodes, count, kernels = nodes.ravel(), len(first), kinds.max() + 1
        self._count, self._source, self._sink = count, count + kernels, count + kernels + 1
        node_of, kind_of = self._nodes.tolist(), kinds.tolist()
        uncut = {(count + kind_of[i], node_of[n]) for i, kernel in enumerate(log.kernels) for n in kernel.inputs}
        uncut |= {(self._source, node) for node in self._nodes[saved].tolist()}
        self._uncut = np.full(len(uncut), _UNCUT)
        ends = np.where(pinned, self._sink, count + kinds[maker])[first]
        self._edges = np.array(
            [*uncut, *enumerate(ends), *((count + i, self._sink) for i in range(kernels))], np.int32
        ).T
        self._extras = np.array([k.own_bytes + sum([size for size, _ in k.copies.values()]) for k in log.kernels])
        largest = np.zeros(len(kinds))
        np.maximum.at(largest, maker, log.sizes)
        self._is_minor = 16 * np.array(log.sizes) <= largest[maker]  # As a norm's statistics are.

    def dropped(self, barriers: np.ndarray, work: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """For each of the contents, whether it is dropped. Barriers are kept."""
        from scipy.sparse import csgraph, csr_array

        kinds, nodes, barriers = self._kinds, self._nodes, barriers & ~self._dirty
        keeping = 1 + np.minimum(1e8, np.bincount(nodes, sizes) / self._unit)
        keeping[nodes[self._dirty & ~self._pinned]] = _UNCUT // 16
        repeating = 1 + np.minimum(1e8, np.bincount(kinds, work + self._extras) / self._unit)
        barred = np.bincount(kinds[np.unique(self._maker[barriers])], minlength=len(repeating))
        repeating[barred > 0.6 * np.bincount(kinds)] = _UNCUT
        capacities = np.concatenate([self._uncut, keeping, repeating]).astype(np.int32)
        network = csr_array((capacities, tuple(self._edges)), shape=(self._sink + 1,) * 2)
        rest = network - csgraph.maximum_flow(network, self._source, self._sink).flow
        is_reached = np.zeros(self._sink + 1, bool)
        is_reached[csgraph.breadth_first_order(rest > 0, self._source, return_predecessors=False)] = True
        is_repeated = is_reached[self._count + kinds[self._maker]] & ~barriers
        return ~self._pinned & (self._dirty | (is_repeated & (is_reached[nodes] | ~self._is_minor)))
