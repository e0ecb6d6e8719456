"""Choosing whether a step's inner gradients run in reverse mode, as they are written, or in forward mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.kernels.graph import KernelGraph, Step, Value
from graphsurgeon._graphs.tape.tape import GRAD
from graphsurgeon._train.compile.halves import Halves
from graphsurgeon._train.compile.joint import Joint, lower_step
from graphsurgeon._train.compile.script import Declined, Script
from graphsurgeon._train.compile.sized_step import VaryingSizes
from graphsurgeon._train.forward.carrier import Carrier
from graphsurgeon._train.forward.forward_plan import ForwardPlan, plan_of
from graphsurgeon._train.forward.inner_gradients import Around, GradientSurvey
from graphsurgeon._train.forward.kernel_history import StaysReverse

# Forward mode's share of the passes through the network, and of eager's price. Below it in both, reverse mode cannot
# catch up, and the time to merge its kernels is saved.
_CLEAR_WIN = 0.8


def cheaper_mode(
    script: Script, tensors: Sequence[Tensor], tracked: Sequence[bool], varying: VaryingSizes | None = None
) -> tuple[Script, Halves]:
    """The script to record from now on, and its halves."""
    recorded = functools.partial(lower_step, tensors=tensors, tracked=tracked, varying=varying)
    if script.claims or not any([node.kind is GRAD and node.kwargs["create_graph"] for node in script.tape.nodes]):
        return script, Halves(recorded(script))
    eager, plan = _surveyed(script, recorded)
    reverse = functools.cache(lambda: Halves(eager))
    try:
        if plan.carried:
            forward = _Forward(script, plan, eager)
            halves = Halves(recorded(forward, pattern=eager.pattern))
            account = halves.account
            account.replace(
                [*eager.forward.steps, *eager.backward.steps], [n.source for n in plan.carried], forward.terms
            )
            before, price = account.prices
            is_clear = max((1 + forward.terms) / (1 + plan.limit), price / before) < _CLEAR_WIN
            if is_clear or price < reverse().account.prices[1]:
                account.stay_reverse(plan.reverse)
                return forward, halves
    except (StaysReverse, Declined) as reason:
        cause = reason.__cause__ if isinstance(reason.__cause__, StaysReverse) else reason
        plan.reverse.update(dict.fromkeys(plan.carried, str(cause)))
    reverse().account.stay_reverse(plan.reverse)
    return script, reverse()


def _surveyed(script: Script, recorded: Callable[[Script], Joint]) -> tuple[Joint, ForwardPlan]:
    survey = GradientSurvey()
    eager = recorded(_Through(script, lambda: survey))
    with _torch.without_modes():
        return eager, plan_of(survey, script)


class _Through(Script):
    """A script whose nodes pass through something that is made anew for each run."""

    def __init__(self, script: Script, through: Callable[[], GradientSurvey | Carrier]) -> None:
        vars(self).update(vars(script))
        self._eager, self._through, self.terms = script, through, 0

    @property
    def eager(self) -> Script:
        return self._eager

    def run(self, tensors: Sequence[Tensor], around: Around, *args: Any, **kwargs: Any) -> list[Tensor]:
        through = self._through()
        try:
            return self._eager.run(tensors, functools.partial(through, around), *args, **kwargs)
        finally:
            through.history.release()
            self.terms = through.terms if isinstance(through, Carrier) else 0


class _Forward(_Through):
    """A script with its derivatives in forward mode. Its results still have to look like eager's to autograd."""

    def __init__(self, script: Script, plan: ForwardPlan, eager: Joint) -> None:
        super().__init__(script, functools.partial(Carrier, plan))
        self._model, self._targets = eager, {eager.pattern: eager.targets}

    def settled(self, joint: Joint, lower_step: Callable[[Script], Joint]) -> Joint:
        model = self._model
        if _outline(joint) != _outline(model) or not set(joint.reached) <= set(model.reached):
            raise Declined("its results would not have eager's histories")
        joint.parents, joint.entangled, joint.reached = model.parents, model.entangled, model.reached
        joint.wrt, joint.layouts = model.wrt, model.layouts
        if joint.targets != model.targets and joint.pattern not in self._targets:
            self._targets[joint.pattern] = lower_step(self.eager).targets
        _give_gradients(joint, self._targets.get(joint.pattern, model.targets))
        return joint


def _outline(joint: Joint) -> tuple[Any, ...]:
    shared = [joint.memories.index(memory) for memory in joint.memories]
    return joint.returned, joint.differentiable, shared, joint.flagged, list(joint.written)


def _give_gradients(joint: Joint, targets: list[int]) -> None:
    """To these inputs alone. Where eager's history leads to a weight through a slope that is zero, it gets zeros."""
    found = dict(zip(joint.targets, joint.backward.outputs, strict=True))
    steps = list(joint.backward.steps)
    for position in [position for position in targets if position not in found]:
        like, model = joint.forward.inputs[position], Step("", (), [], (steps or joint.forward.steps)[-1].origin)
        zeros = {"dtype": like.dtype, "device": like.device}
        steps.append(model.replaced(torch.ops.aten.full.default, list(like.shape), 0, out=Value(like), **zeros))
        found[position] = steps[-1].out
    joint.targets = targets
    joint.backward = KernelGraph(steps, joint.backward.inputs, [found[position] for position in targets])
