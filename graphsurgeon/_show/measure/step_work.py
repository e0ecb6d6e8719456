"""The FLOPs of a whole training step, as eager PyTorch runs it and as `gs.compile` would."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsurgeon._train.compile.account import total, work_of
from graphsurgeon._train.compile.direction import cheaper_mode
from graphsurgeon._train.compile.limits import ambient_problem, check_tape
from graphsurgeon._train.compile.script import Declined, Script
from graphsurgeon._train.compile.watcher import Phase
from graphsurgeon._train.rewrite.claims import Claim
from graphsurgeon._train.rewrite.flow import Flow


class StepWork(NamedTuple):
    """The FLOPs of a training step, and how many of them compiling saves."""

    phases: dict[str, int]  # Of the eager step.
    saved: int  # By `gs.compile`.

    @property
    def flops(self) -> int:
        return sum(self.phases.values())


def step_work(flow: Flow, claims: Sequence[Claim] = ()) -> StepWork | None:
    """None if the call has no backward, or cannot be compiled."""
    script = Script(flow, claims)
    tensors = [value for slot in script.inputs if (value := flow.values[slot]) is not None]
    is_tracked = any(value is not None and value.requires_grad for value in map(flow.values.__getitem__, flow.outputs))
    if not is_tracked or len(tensors) < len(script.inputs) or ambient_problem() is not None:
        return None
    try:
        check_tape(flow)
        account = cheaper_mode(script, tensors, [tensor.requires_grad for tensor in tensors])[1].account
    except Declined:
        return None
    steps = [step for step in account.before if step.origin is not None]
    phases = {phase.value: total(work_of(s) for s in steps if s.origin.phase is phase).flops for phase in Phase}
    return StepWork(phases, account.eager.flops - account.compiled.flops)
