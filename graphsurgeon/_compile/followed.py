"""Compiling a step whose Python has to run at every call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._capture.record import record
from graphsurgeon._compile.limits import ambient_problem
from graphsurgeon._compile.script import Declined, Script
from graphsurgeon._compile.step import Failed, RunsOriginal, TrainingStep
from graphsurgeon._follow.following import Following
from graphsurgeon._follow.paths import Op, Path, program_of
from graphsurgeon._rewrite.flow import Flow
from graphsurgeon._rewrite.runtime.variant import RewriteReport

# It makes the step of a flow and its inputs, or gives None if that saves no more than so many seconds.
Build = Callable[[Flow, Script, list[Tensor], RewriteReport, float], TrainingStep | None]

# Seconds for each op that is put off, and for each program, on the machine that `Account` prices for.
_AN_OP, _A_PROGRAM = 6e-5, 2e-3
_MAX_PATHS = 100_000
_PATIENCE = 8  # Calls in a row that no program serves. Then it rests for as many, and after more for twice as many.


class Follower:
    """The paths that calls have taken, and the programs at their ends."""

    def __init__(self, build: Build, reason: str) -> None:
        """`reason` is why no recording stands for the call."""
        self._reason = reason
        self._build, self._root, self._size = build, Path(), 0
        self._misses, self._rest, self._next_rest = 0, 0, _PATIENCE
        self._reports: list[RewriteReport] = []
        self.report = RewriteReport()

    def __call__(self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if self._rest:
            self._rest -= 1
            return fn(*args, **kwargs)
        if self._size > _MAX_PATHS:
            self._root, self._size = Path(), 0
        call, self._reports = Following(self._root, self._serve), []
        result = call.during(fn, args, kwargs)
        self._size += call.learned
        self.report = self._report_of(call)
        if self.report.served_by == "graph":
            self._misses, self._next_rest = 0, _PATIENCE
        elif (misses := self._misses + 1) < _PATIENCE:
            self._misses = misses
        else:
            self._misses, self._rest, self._next_rest = _PATIENCE - 2, self._next_rest, 2 * self._next_rest
            if not any([report._account for report in self._reports]):  # Else there was too little to save.
                self.report.fallback = next(iter(call.breaks), self._reason)
        return result

    def _report_of(self, call: Following) -> RewriteReport:
        served = [report for report in self._reports if report.served_by == "graph"]
        others = [line for report in self._reports for line in (*report.refused, report.fallback) if line]
        others += [f"runs the work before it eagerly: {reason}" for reason in dict.fromkeys(call.breaks)]
        others += ["runs eagerly until these ops and shapes come back"] * bool(call.learned)
        others += [f"follows the call, since {self._reason}"] * (not served)
        changed = [line for report in served for line in report.changed]
        return dataclasses.replace(served[0] if served else RewriteReport(), changed=changed, refused=others)

    def _serve(self, end: Path, ops: list[Op], inputs: list[Tensor], held: tuple[int, ...]) -> Sequence[Tensor] | None:
        if ambient_problem() is not None:
            return None
        if held not in end.programs:
            following, local.following = local.following, None  # Or the recording would ask it for values.
            try:
                with collector_paused(), _torch.without_modes():
                    end.programs[held] = self._compiled(list(ops), inputs, held)
            finally:
                local.following = following
        step, report = end.programs[held]
        try:
            found = None if step is None else step(*inputs)
        except (Declined, RunsOriginal, Failed) as reason:
            found, report = None, RewriteReport(refused=[*report.refused, str(reason)])
        self._reports.append(report)
        return found

    def _compiled(
        self, ops: list[Op], inputs: list[Tensor], held: tuple[int, ...]
    ) -> tuple[TrainingStep | None, RewriteReport]:
        report = RewriteReport()
        try:
            recording = record(program_of(ops, held), tuple(inputs), {})
        except (RuntimeError, IndexError):  # The eager run will raise it.
            return None, report
        if recording.tape.escape is not None:
            return None, RewriteReport(refused=[recording.tape.escape])
        flow = Flow(recording.tape, recording.values, recording.results)
        script = Script(flow, ())
        overhead = _A_PROGRAM + _AN_OP * len(ops)
        step = None if script.externals else self._build(flow, script, inputs, report, overhead)
        report.served_by = "original" if step is None else "graph"
        return step, report
