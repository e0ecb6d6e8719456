"""Finds plans that trade peak memory against extra work.

Minimum cuts give a front of plans. The gap in it where the budget falls is then filled greedily. Neither step looks at
the budget itself, so a smaller one never gives a higher peak.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from graphsurgeon._memory.log import EXIT, FREE, RELEASE, RUN, SAVE, Log
from graphsurgeon._memory.recipes import HOLD, KEEP, TEMP
from graphsurgeon._memory.simulator import Forecast, Simulator, costs_of

_UNCUT = 2**30
_PRICES = np.geomspace(0.03, 10, 11)  # Of work in bytes, relative to the step's own ratio of the two.
_TRIALS = 110  # The greedy search's simulations.
_KERNELS_A_MOVE = 700  # In a larger step, each trial makes several moves.


def _front(forecasts: Iterable[Forecast]) -> list[Forecast]:
    """Those that no other beats in both peak and cost, the lowest peak first."""
    front: list[Forecast] = []
    for forecast in sorted(forecasts, key=lambda each: each[:2]):
        if not front or forecast.cost < front[-1].cost:
            front.append(forecast)
    return front


class DropPlanner:
    """Searches one step's log for the cheapest tensors to drop, so that its peak fits a budget."""

    def __init__(self, log: Log) -> None:
        self._log, self._simulator, self._costs = log, Simulator(log), costs_of(log)
        count = len(log.sizes)
        self._sizes, self._maker = np.array(log.sizes, float), np.zeros(count, int)
        self._death, self._dirty = np.full(count, len(log.kernels)), np.zeros(count, bool)
        self._pinned, self._saved = np.zeros(count, bool), np.zeros(count, bool)
        self._read_log()
        self.plain = self._simulator.run([KEEP] * count)
        self.curve = [self.plain]

    def _read_log(self) -> None:
        log, slots, now = self._log, {}, 0
        self._pinned[list(log.pinned)] = True
        for kind, *rest in itertools.takewhile(lambda event: event[0] != EXIT, log.events):
            if kind == RUN:
                now, kernel = rest[0], log.kernels[rest[0]]
                written = [kernel.inputs[position] for position in kernel.writes]
                self._maker[kernel.outputs], self._dirty[written], self._death[written] = now, True, now
                self._pinned[kernel.outputs] |= self._pinned[written].any()
            elif kind == FREE:
                self._death[rest[0]] = now
            elif kind == SAVE:
                slots[rest[0]] = rest[1]
            elif kind == RELEASE:
                slots.pop(rest[0], None)
        self._saved[list(slots.values())] = True
        self._pinned |= self._saved & (self._death == len(log.kernels))  # The user holds those anyway.

    def plan(self, budget: float) -> Forecast:
        """The cheapest plan within the budget, or else the one with the lowest peak."""
        if budget >= self.plain.peak or not (self._saved & ~self._pinned).any():
            return self.plain
        front = _front([self.plain, *map(self._simulator.run, self._cuts())])
        # Gaps of some width give the greedy search room to beat their lower ends.
        marks = [front[0]]
        for forecast in front:
            if forecast.peak > 1.25 * marks[-1].peak or (forecast is front[-1] and forecast is not marks[-1]):
                marks.append(forecast)
        gap = bisect.bisect([forecast.peak for forecast in marks], budget)
        low, high = marks[gap - 1].peak if gap else 0, marks[min(gap, len(marks) - 1)]
        found = [*front, *self._greedy(high, low or 0.7 * high.peak)]
        self.curve = _front(found)
        choices = _front(forecast for forecast in found if forecast.peak >= low)
        return next((forecast for forecast in reversed(choices) if forecast.peak <= budget), choices[0])

    def _cuts(self) -> Iterator[list[int]]:
        """Plans that keep what crosses some evenly spaced narrow places, and between them what is dear to make."""
        kernels, sizes = len(self._log.kernels), self._sizes
        done = np.cumsum(np.bincount(self._maker, sizes * self._saved, kernels))
        done, weights = done / max(1, done[-1]), sizes * np.where(self._dirty, 9, 1)
        widths = np.cumsum(
            np.bincount(self._maker + 1, weights, kernels + 2) - np.bincount(self._death + 1, weights, kernels + 2)
        )
        rate, seen = (sizes * self._saved).sum() / sum(self._costs), set()
        cutter = _Cutter(self._log, self._maker, self._saved, self._dirty, self._pinned, self.plain.peak / 1e7)
        work = np.array(self._costs) * rate
        cheap = cutter.dropped(np.zeros(len(sizes), bool), work, sizes) & self._saved
        for parts in (1, 2, 3, 4, 6, 8, 12, *(each for each in (24, 48) if kernels > 2 * each**2)):
            barriers = np.zeros(len(sizes), bool)
            for j in range(1, parts):
                off = parts * done - j
                place = np.argmin((widths[:kernels] + 1) * (1 + off**2) + 1e18 * (abs(off) > 0.5))
                barriers |= (self._maker < place) & (self._death >= place)
            for price, slope in itertools.product(_PRICES if parts < 4 else _PRICES[:7], (0.2, 0.9)):
                dropped = cutter.dropped(barriers, price * work, sizes * (1 - slope * done[self._maker]))
                for is_temporary in (False, True) if slope < 0.5 and price < 0.2 else (False,):
                    states = np.where(dropped, np.where(cheap & is_temporary, TEMP, HOLD), KEEP).tolist()
                    if (key := bytes(states := self._tidied(states))) not in seen:
                        seen.add(key)
                        yield states

    def _needed(self, states: list[int]) -> set[int]:
        needed, stack = set(), np.flatnonzero(self._saved).tolist()
        while stack:
            if (number := stack.pop()) not in needed:
                needed.add(number)
                stack += self._log.kernels[self._maker[number]].inputs if states[number] else ()
        return needed

    def _tidied(self, states: list[int]) -> list[int]:
        """What nothing needs gets no recipe."""
        needed = self._needed(states)
        return [state if number in needed else KEEP for number, state in enumerate(states)]

    def _move(self, number: int, states: list[int], needed: set[int]) -> tuple[dict[int, int], int]:
        """Drop contents further, with those before them that nothing holds yet. Gives the changes and their cost."""
        changes, cost, stack, seen = {number: states[number] + 1}, 0, [number], {number}
        while stack and len(seen) < 24:
            index = self._maker[stack.pop()]
            cost += self._costs[index]
            for other in self._log.kernels[index].inputs:
                is_absent = other not in needed or states[other] == TEMP or self._dirty[other]
                if other not in seen and is_absent and not self._pinned[other]:
                    changes[other] = states[other] or TEMP
                    seen.add(other)
                    stack.append(other)
        return changes, cost

    def _greedy(self, now: Forecast, target: float) -> Iterator[Forecast]:
        """Each round tries the move that promises the most memory over the target for its cost."""
        trust: dict[tuple[int, int], float] = defaultdict(lambda: 1.0)
        offers: list[tuple[float, tuple[int, int], dict[int, int]]] | None = None
        for _ in range(_TRIALS):
            offers = self._offers(now, target) if offers is None else offers
            offers.sort(key=lambda offer: -offer[0] * trust[offer[1]])
            chosen = offers[: 1 + len(self._log.kernels) // _KERNELS_A_MOVE]
            if not chosen or not trust[chosen[0][1]]:
                return
            changes = {number: state for *_, each in chosen for number, state in each.items()}
            new = self._simulator.run([changes.get(number, state) for number, state in enumerate(now.states)])
            yield new
            gain = max(0, _excess(now, target) - _excess(new, target)) / max(new.cost - now.cost, 1e3)
            for promise, key, _ in chosen:
                trust[key] = min(1, gain / promise)
            if gain > 0 and gain >= 0.6 * max([p * trust[key] for p, key, _ in offers[len(chosen) :]], default=0):
                now, offers = new, None

    def _offers(self, now: Forecast, target: float) -> list[tuple[float, tuple[int, int], dict[int, int]]]:
        over = np.concatenate([[0], np.cumsum(np.maximum(0, now.levels - target))])
        gains: dict[int, float] = defaultdict(float)
        for number, start, end in list(now.spans):
            if number >= 0 and end - start > 2 and now.states[number] != TEMP and not self._pinned[number]:
                gains[number] += 2 * self._sizes[number] * (over[min(end - 1, len(over) - 1)] - over[start])
        needed, least = self._needed(now.states), self.plain.peak / max(400, len(self._log.kernels))
        useful = [n for n, gain in gains.items() if gain > 0 and n in needed and self._sizes[n] > least]
        moves = {number: self._move(number, now.states, needed) for number in useful}
        return [(gains[n] / cost, (n, now.states[n]), changes) for n, (changes, cost) in moves.items()]


def _excess(forecast: Forecast, target: float) -> float:
    return float(np.square(np.maximum(0.0, forecast.levels - target)).sum())


class _Cutter:
    """A flow network. Cutting contents from their kernel keeps them; cutting a kernel from the sink repeats it."""

    def __init__(
        self, log: Log, maker: np.ndarray, saved: np.ndarray, dirty: np.ndarray, pinned: np.ndarray, unit: float
    ) -> None:
        self._maker, self._dirty, self._pinned, self._unit = maker, dirty, pinned, max(unit, 1e-3)
        count, kernels = len(maker), len(log.kernels)
        self._source, self._sink = count + kernels, count + kernels + 1
        uncut = [(count + i, number) for i, kernel in enumerate(log.kernels) for number in set(kernel.inputs)]
        uncut += [(self._source, number) for number in np.flatnonzero(saved).tolist()]
        self._uncut = np.full(len(uncut), _UNCUT)
        ends = np.where(pinned, self._sink, count + maker)
        self._edges = np.array(
            [*uncut, *enumerate(ends), *((count + i, self._sink) for i in range(kernels))], np.int32
        ).T
        self._extras = np.array([kernel.own_bytes + sum(kernel.copies.values()) for kernel in log.kernels])
        largest = np.zeros(kernels)
        np.maximum.at(largest, maker, log.sizes)
        self._is_minor = 16 * np.array(log.sizes) <= largest[maker]  # As a norm's statistics are.

    def dropped(self, barriers: np.ndarray, work: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        from scipy.sparse import csgraph, csr_array

        keeping = np.where(self._dirty & ~self._pinned, _UNCUT // 16, 1 + np.minimum(1e8, sizes / self._unit))
        repeating = 1 + np.minimum(1e8, (work + self._extras) / self._unit)
        repeating[self._maker[barriers & ~self._dirty]] = _UNCUT
        capacities = np.concatenate([self._uncut, keeping, repeating]).astype(np.int32)
        network = csr_array((capacities, tuple(self._edges)), shape=(self._sink + 1,) * 2)
        rest = network - csgraph.maximum_flow(network, self._source, self._sink).flow
        is_reached = np.zeros(self._sink + 1, bool)
        is_reached[csgraph.breadth_first_order(rest > 0, self._source, return_predecessors=False)] = True
        is_repeated = is_reached[len(self._maker) + self._maker]
        return ~self._pinned & (self._dirty | (is_repeated & (is_reached[: len(self._maker)] | ~self._is_minor)))
