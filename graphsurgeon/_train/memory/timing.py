"""What running a kernel again costs. It only steers the choice of a plan, and every plan gives the same bits."""

import time
from collections.abc import Callable, Hashable

import torch

from graphsurgeon._base.clock import Clock
from graphsurgeon._graphs.kernels.cost import rough_seconds
from graphsurgeon._train.memory.log import LoggedKernel

LAUNCH = 3e-5  # Seconds of Python, to write a recipe and follow it.
_MOST_KEPT = 4096
_measured: dict[Hashable, float] = {}  # So that all plans of a process go by the same prices.


def counted_seconds(kernel: LoggedKernel) -> float:
    return LAUNCH + rough_seconds(kernel.moved, kernel.flops)


def measured_seconds(key: Hashable, kernel: LoggedKernel, work: Callable[[], object], device: torch.device) -> float:
    """`work` runs the kernel, and has done so once. A kernel that takes less than its launch is not timed."""
    if (counted := counted_seconds(kernel)) < 2 * LAUNCH or not kernel.can_repeat:
        return counted
    if key not in _measured:
        if len(_measured) >= _MOST_KEPT:
            _measured.clear()
        _measured[key] = LAUNCH + _seconds_of(work, Clock(device))
    return _measured.get(key, counted)


def _seconds_of(work: Callable[[], object], clock: Clock) -> float:
    start, busy = clock.mark(), time.process_time()
    work()
    end, busy = clock.mark(), time.process_time() - busy
    clock.wait()
    seconds = clock.between(start, end)
    return min(seconds, busy) if clock.device is None and busy else seconds  # Other processes may have had the core.
