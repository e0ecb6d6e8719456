"""How time and memory grow with the number of ops, and what importing the library costs."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.memory import resident_bytes
from benchmarks.timing import Row, Settings, ratio

_IMPORT = "import time, torch; start = time.perf_counter(); import graphsurgeon; print(time.perf_counter() - start)"


class Unrolled(nn.Module):
    """Five ops a step, one of them a repeat."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.layer, self.steps = nn.Linear(8, 8), steps

    def forward(self, h: Tensor) -> Tensor:
        for _ in range(self.steps):
            h = self.layer(h.sin() * h.sin()) + h
        return h


def timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    gc.collect()
    memory, start = resident_bytes(), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, resident_bytes() - memory


def at_size(ops: int, device: str) -> Iterator[Row]:
    model, x = Unrolled(ops // 5).to(device), torch.randn(2, 8, device=device)
    made: dict[str, Any] = {}
    fast = gs.optimize(model)
    for name, work in {
        "trace": lambda: gs.trace(model, x),
        "rerun": lambda: made["trace"].rerun({0: x + 1}),
        "optimize, first call": lambda: fast(x),
        "draw": lambda: gs.draw(made["trace"]).pipe("svg"),
        "dependencies": lambda: gs.dependencies(made["trace"], 0)[0],
    }.items():
        made[name], seconds, memory = timed(work)
        yield Row(
            f"growth: {name}, {ops:,} ops",
            "microseconds an op",
            seconds / ops * 1e6,
            note=f"{memory / ops / 1e3:.1f} kB an op",
        )


def measure(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:  # An installed package has its bytecode, and the first run makes it.
        environment = (
            os.environ
            if settings.quick
            else {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        )
        seconds = [
            float(subprocess.check_output([sys.executable, "-c", _IMPORT], env=environment))
            for _ in range(2 if settings.quick else 4)
        ]
    yield Row("import graphsurgeon, after torch", "seconds", statistics.median(seconds[1:]))
    tiny, x = (
        nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))).to(settings.device),
        torch.ones(2, 8, device=settings.device),
    )
    yield ratio("100 tiny layers", "trace, in forwards", lambda: gs.trace(tiny, x).output, lambda: tiny(x), settings)
    list(at_size(100, settings.device))  # This loads what is imported lazily.
    for ops in (1000, 10_000, 100_000)[: 1 if settings.quick else 3]:
        yield from at_size(ops, settings.device)
