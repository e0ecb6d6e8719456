"""Plays a step's log under a plan, on the runtime's own recipes, with numbers in place of memory.

Lifetimes do not depend on sizes. So a plan is played once, and then priced at any size with a few array operations.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np

from graphsurgeon._train.memory.amounts import Amounts, copy_pieces
from graphsurgeon._train.memory.log import DONE, EXIT, FREE, GRADIENTS, RELEASE, RUN, SAVE, USE, Log, LoggedKernel
from graphsurgeon._train.memory.recipes import KEEP, Contents, Recipe, gone, hold, remake

_MOST_REPEATS = 4  # A plan that takes longer than so many forwards is of no use.


class Schedule(NamedTuple):
    """When each piece of memory lives under a plan."""

    spans: np.ndarray  # Four rows: the piece, the moment it is made at, the one it waits from, and the one it dies at.
    moments: np.ndarray  # Three rows: the forward kernel it belongs to, the workspace in use, and the gradients.
    repeats: np.ndarray  # The kernels that run again.
    exit: int  # The moment at which the call returns.
    is_useless: bool


class Forecast(NamedTuple):
    """A plan, and what a step takes under it."""

    peak: int
    cost: float  # In seconds.
    states: list[int]
    levels: np.ndarray  # The bytes in use at each moment.
    schedule: Schedule


def priced(states: list[int], schedule: Schedule, amounts: Amounts) -> Forecast:
    (pieces, born, _, died), (_, workspaces, gradients) = schedule.spans, schedule.moments
    sizes, count = amounts.pieces[pieces], len(gradients) + 1
    levels = np.cumsum(np.bincount(born, sizes, count) - np.bincount(died, sizes, count))[:-1]
    levels = levels + amounts.workspaces[workspaces] + amounts.gradients[gradients]
    peak = 2**60 if schedule.is_useless else round(levels.max())
    return Forecast(peak, float(amounts.seconds[schedule.repeats].sum()), states, levels, schedule)


class _Meter:
    """The state of one simulation. Its lists are the tables of a `Schedule`, flat."""

    def __init__(self) -> None:
        self.now, self.gradients = 0, -1
        self.moments: list[int] = []
        self.repeats: list[int] = []
        self.spans: list[int] = []

    def tick(self, kernel: int, workspace: int) -> None:
        self.now += 1
        self.moments += kernel, workspace, self.gradients


class _SimulatedStorage:
    """Stands for a storage."""

    __slots__ = ("__weakref__", "born", "meter", "piece", "since")

    def __init__(self, meter: _Meter, piece: int) -> None:
        self.meter, self.piece = meter, piece
        self.born = self.since = meter.now

    def __del__(self) -> None:
        self.meter.spans += self.piece, self.born, self.since, self.meter.now

    def clone(self) -> "_SimulatedStorage":
        return _SimulatedStorage(self.meter, self.piece)


class _Pretence:
    """Stands for a kernel's call."""

    __slots__ = ("index", "meter", "outputs", "own", "writes")

    def __init__(self, meter: _Meter, index: int, kernel: LoggedKernel, own: list[_SimulatedStorage]) -> None:
        self.meter, self.index, self.writes, self.outputs, self.own = meter, index, kernel.writes, kernel.outputs, own

    def run(self, given: list[_SimulatedStorage]) -> list[_SimulatedStorage]:
        meter, writes = self.meter, self.writes
        made = [_SimulatedStorage(meter, number) for number in self.outputs[len(writes) :]]
        meter.tick(self.index, self.index)
        meter.repeats.append(self.index)
        if not writes:
            return made
        for position, number in zip(writes, self.outputs, strict=False):
            given[position].piece = number
        return [given[position] for position in writes] + made


class Simulator:
    """Runs plans on one log."""

    def __init__(self, log: Log) -> None:
        self._log, self._copy_pieces = log, copy_pieces(log)

    def run(self, states: list[int]) -> Schedule:
        step = _Simulation(self._log, states, self._copy_pieces)
        is_useless, meter, end = not step.play(), step.meter, step.exit
        if not meter.now:
            meter.tick(0, -1)
        del step  # With it dies all memory that is left.
        spans, moments = np.array(meter.spans, int).reshape(-1, 4), np.array(meter.moments, int).reshape(-1, 3)
        return Schedule(spans.T.copy(), moments.T.copy(), np.array(meter.repeats, int), end, is_useless)


