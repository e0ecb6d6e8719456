"""Rows of results, from `gs.benchmark`."""

import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import graphsurgeon as gs

Work = Callable[[], Any]


@dataclass
class Settings:
    device: str
    seconds: float  # Spent on timing each comparison.
    peers: bool  # Whether to run torch.compile and other libraries too.

    @property
    def is_cpu(self) -> bool:
        return torch.device(self.device).type == "cpu"


@dataclass
class Row:
    work: str
    measure: str
    value: float | None
    low: float | None = None  # A 95% interval.
    high: float | None = None
    note: str = ""
    seconds: tuple[float, float] | None = None


def rows_of(name: str, settings: Settings) -> list[Row]:
    torch.manual_seed(0)
    rows = []
    with contextlib.redirect_stdout(sys.stderr):  # What peers print must not spoil the JSON.
        for row in importlib.import_module(f"benchmarks.{name}").measure(settings):
            print(f"{row.work}: {row.measure}: {row.value} {row.note}")
            rows.append(row)
    return rows


def ratio(
    work: str,
    measure: str,
    above: Work,
    below: Work,
    settings: Settings,
    tolerance: float | None = 1e-3,
) -> Row:
    """The time of `above` over that of `below`, once they are seen to agree within `tolerance`."""
    if tolerance is not None:
        assert_agree(below(), above(), tolerance)
    result = gs.benchmark(above, below, seconds=settings.seconds, check=False, device=settings.device)
    note = f"{result.seconds[0] * 1e3:.1f} ms / {result.seconds[1] * 1e3:.1f} ms"
    return Row(work, measure, result.speedup, *result.interval, note, result.seconds)


def peer(
    work: str, measure: str, above: Work, below: Work, settings: Settings, tolerance: float | None = 1e-3
) -> Iterator[Row]:
    """Like `ratio`, for a contender that may be missing, fail or be wrong."""
    if settings.peers:
        try:
            yield ratio(work, measure, above, below, settings, tolerance=tolerance)
        except Exception as error:
            yield Row(work, measure, None, note=first_line(error))


def once(work: str, measure: str, above: Work, below: Work, tolerance: float | None = 1e-3) -> Row:
    """Like `ratio`, for work that takes so long that each side is timed once."""
    seconds, results = [], []
    for each in (below, above):
        start = time.perf_counter()
        try:
            results.append(each())
        except Exception as error:
            if each is below:
                raise
            return Row(work, measure, None, note=first_line(error))
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    if tolerance is not None:
        assert_agree(*results, tolerance)
    return Row(
        work,
        measure,
        seconds[1] / seconds[0],
        note=f"{seconds[1]:.2f} s / {seconds[0]:.2f} s",
        seconds=(seconds[1], seconds[0]),
    )


def assert_agree(found: Any, expected: Any, tolerance: float = 1e-3) -> None:
    """By norm, since rounding flips the odd ReLU and with it one sample's gradient."""
    lists = ([each] if isinstance(each, torch.Tensor) else each for each in (found, expected))
    for a, b in zip(*lists, strict=True):
        error = float(((a - b).float().norm() / b.float().norm().clamp_min(1e-12)).detach())
        if not error <= tolerance:
            raise AssertionError(f"The contenders disagree: relative error {error:.1e}")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:120]}"
