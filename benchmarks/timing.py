"""Rows of results, from `gs.benchmark`."""

import importlib
import time
import traceback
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
    offline: bool = False  # Whether models get random weights.
    quick: bool = False  # Whether to leave out what takes minutes to get ready.
    small: bool = False  # Whether to use sizes that only show that everything runs.

    @property
    def is_cpu(self) -> bool:
        return torch.device(self.device).type == "cpu"

    def size(self, small: Any, on_cpu: Any, on_gpu: Any = None) -> Any:
        return small if self.small else on_cpu if self.is_cpu or on_gpu is None else on_gpu


@dataclass
class Row:
    work: str
    measure: str
    value: float | None
    low: float | None = None  # A 95% interval.
    high: float | None = None
    note: str = ""
    seconds: tuple[float, float] | None = None
    peak_bytes: tuple[int | None, int | None] | None = None


def rows_of(name: str, settings: Settings) -> Iterator[Row]:
    """A part that fails gives a row that says so, and the next part runs."""
    torch.manual_seed(0)
    module = importlib.import_module(f"benchmarks.{name}")
    for part in getattr(module, "PARTS", None) or [module.measure]:
        try:
            yield from part(settings)
        except Exception as error:
            traceback.print_exc()
            yield Row(f"{name}: {part.__name__}", "all", None, note=first_line(error))


def captured(work: Work, settings: Settings) -> Work | None:
    """The work under a CUDA graph, made by hand as PyTorch's manual shows. None on other devices."""
    if torch.device(settings.device).type != "cuda":
        return None
    made: list[Any] = []

    def replay() -> Any:
        if not made:
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    work()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                result = work()
            made.extend([graph, result])
        made[0].replay()
        return made[1]

    return replay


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
    return Row(work, measure, result.speedup, *result.interval, note, result.seconds, result.peak_bytes)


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
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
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
