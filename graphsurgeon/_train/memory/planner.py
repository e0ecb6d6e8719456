"""Finds plans that trade peak memory against extra work.

Minimum cuts give a front of plans. The gap in it where the budget falls is filled greedily, and then by plans that
follow one end of the gap in the early layers and the other in the late ones. The budget only chooses the gap, so a
smaller one never gives a higher peak. Cuts and greedy moves treat all copies of a repeated block as one.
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
_UNIQUE_SHARE = 0.4  # With more kinds for each kernel, a step is not made of repeated blocks.
_SMALL = 100  # Kernels.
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
        costs, marks, is_first = self.amounts.seconds, self._marks, not self._marks
        count, kinds, trials, moves = len(self._kinds), self._kinds, _TRIALS, 1
        is_unique = kinds.max() > _UNIQUE_SHARE * count and (count > _SMALL or self._log.has_inner_gradients())
        if is_unique:  # A few moves would reach only a few of its kernels.
            kinds, trials, moves = np.arange(count), _THOROUGH_TRIALS, 1 + count // _KERNELS_A_MOVE
        if is_first:
            cuts = map(self._forecast, self._all_cuts(kinds, costs)) if is_unique else self._quick_cuts(kinds, costs)
            self.curve = front = _front([self.plain, *cuts])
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
            found = [*found, *self._greedy(high, low or 0.7 * high.peak, kinds, costs, trials, moves)]
        self.curve = _front(found)
        return _front(forecast for forecast in found if forecast.peak >= low) if is_first else self.curve

    def _search_thoroughly(self) -> list[Forecast]:
        """It goes by counted work, so that whether a budget can be met does not hang on a clock."""
        count, amounts = len(self._log.kernels), self.amounts
        kinds, costs = np.arange(count), np.array([counted_seconds(kernel) for kernel in self._log.kernels])
        self.amounts = amounts._replace(seconds=costs)
        found = _front([self.plain, *map(self._forecast, self._all_cuts(kinds, costs))])
        moves = 1 + count // _KERNELS_A_MOVE
        found += self._greedy(found[0], 0.7 * found[0].peak, kinds, costs, _THOROUGH_TRIALS, moves)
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
        kernels, done = len(self._log.kernels), self._done()
        weights = self._sizes * np.where(self._dirty, 9, 1)
        widths = np.cumsum(
            np.bincount(self._maker + 1, weights, kernels + 2) - np.bincount(self._death + 1, weights, kernels + 2)
        )
        barriers = np.zeros(len(weights), bool)
        for j in range(1, parts):
            off = parts * done - j
            place = np.argmin((widths[:kernels] + 1) * (1 + off**2) + 1e18 * (abs(off) > 0.5))
            barriers |= (self._maker < place) & (self._death >= place)
        return barriers

    def _done(self) -> np.ndarray:
        """For each kernel, the share of the saved bytes that have been made."""
        done = np.cumsum(np.bincount(self._maker, self._sizes * self._saved, len(self._log.kernels)))
        return done / max(1, done[-1])

    def _cutter(self, kinds: np.ndarray, costs: np.ndarray) -> tuple[MinCut, np.ndarray, np.ndarray]:
        """With each kernel's work in bytes, and the saved contents that are cheap to make."""
        cutter = MinCut(self._log, kinds, self._maker, self._saved, self._dirty, self._pinned, self.plain.peak / 1e7)
        work = costs * (self._sizes * self._saved).sum() / costs.sum()
        return cutter, work, cutter.dropped(self._barriers(1), work, self._sizes) & self._saved

    def _quick_cuts(self, kinds: np.ndarray, costs: np.ndarray) -> Iterator[Forecast]:
        """The barriers that serve best where all else is dropped are then tried at each price."""
        (cutter, work, cheap), seen = self._cutter(kinds, costs), dict[bytes, Forecast]()

        def cut(barriers: np.ndarray, price: float, temporary: np.ndarray | bool = False) -> Forecast:
            dropped = cutter.dropped(barriers, price * work, self._sizes)
            states = self._tidied(np.where(dropped, np.where(temporary, TEMP, HOLD), KEEP).tolist())
            return seen.get(key := bytes(states)) or seen.setdefault(key, self._forecast(states))

        copies = np.bincount(kinds)[kinds[self._maker]]
        blocks = int(np.bincount(copies, self._sizes * self._saved).argmax())
        root = math.isqrt(len(kinds) // 2)
        counts = sorted({1, min(48, blocks + 1), min(48, max(2, blocks // 2)), min(48, root + 1), min(8, root + 1)})
        best = min(map(self._barriers, counts), key=lambda barriers: cut(barriers, _PRICES[0]).peak)
        for price in _PRICES[::2]:
            cut(best, price)
        for price in _PRICES[5::2]:
            cut(self._barriers(1), price)
        cut(best, _PRICES[0], cheap)
        yield from seen.values()

    def _all_cuts(self, kinds: np.ndarray, costs: np.ndarray) -> Iterator[list[int]]:
        """Plans that keep the barriers, and between them what is dear to make."""
        (cutter, work, cheap), done, seen = self._cutter(kinds, costs), self._done(), set()
        for parts in (1, 2, 3, 4, 6, 8, 12, *(each for each in (24, 48) if len(kinds) > 2 * each**2)):
            barriers = self._barriers(parts)
            for price, slope in itertools.product(_PRICES if parts < 4 else _PRICES[:7], (0.2, 0.9)):
                dropped = cutter.dropped(barriers, price * work, self._sizes * (1 - slope * done[self._maker]))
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
                stack += self._sources[number] if states[number] else ()
        return needed

    def _tidied(self, states: list[int]) -> list[int]:
        """What nothing needs gets no recipe."""
        needed = self._needed(states)
        return [state if number in needed else KEEP for number, state in enumerate(states)]

    def _move(
        self, number: int, states: list[int], needed: set[int], costs: np.ndarray
    ) -> tuple[dict[int, int], float]:
        """Drop contents further, with those before them that nothing holds yet. Gives the changes and their cost."""
        changes, cost, stack, seen = {number: states[number] + 1}, 0.0, [number], {number}
        while stack and len(seen) < 24:
            index = self._maker[stack.pop()]
            cost += costs[index]
            for other in self._log.kernels[index].inputs:
                is_absent = other not in needed or states[other] == TEMP or self._dirty[other]
                if other not in seen and is_absent and not self._pinned[other]:
                    changes[other] = states[other] or TEMP
                    seen.add(other)
                    stack.append(other)
        return changes, cost

    def _greedy(
        self, now: Forecast, target: float, kinds: np.ndarray, costs: np.ndarray, trials: int, moves: int
    ) -> Iterator[Forecast]:
        """Each round tries the moves that promise the most memory over the target for their cost."""
        trust: dict[tuple[int, int], float] = defaultdict(lambda: 1.0)
        offers: list[Offer] | None = None
        for _ in range(trials):
            offers = self._offers(now, target, kinds, costs) if offers is None else offers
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

    def _offers(self, now: Forecast, target: float, kinds: np.ndarray, costs: np.ndarray) -> list[Offer]:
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
            moves = [self._move(number, now.states, needed, costs) for number in numbers]
            changes = {number: state for each, _ in moves for number, state in each.items()}
            offers.append((gains[numbers].sum() / sum(cost for _, cost in moves), name, changes))
        return offers


def _excess(forecast: Forecast, target: float) -> float:
    return float(np.square(np.maximum(0.0, forecast.levels - target)).sum())