class _Simulation:
    """Holds what the user's code, the saved tensors and the running node would."""

    def __init__(self, log: Log, states: list[int], copy_pieces: dict[int, int]) -> None:
        self.meter, self.exit, self._log, self._states = _Meter(), -1, log, states
        self._copy_pieces = copy_pieces
        self._live: dict[int, tuple[Contents, _SimulatedStorage]] = {}
        self._read: dict[int, tuple[Contents, _SimulatedStorage]] = {}
        self._slots: dict[int, Contents] = {}
        self._copies: weakref.WeakValueDictionary[int, _SimulatedStorage] = weakref.WeakValueDictionary()
        self._known: dict[int, Any] = {}

    def play(self) -> bool:
        """False if it gave up."""
        meter, live, slots = self.meter, self._live, self._slots
        for event in self._log.events:
            kind = event[0]
            if kind == RUN:
                self._run(event[1])
            elif kind == FREE and event[1] in live:
                live[event[1]][1].since = meter.now
                del live[event[1]]
            elif kind == SAVE:
                slots[event[1]] = self._contents(event[2])
            elif kind == USE and event[1] in slots:
                self._use(slots[event[1]])
                if len(meter.repeats) > _MOST_REPEATS * len(self._log.kernels):
                    return False
            elif kind == DONE:
                self._read.clear()
            elif kind == RELEASE:
                slots.pop(event[1], None)
            elif kind == GRADIENTS:
                meter.gradients = event[1]
                meter.tick(event[2], -1)
            elif kind == EXIT:
                self._close()
        return True

    def _contents(self, number: int) -> Contents:
        return self._known[number]() or Contents(_SimulatedStorage(self.meter, -1))

    def _use(self, contents: Contents) -> None:
        if (memory := contents.at_hand()) is None:
            (memory,) = remake([contents], hold if self.exit >= 0 else None)
        self._read[contents.number] = contents, memory

    def _run(self, index: int) -> None:
        log, meter, states, live = self._log, self.meter, self._states, self._live
        kernel, recipe = log.kernels[index], None
        if any([states[number] for number in kernel.outputs]):
            own = [_SimulatedStorage(meter, len(log.sizes) + index)] if kernel.own_bytes else []
            for key in kernel.copies:
                if (copy := self._copies.get(key)) is None:
                    copy = self._copies[key] = _SimulatedStorage(meter, self._copy_pieces[key])
                own.append(copy)
            recipe = Recipe(
                _Pretence(meter, index, kernel, own), list(map(self._contents, kernel.inputs)), index, index
            )
            for contents in recipe.inputs:
                contents.is_read = True
        for i, number in enumerate(kernel.outputs):
            if i < len(kernel.writes) and (entry := live.pop(kernel.inputs[kernel.writes[i]], None)) is not None:
                old, memory = entry
                old.data = memory.clone() if old.recipe is None and old.is_read else None
                old.seen, old.is_dirty, memory.piece = gone, True, number
            else:
                memory = _SimulatedStorage(meter, number)
            contents = Contents(memory, states[number], recipe if states[number] != KEEP else None)
            contents.number, live[number], self._known[number] = number, (contents, memory), weakref.ref(contents)
            if recipe is not None:
                recipe.outputs.append(self._known[number])
        meter.tick(index, index)

    def _close(self) -> None:
        """As `Stash.close` does."""
        self.exit, saved = self.meter.now, set(self._slots.values())
        for number, (contents, memory) in self._live.items():
            if contents in saved:
                contents.data, contents.recipe = memory, None
            else:
                contents.data, contents.seen = (
                    memory.clone() if contents.recipe is None and contents.is_read else None,
                    gone,
                )
                self._live[number] = Contents(memory), memory
