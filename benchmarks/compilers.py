"""The compilers side by side, by CPU time on one thread, which other load disturbs less than the clock does.

Run `python -m benchmarks.compilers`. A first step includes the time of the C++ compiler, with an empty cache.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import graphsurgeon as gs
from benchmarks.__main__ import MALLOC
from benchmarks.losses import Workload
from benchmarks.timing import Work, assert_agree
from benchmarks.training import WORKLOADS, by_make_fx, by_torch_compile, step_of

_TURNS = 21


def _seconds(work: Work) -> float:
    def now() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = now()
    work()
    return now() - start


def _compare(title: str, work: Workload) -> None:
    eager = step_of(work.loss, work)
    others = {
        "gs.compile": step_of(gs.compile(work.loss, assume_equal=work.assume_equal), work),
        "fuse=True": step_of(gs.compile(work.loss, assume_equal=work.assume_equal, fuse=True), work),
        "torch.compile": by_torch_compile(work),
        "make_fx with Inductor": by_make_fx(work),
    }
    expected, first = eager(), {name: _seconds(step) for name, step in others.items()}
    for step in others.values():
        assert_agree(step(), expected, 2e-2)
    turns = [{name: _seconds(step) for name, step in {"eager": eager, **others}.items()} for _ in range(_TURNS)]
    plain = statistics.median(turn["eager"] for turn in turns)
    for name in others:
        low, median, high = statistics.quantiles(turn["eager"] / turn[name] for turn in turns)
        print(
            f"{title}, {name}: speedup {median:.2f} (quartiles {low:.2f} to {high:.2f}); "
            f"first step {first[name]:.1f} s, or {first[name] / plain:.0f} eager steps",
            flush=True,
        )


def main() -> None:
    if sys.argv[1:] != ["--measure"]:  # These settings are read at the start of a process.
        with tempfile.TemporaryDirectory() as cache:
            own = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": cache}
            command = [sys.executable, "-m", "benchmarks.compilers", "--measure"]
            sys.exit(subprocess.run(command, env=os.environ | MALLOC | own).returncode)
    torch.manual_seed(0)
    for compiled in (gs.compile(torch.sin, fuse=True), torch.compile(lambda x: x.cos())):  # No first step imports.
        compiled(torch.ones(8))
    for name, build, count, _ in WORKLOADS[1:4]:  # The others take many minutes.
        _compare(f"{name}, {count} points", build(count))


if __name__ == "__main__":
    main()
