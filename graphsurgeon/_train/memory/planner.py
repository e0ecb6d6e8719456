"""Finds plans that trade peak memory against extra work.

Minimum cuts give a front of plans. The gap in it where the budget falls is filled greedily, and then by plans that
follow one end of the gap in the early layers and the other in the late ones. The budget only chooses the gap, so a
smaller one never gives a higher peak. Cuts and greedy moves treat all copies of a repeated block as one,
unless that finds no plan within the budget.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from graphsurgeon._train.memory.amounts import Amounts
from graphsurgeon._train.memory.log import EXIT, FREE, RELEASE, RUN, SAVE, Log
from graphsurgeon._train.memory.min_cut import MinCut, kinds_of
from graphsurgeon._train.memory.recipes import HOLD, KEEP, TEMP
from graphsurgeon._train.memory.simulator import Forecast, Simulator, priced
from graphsurgeon._train.memory.timing import counted_seconds

_PRICES = np.geomspace(0.03, 10, 11)  # Of work in bytes, relative to the step's own ratio of the two.
_TRIALS, _THOROUGH_TRIALS, _BLENDS = 10, 110, 6  # The simulations of each kind of search.
_KERNELS_A_MOVE = 700  # In a larger step, each trial of a thorough search makes several moves.
_SIMULATION = 4e-5  # Seconds a kernel. At a further size, a blend has to promise more than a few simulations take.
_WORTH = 0.05  # Of the lowest peak: what one more forward has to save, where the budget is missed anyway.

Offer = tuple[float, tuple[int, int], dict[int, int]]  # What it promises, its name, and the states that it changes.


def _front(forecasts: Iterable[Forecast]) -> list[Forecast]:
    """Those that no other beats in both peak and cost, the lowest peak first."""
    front: list[Forecast] = []
    for forecast in sorted(forecasts, key=lambda each: each[:2]):
        if not front or forecast.cost < front[-1].cost:
            front.append(forecast)
    return front


class DropPlanner:
    """Searches one step's log for the cheapest tensors to drop, so that its peak fits a budget."""

    def __init__(self, log: Log, amounts: Amounts) -> None:
        self._log, self._simulator = log, Simulator(log)
        count = len(log.sizes)
        self._maker = np.zeros(count, int)
        self._death, self._dirty = np.full(count, len(log.kernels)), np.zeros(count, bool)
        self._pinned, self._saved = np.zeros(count, bool), np.zeros(count, bool)
        self._read_log()
        self._kinds = kinds_of(log)
        self._sources = [log.kernels[index].inputs for index in self._maker.tolist()]
        self._marks: list[Forecast] = []  # Some of the cuts, by rising peak.
        self._filled: set[int] = set()  # The gaps between them that the greedy search has been in.
        self._was_thorough = False
        self.amounts = amounts
        self.plain = self._forecast([KEEP] * count)
        self.curve = [self.plain]
        self.resize(amounts)

    def resize(self, amounts: Amounts) -> None:
        """Price the plans found so far for a call of another size."""
        self.amounts, self._sizes = amounts, amounts.pieces[: len(self._maker)]
        self.plain = priced(self.plain.states, self.plain.schedule, amounts)
        self.curve = [self.plain, *(priced(f.states, f.schedule, amounts) for f in self.curve if any(f.states))]
        self._marks = [priced(f.states, f.schedule, amounts) for f in self._marks]

    def _forecast(self, states: list[int]) -> Forecast:
        return priced(states, self._simulator.run(states), self.amounts)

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
        is_first, choices = not self._marks, self._search(budget)
        if budget < choices[0].peak and not self._was_thorough:
            self._was_thorough, choices = True, self._search_thoroughly()
        gap = bisect.bisect([forecast.peak for forecast in choices], budget)
        if gap in (0, len(choices)):
            return choices[max(0, gap - 1)]
        return self._blended(choices[gap - 1], choices[gap], budget, 0 if is_first else _SIMULATION)

    def cautious(self, budget: float, chosen: Forecast) -> Forecast:
        """A plan that leaves more room than `chosen`, found with little search."""
        if not (self._saved & ~self._pinned).any():
            return chosen
        self._search(budget)
        front = _front(self.curve)
        found = next((forecast for forecast in reversed(front) if forecast.peak <= budget), front[0])
        return found if found.peak < chosen.peak else chosen

    def sensible(self, lowest: Forecast) -> Forecast:
        """For a budget that cannot be met: a plan near the lowest, which does not pay much for its last few bytes."""
        if lowest.peak > (1 - _WORTH) * self.plain.peak:
            return self.plain
        rate = _WORTH * lowest.peak / self.amounts.seconds.sum()
        return min([lowest, *self.curve], key=lambda forecast: forecast.peak + rate * forecast.cost)

    def _search(self, budget: float) -> list[Forecast]:
        """The plans to choose from."""
        kinds, marks, is_first = self._kinds, self._marks, not self._marks
        if is_first:
            root = 1 + math.isqrt(len(kinds) // 2)  # About so many parts give a chain its lowest peak.
            self.curve = front = self._cuts(kinds, sorted({1, 3, min(8, root), min(48, root)}), _PRICES[:1])
            # Gaps of some width give the greedy search room to beat their lower ends.
            marks.append(front[0])
            for forecast in front:
                if forecast.peak > 1.25 * marks[-1].peak or (forecast is front[-1] and forecast is not marks[-1]):
                    marks.append(forecast)
        gap = bisect.bisect([forecast.peak for forecast in marks], budget)
        low, high = marks[gap - 1].peak if gap else 0, marks[min(gap, len(marks) - 1)]
        found = self.curve
        if gap not in self._filled:
            self._filled.add(gap)
            found = [*found, *self._greedy(high, low or 0.7 * high.peak, kinds, _TRIALS, 1)]
        self.curve = _front(found)
        return _front(forecast for forecast in found if forecast.peak >= low) if is_first else self.curve

    def _search_thoroughly(self) -> list[Forecast]:
        """Each kernel by itself. It goes by counted work, so that no clock decides whether a budget can be met."""
        count, amounts = len(self._log.kernels), self.amounts
        self.amounts = amounts._replace(seconds=np.array([counted_seconds(kernel) for kernel in self._log.kernels]))
        parts = [1, 2, 3, 4, 6, 8, 12, *(each for each in (24, 48) if count > 2 * each**2)]
        found = self._cuts(kinds := np.arange(count), parts, _PRICES[:4])
        found += self._greedy(found[0], 0.7 * found[0].peak, kinds, _THOROUGH_TRIALS, 1 + count // _KERNELS_A_MOVE)
        self.amounts = amounts
        self.curve = _front([*self.curve, *(priced(f.states, f.schedule, amounts) for f in found)])
        return self.curve

    def _blended(self, low: Forecast, high: Forecast, budget: float, least: float) -> Forecast:
        """Bisects for the place up to which the call has to follow `low`."""
        tight, loose = np.array(low.states), np.array(high.states)
        places = np.flatnonzero(tight != loose)
        start, stop = 0, len(places)
        for _ in range(_BLENDS):
            if stop - start < 2 or low.cost - high.cost <= least * len(self._log.kernels):
                break
            middle = (start + stop) // 2
            states = np.where(self._maker < self._maker[places[middle]], tight, loose)
            new = self._forecast(self._tidied(states.tolist()))
            if new.peak > budget or new.peak < low.peak:
                start, stop = (middle, stop) if new.peak > budget else (start, middle)
                high = new if budget < new.peak < high.peak else high
            else:
                stop, low = middle, new if new.cost < low.cost else low
            self.curve = [*self.curve, new] if new is low or new is high else self.curve
        return low

    def _barriers(self, parts: int) -> np.ndarray:
        """The contents that cross some evenly spaced narrow places."""
        kernels = len(self._log.kernels)
        saved = np.cumsum(np.bincount(self._maker, self._sizes * self._saved, kernels))  # Up to each kernel.
        weights = self._sizes * np.where(self._dirty, 9, 1)
        widths = np.cumsum(
            np.bincount(self._maker + 1, weights, kernels + 2) - np.bincount(self._death + 1, weights, kernels + 2)
        )
        barriers = np.zeros(len(weights), bool)
        for j in range(1, parts):
            off = parts * saved / max(1, saved[-1]) - j
            place = np.argmin((widths[:kernels] + 1) * (1 + off**2) + 1e18 * (abs(off) > 0.5))
            barriers |= (self._maker < place) & (self._death >= place)
        return barriers

    def _cuts(self, kinds: np.ndarray, parts: list[int], low_prices: np.ndarray) -> list[Forecast]:
        """A front of plans. The barriers that give the lowest peak at some low price are then tried at all prices."""
        cutter = MinCut(self._log, kinds, self._maker, self._saved, self._dirty, self._pinned, self.plain.peak / 1e7)
        seconds, seen = self.amounts.seconds, dict[bytes, Forecast]()
        work = seconds * (self._sizes * self._saved).sum() / seconds.sum()  # In bytes.
        cheap = cutter.dropped(self._barriers(1), work, self._sizes) & self._saved

        def cut(barriers: np.ndarray, price: float, holds_cheap: bool = True) -> Forecast:
            dropped = cutter.dropped(barriers, price * work, self._sizes)
            states = self._tidied(
                np.where(dropped, HOLD if holds_cheap else np.where(cheap, TEMP, HOLD), KEEP).tolist()
            )
            return seen.get(key := bytes(states)) or seen.setdefault(key, self._forecast(states))

        trials = itertools.product(map(self._barriers, parts), low_prices, (True, False))
        best = min(trials, key=lambda trial: cut(*trial).peak)[0]
        for price in _PRICES[::2]:
            cut(best, price)
        return _front([self.plain, *seen.values()])

    def _needed(self, states: list[int]) -> set[int]:
        needed, stack = set(), np.flatnonzero(self._saved).tolist()
        while stack:
            if (number := stack.pop()) not in needed:
                needed.add(number)
                stack += self._sources[number] if states[number] else ()
        return needed

    def _tidied(self, states: list[int]) -> list[int]:
        """What nothing needs gets no recipe."""
        needed = self._needed(states)
        return [state if number in needed else KEEP for number, state in enumerate(states)]

    def _move(self, number: int, states: list[int], needed: set[int]) -> tuple[dict[int, int], float]:
        """Drop contents further, with those before them that nothing holds yet. Gives the changes and their cost."""
        changes, cost, stack, seen = {number: states[number] + 1}, 0.0, [number], {number}
        while stack and len(seen) < 24:
            index = self._maker[stack.pop()]
            cost += self.amounts.seconds[index]
            for other in self._log.kernels[index].inputs:
                is_absent = other not in needed or states[other] == TEMP or self._dirty[other]
                if other not in seen and is_absent and not self._pinned[other]:
                    changes[other] = states[other] or TEMP
                    seen.add(other)
                    stack.append(other)
        return changes, cost

    def _greedy(self, now: Forecast, target: float, kinds: np.ndarray, trials: int, moves: int) -> Iterator[Forecast]:
        """Each round tries the moves that promise the most memory over the target for their cost."""
        trust: dict[tuple[int, int], float] = defaultdict(lambda: 1.0)
        offers: list[Offer] | None = None
        for _ in range(trials):
            offers = self._offers(now, target, kinds) if offers is None else offers
            offers.sort(key=lambda offer: -offer[0] * trust[offer[1]])
            chosen = offers[:moves]
            if not chosen or not trust[chosen[0][1]]:
                return
            changes = {number: state for *_, each in chosen for number, state in each.items()}
            new = self._forecast([changes.get(number, state) for number, state in enumerate(now.states)])
            yield new
            gain = max(0, _excess(now, target) - _excess(new, target)) / max(new.cost - now.cost, 1e-7)
            for promise, key, _ in chosen:
                trust[key] = min(1, gain / promise)
            if gain > 0 and gain >= 0.6 * max([p * trust[key] for p, key, _ in offers[len(chosen) :]], default=0):
                now, offers = new, None

    def _offers(self, now: Forecast, target: float, kinds: np.ndarray) -> list[Offer]:
        over, count = np.concatenate([[0], np.cumsum(np.maximum(0, now.levels - target))]), len(self._maker)
        pieces, _, since, died = now.schedule.spans
        waits = (pieces >= 0) & (pieces < count) & (died - since > 2)
        gains = 2 * self._sizes * np.bincount(pieces[waits], over[died[waits] - 1] - over[since[waits]], count)
        needed, least = self._needed(now.states), self.plain.peak / max(400, len(self._log.kernels))
        alike = defaultdict(list)
        for number in np.flatnonzero((gains > 0) & ~self._pinned & (self._sizes > least)).tolist():
            if number in needed and now.states[number] != TEMP:
                index = self._maker[number]
                place = number - self._log.kernels[index].outputs[0]
                alike[kinds[index] + len(kinds) * place, now.states[number]].append(number)
        offers = []
        for name, numbers in alike.items():
            moves = [self._move(number, now.states, needed) for number in numbers]
            changes = {number: state for each, _ in moves for number, state in each.items()}
            offers.append((gains[numbers].sum() / sum(cost for _, cost in moves), name, changes))
        return offers


def _excess(forecast: Forecast, target: float) -> float:
    return float(np.square(np.maximum(0.0, forecast.levels - target)).sum())
