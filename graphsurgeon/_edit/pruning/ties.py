"""The units in which a layer's channels can go, such as single channels or heads, and all that is tied to each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphsurgeon._edit.pruning.coupling import Axis, summed_axes
from graphsurgeon._graphs.elements.relations import Mask

Labels = NDArray[np.int64]  # For each slice along an axis: the number of its unit, or -1.


class Spread(NamedTuple):
    """What goes with some channels."""

    gone: dict[Axis, Mask]
    obstacle: str | None


Probe = Callable[[Axis, Mask], Spread]


@dataclass(eq=False)
class Group:
    """Units that compete with each other. `axis` has the channels of the first layer that the user named."""

    label: str
    axis: Axis
    labels: dict[Axis, Labels]
    share: float
    site: int  # Which of the user's sites named it.
    obstacle: str | None

    @property
    def widths(self) -> Labels:
        """How many of the layer's channels each unit has."""
        own = self.labels[self.axis]
        return np.bincount(own[own >= 0])


def groups_of(named: Iterable[tuple[str, Axis, float, int]], probe: Probe) -> list[Group]:
    """Layers that are tied share a group, or each would lose its own share and the others' too."""
    groups: list[Group] = []
    homes: dict[Axis, list[Group]] = {}
    for label, axis, share, site in named:
        free = np.ones(axis[0].shape[axis[1]], bool)
        for group in homes.get(axis, ()):
            free &= group.labels[axis] < 0
            group.share = max(group.share, share)
        if free.any():
            labels, obstacle = _units(axis, free, share, probe)
            groups.append(Group(label, axis, labels, share, site, obstacle))
            for each in labels:
                homes.setdefault(each, []).append(groups[-1])
    return groups


def _units(axis: Axis, free: Mask, share: float, probe: Probe) -> tuple[dict[Axis, Labels], str | None]:
    """Units are mostly shifted copies of the first, which a few probes confirm. Otherwise each takes a probe."""
    first = probe(axis, np.arange(len(free)) == free.argmax())
    if first.obstacle is not None and first.gone[axis][free].all():
        return {each: np.where(gone, 0, -1) for each, gone in first.gone.items()}, first.obstacle
    for unit in (*_finer(axis, first, share, probe), first.gone[axis]):
        if (own := _tiled(unit, free)) is not None and (labels := _decoded(axis, own, probe)) is not None:
            return labels, first.obstacle
    labels, count, obstacle = {axis: np.full(len(free), -1)}, 0, None
    for channel in np.flatnonzero(free):
        if labels[axis][channel] < 0:
            spread = probe(axis, np.arange(len(free)) == channel)
            for each, gone in spread.gone.items():
                known = labels.setdefault(each, np.full(len(gone), -1))
                known[gone & (known < 0)] = count
            count, obstacle = count + 1, obstacle or spread.obstacle
    return labels, obstacle


def _finer(axis: Axis, first: Spread, share: float, probe: Probe) -> Iterator[Mask]:
    """Where key heads are too few for the share, one query head of each may go. The same sums then lose terms."""
    unit = first.gone[axis]
    width, size = int(unit.sum()), len(unit)

    def miss(count: int) -> float:
        return abs(min(round(share * count), count - 1) / count - share)

    for block in range(1, width) if unit[:width].all() and size % width == 0 else ():
        if width % block == 0 and miss(width // block) < miss(size // width):
            spread = probe(axis, finer := np.arange(size) % width < block)
            if spread.obstacle is None and (spread.gone[axis] == finer).all() and _sums(spread) == _sums(first):
                yield finer


def _sums(spread: Spread) -> set[object]:
    """The products that lose terms, and the weights that lose columns."""
    steps = {value.step for value, _ in spread.gone if value.step is not None}
    return {(step, axis) for step in steps for axis in summed_axes(step) if axis in spread.gone} | {
        axis for axis in spread.gone if axis[0].step is None and axis[1] > 0
    }


def _tiled(unit: Mask, free: Mask) -> Labels | None:
    offsets, labels, count = np.flatnonzero(unit) - unit.argmax(), np.full(len(free), -1), 0
    for channel in np.flatnonzero(free):
        if labels[channel] < 0:
            members = channel + offsets
            if members[-1] >= len(free) or (labels[members] >= 0).any() or not free[members].all():
                return None
            labels[members], count = count, count + 1
    return labels


def _decoded(axis: Axis, own: Labels, probe: Probe) -> dict[Axis, Labels] | None:
    """Each unit gets a code, and each probe removes those with one bit set. A slice's fate then spells its unit's code.

    The codes are shuffled, since a regular pattern of channels may be a slice of another dimension after a reshape.
    """
    count = int(own.max()) + 1
    codes = np.random.default_rng(0).permutation(count) + 1
    spelled: dict[Axis, Labels] = {}
    for bit in range(count.bit_length()):
        chosen = (own >= 0) & (codes[own] >> bit & 1 == 1)
        gone = probe(axis, chosen).gone
        if (gone[axis] != chosen).any():
            return None
        for each, slices in gone.items():
            spelled[each] = spelled.get(each, 0) + (slices.astype(np.int64) << bit)
    units = np.full(1 << count.bit_length(), -1)
    units[codes] = np.arange(count)
    return {each: units[code] for each, code in spelled.items()}
