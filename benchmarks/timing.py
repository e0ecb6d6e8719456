"""Interleaved timing of contenders, as ratios with their spread."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Settings:
    device: str
    seconds: float  # Spent on timing each comparison.
    compile: bool


@dataclass
class Row:
    work: str
    measure: str
    value: float | None
    low: float | None = None  # The quartiles over rounds.
    high: float | None = None
    target: str = ""
    note: str = ""


def race(contenders: dict[str, Callable[[], Any]], settings: Settings) -> dict[str, list[float]]:
    """Seconds for each contender in each round. They take turns, and the order rotates."""
    synchronize = torch.get_device_module(settings.device).synchronize
    names = list(contenders)
    for name in names * 2:
        contenders[name]()
    times: dict[str, list[float]] = {name: [] for name in names}
    deadline, rounds = time.perf_counter() + settings.seconds, 0
    while rounds < 7 or time.perf_counter() < deadline:
        for name in names[rounds % len(names) :] + names[: rounds % len(names)]:
            synchronize()
            start = time.perf_counter()
            contenders[name]()
            synchronize()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return times


def ratio(work: str, measure: str, above: list[float], below: list[float], target: str = "") -> Row:
    low, middle, high = statistics.quantiles([a / b for a, b in zip(above, below, strict=True)], n=4)
    note = f"{statistics.median(above) * 1e3:.1f} ms / {statistics.median(below) * 1e3:.1f} ms"
    return Row(work, measure, middle, low, high, target, note)


def assert_agree(found: Any, expected: Any, tolerance: float = 1e-3) -> None:
    """By norm, since rounding flips the odd ReLU and with it one sample's gradient."""
    for a, b in zip(found, expected, strict=True):
        error = float(((a - b).norm() / b.norm().clamp_min(1e-12)).detach())
        if not error <= tolerance:
            raise AssertionError(f"The contenders disagree: relative error {error:.1e}")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
