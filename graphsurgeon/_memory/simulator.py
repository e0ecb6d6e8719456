"""Plays a step's log under a plan, on the runtime's own recipes, with sizes in place of memory."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from graphsurgeon._memory.log import DONE, EXIT, FREE, GRADIENTS, RELEASE, RUN, SAVE, USE, Log
from graphsurgeon._memory.recipes import KEEP, Contents, Recipe, gone, hold, remake

# In FLOPs: moving a byte, and launching a kernel from Python. So pointwise work is not free.
_PER_BYTE, _PER_KERNEL = 3, 60_000
_MOST_REPEATS = 4  # A plan that takes longer than so many forwards is of no use.


def costs_of(log: Log) -> list[int]:
    return [kernel.flops + _PER_BYTE * kernel.moved + _PER_KERNEL for kernel in log.kernels]


class Forecast(NamedTuple):
    """A plan, and what a step takes under it."""

    peak: int
    cost: int
    flops: int
    states: list[int]
    levels: Any  # The bytes in use at each moment.
    kernels: list[int]  # For each moment, the forward kernel that it belongs to.
    repeats: list[int]  # The kernels that run again.
    spans: list[tuple[int, int, int]]  # For each piece of memory: its contents, and the moments it waits between.
    exit: int  # The moment at which the call returns.


class _Meter:
    """The state of one simulation."""

    def __init__(self) -> None:
        self.level = self.gradients = 0
        self.levels: list[int] = []
        self.kernels: list[int] = []
        self.repeats: list[int] = []
        self.spans: list[tuple[int, int, int]] = []


class _SimulatedStorage:
    """Stands for a storage."""

    __slots__ = ("__weakref__", "meter", "number", "since", "size")

    def __init__(self, meter: _Meter, size: int, number: int = -1) -> None:
        self.meter, self.size, self.number, self.since = meter, size, number, len(meter.levels)
        meter.level += size

    def __del__(self) -> None:
        meter = self.meter
        meter.level -= self.size
        meter.spans.append((self.number, self.since, len(meter.levels)))

    def clone(self) -> "_SimulatedStorage":
        return _SimulatedStorage(self.meter, self.size)


class _Pretence:
    """Stands for a kernel's call."""

    __slots__ = ("fresh", "index", "meter", "own", "workspace", "writes", "written")

    def __init__(self, meter: _Meter, index: int, log: Log) -> None:
        kernel = log.kernels[index]
        self.meter, self.index, self.writes, self.workspace = meter, index, kernel.writes, kernel.workspace
        self.written, self.own = kernel.outputs[: len(kernel.writes)], list[Any]()
        self.fresh = [(log.sizes[number], number) for number in kernel.outputs[len(kernel.writes) :]]

    def run(self, given: list[_SimulatedStorage]) -> list[_SimulatedStorage]:
        meter = self.meter
        made = [_SimulatedStorage(meter, size, number) for size, number in self.fresh]
        meter.levels.append(meter.level + meter.gradients + self.workspace)
        meter.kernels.append(self.index)
        meter.repeats.append(self.index)
        for position, number in zip(self.writes, self.written, strict=True):
            given[position].number = number
        return [given[position] for position in self.writes] + made if self.writes else made


class Simulator:
    """Runs plans on one log."""

    def __init__(self, log: Log) -> None:
        self._log, self._costs = log, costs_of(log)

    def run(self, states: list[int]) -> Forecast:
        step = _Simulation(self._log, states)
        step.play()
        meter, kernels = step.meter, self._log.kernels
        levels = np.array(meter.levels or [0])
        cost, flops = sum([self._costs[i] for i in meter.repeats]), sum([kernels[i].flops for i in meter.repeats])
        return Forecast(
            int(levels.max()), cost, flops, states, levels, meter.kernels, meter.repeats, meter.spans, step.exit
        )


class _Simulation:
    """Holds what the user's code, the saved tensors and the running node would."""

    def __init__(self, log: Log, states: list[int]) -> None:
        self.meter, self.exit, self._log, self._states = _Meter(), -1, log, states
        self._live: dict[int, tuple[Contents, _SimulatedStorage]] = {}
        self._read: dict[int, tuple[Contents, _SimulatedStorage]] = {}
        self._slots: dict[int, Contents] = {}
        self._copies: weakref.WeakValueDictionary[int, _SimulatedStorage] = weakref.WeakValueDictionary()
        self._known: dict[int, Any] = {}

    def play(self) -> None:
        meter, live, slots = self.meter, self._live, self._slots
        for event in self._log.events:
            kind = event[0]
            if kind == RUN:
                self._run(event[1])
            elif kind == FREE and event[1] in live:
                live[event[1]][1].since = len(meter.levels)
                del live[event[1]]
            elif kind == SAVE:
                slots[event[1]] = self._contents(event[2])
            elif kind == USE and event[1] in slots:
                self._use(slots[event[1]])
                if len(meter.repeats) > _MOST_REPEATS * len(self._log.kernels):
                    meter.levels.append(2**60)
                    meter.kernels.append(0)
                    return
            elif kind == DONE:
                self._read.clear()
            elif kind == RELEASE:
                slots.pop(event[1], None)
            elif kind == GRADIENTS:
                meter.gradients = event[1]
                meter.levels.append(meter.level + meter.gradients)
                meter.kernels.append(event[2])
            elif kind == EXIT:
                self._close()

    def _contents(self, number: int) -> Contents:
        return self._known[number]() or Contents(_SimulatedStorage(self.meter, 0))

    def _use(self, contents: Contents) -> None:
        if (memory := contents.at_hand()) is None:
            (memory,) = remake([contents], hold if self.exit >= 0 else None)
        self._read[contents.number] = contents, memory

    def _run(self, index: int) -> None:
        log, meter, states, live = self._log, self.meter, self._states, self._live
        kernel, recipe = log.kernels[index], None
        if any([states[number] for number in kernel.outputs]):
            recipe = Recipe(_Pretence(meter, index, log), [self._contents(number) for number in kernel.inputs], index)
            for contents in recipe.inputs:
                contents.is_read = True
            if kernel.own_bytes:
                recipe.call.own.append(_SimulatedStorage(meter, kernel.own_bytes))
            for key, size in kernel.copies.items():
                recipe.call.own.append(
                    self._copies.get(key) or self._copies.setdefault(key, _SimulatedStorage(meter, size))
                )
        for i, number in enumerate(kernel.outputs):
            if i < len(kernel.writes) and (entry := live.pop(kernel.inputs[kernel.writes[i]], None)) is not None:
                old, memory = entry
                old.data = memory.clone() if old.recipe is None and old.is_read else None
                old.seen, old.is_dirty, memory.number = gone, True, number
            else:
                memory = _SimulatedStorage(meter, log.sizes[number], number)
            contents = Contents(memory, states[number], recipe if states[number] != KEEP else None)
            contents.number, live[number], self._known[number] = number, (contents, memory), weakref.ref(contents)
            if recipe is not None:
                recipe.outputs.append(self._known[number])
        meter.levels.append(meter.level + kernel.workspace)
        meter.kernels.append(index)

    def _close(self) -> None:
        """As `Stash.close` does."""
        self.exit, saved = len(self.meter.levels), set(self._slots.values())
        for number, (contents, memory) in self._live.items():
            if contents in saved:
                contents.data, contents.recipe = memory, None
            else:
                contents.data, contents.seen = (
                    memory.clone() if contents.recipe is None and contents.is_read else None,
                    gone,
                )
                self._live[number] = Contents(memory), memory
