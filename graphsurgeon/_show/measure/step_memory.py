"""The peak of a run's training step, and a budget that `gs.checkpoint` can meet. It tries one on a replay."""

import math
import warnings

import torch
from torch import Tensor

from graphsurgeon._base.errors import FallbackWarning
from graphsurgeon._runs.replay.execution import Execution
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.plan import Visit
from graphsurgeon._train.memory.checkpoint import checkpoint
from graphsurgeon._train.memory.plan_report import MemoryReport

_TRIED, _STEP = 0.5, 0.05  # Shares of the peak.


class _Forgetful(Execution):
    """It lets go of each value after its last use, as the user's code would."""

    def __init__(self, held: Held) -> None:
        super().__init__(held)
        tape = held.tape
        last = {slot: node.index for node in tape.nodes for slot in (*node.inputs, *node.outputs)}
        self._ends = sorted([(end, slot) for slot, end in last.items() if tape.producers[slot] >= 0], reverse=True)

    def _step(self, step: Visit) -> None:
        while self._ends and self._ends[-1][0] < step.node.index:
            self._values[self._ends.pop()[1]] = None
        super()._step(step)

    def results(self) -> list[Tensor]:
        self.run()
        found = [self._values[slot] for slot in self.tape.result.outputs]
        self._values[:] = [None] * len(self._values)
        return found


def step_memory(held: Held) -> tuple[int | None, float | None]:
    """The peak in bytes, and the budget. That is None if no budget would save much."""
    small = checkpoint(lambda *_: _Forgetful(held).results(), budget=_TRIED, strict=False)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning), torch.enable_grad():
        small(*[held.values[slot] for slot in held.tape.arguments.inputs])
    if not isinstance(report := small.gs_report, MemoryReport) or not report.plain_bytes:
        return None, None
    if report.heads and not report.refused:  # Its pieces shrink with the budget.
        return report.plain_bytes, _TRIED
    # The user's code may hold a value for longer than the replay does, so leave some room.
    budget = max(_TRIED, round(_STEP * math.ceil(min(report.curve)[0] / report.plain_bytes / _STEP + 1), 2))
    return report.plain_bytes, budget if budget < 1 - _STEP else None
