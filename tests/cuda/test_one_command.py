"""`python -m benchmarks.on_gpu`, with processes that fail or hang in place of the real ones."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import on_gpu


@pytest.mark.parametrize("hangs", [False, True])
def test_it_goes_on_past_every_failure_and_keeps_to_eight_minutes(hangs, tmp_path, monkeypatch):
    clock, commands = [0.0], []

    def run(command, timeout, **_):
        commands.append(command)
        if hangs:
            clock[0] += timeout
            raise subprocess.TimeoutExpired(command, timeout)
        return SimpleNamespace(returncode=1)

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(on_gpu, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(on_gpu, "os", SimpleNamespace(environ={}, cpu_count=lambda: 1))
    monkeypatch.setattr(sys, "argv", ["on_gpu", str(tmp_path)])
    on_gpu.main()
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [row["work"] for row in rows] == on_gpu.NAMES and clock[0] < 8 * 60
    assert {"cuda", "--offline"} <= set(commands[-1])
    assert ("out of time" if hangs else "compile.test_cuda_graphs.log: FAILED") in (tmp_path / "tests.txt").read_text()
