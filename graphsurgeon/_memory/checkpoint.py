"""`checkpoint`: train within a memory budget."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tables import scaled
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._errors import GraphSurgeonError, bytes_of, require_callable, warn_fallback
from graphsurgeon._memory.heads.start import Heads, rehearsed
from graphsurgeon._memory.log import Log
from graphsurgeon._memory.planner import DropPlanner
from graphsurgeon._memory.rehearsal import rehearse
from graphsurgeon._memory.report import MemoryReport, report_of
from graphsurgeon._memory.simulator import Forecast
from graphsurgeon._memory.stash import Decisions, Stash
from graphsurgeon._memory.survey import Survey
from graphsurgeon._rewrite.runtime.engine import Engine
from graphsurgeon._rewrite.runtime.module import Rewritten
from graphsurgeon._tape.names import names_in

_EXACT_SHAPES = 4  # After this many plans, a call takes the plan of a larger one.
_MARGIN = 0.002  # Of the budget, for scalars and other small things that the log does not have.

_MAX_PLANS = 16


def checkpoint(fn: Callable[..., Tree], *, budget: float | str, strict: bool = True) -> nn.Module:
    """A module that computes what `fn` does, and recomputes in backward just enough to stay within a memory budget.

    Results, gradients of every order, buffers and random state are eager's, bit for bit wherever two eager runs agree
    so. `fn` runs once at each call. If the budget is too small for a wide layer's result, that layer and its loss run
    on a few rows at a time, and results agree up to rounding.

    Args:
        fn: A module, or any callable. Include the loss, so that the budget covers it.
        budget: The most that forward and backward may allocate above the weights, inputs and existing gradients. It is
            a share of their plain peak, such as 0.3, a count of bytes, or a size such as "2GB".
        strict: If False, a budget that cannot be met gives a warning and the lowest peak, rather than an error.

    Example:
        >>> def chain(x):
        ...     for _ in range(40):
        ...         x = x.sin()
        ...     return x.sum()
        >>> small = gs.checkpoint(chain, budget=0.5)
        >>> small(torch.ones(10_000, requires_grad=True)).backward()
        >>> small.gs_report.peak_bytes <= small.gs_report.plain_bytes / 2
        True
    """
    require_callable("gs.checkpoint", fn)
    return Rewritten.like_original(_Checkpoint(fn, _share_or_bytes(budget), strict))


def _share_or_bytes(budget: object) -> float:
    """Up to 1 it is a share."""
    number = budget
    if isinstance(budget, str):
        with contextlib.suppress(ValueError):
            number = float(budget.strip().removesuffix("%")) / (100 if "%" in budget else 1)
    if isinstance(number, (int, float)) and not isinstance(number, bool) and number <= 100:
        if 0 < number <= 1:
            return number
        raise GraphSurgeonError(f'`budget` is {budget!r}. Write a share up to 1, such as 0.3, or a size such as "2GB".')
    return bytes_of("budget", budget)


@dataclass(eq=False)
class _DropPlan:
    """What to drop in one kind of call."""

    setting: object
    shapes: list[int]
    decisions: Decisions
    course: tuple[int, int]  # The kernels that the call ran, and the elements that they gave.
    leaves: list[weakref.ref[Tensor]]
    had_gradients: bool
    report: MemoryReport
    misses: int = 0

    def has_gradients(self) -> bool:
        return all([leaf.grad is not None for ref in self.leaves if (leaf := ref()) is not None])


class _Checkpoint(Engine):
    """It keeps a plan for each kind of call."""

    name = "gs.checkpoint"
    serves_methods = True

    def __init__(self, fn: Callable[..., Tree], budget: float, strict: bool) -> None:
        super().__init__(fn)
        self._budget, self._strict = budget, strict

    def _start(self) -> None:
        super()._start()
        self._plans: list[_DropPlan] = []
        self._heads = Heads(self._budget_for)
        self._patience = 1  # How many calls a stale plan serves. It doubles, since some models never repeat a course.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if local.recorder is not None or not torch.is_grad_enabled():
            return self.fn(*args, **kwargs)
        if _torch.saved_tensor_hooks() is not None or _torch.in_func_transform() or _torch.in_forward_ad():
            reason = "it runs under other saved-tensor hooks, `torch.func` or forward-mode AD, so no budget holds"
            return self._fall_back(reason, args, kwargs)
        if local.keeps_values:
            reason = "it runs inside gs.jacobian or gs.hessian, which keep every value, so no budget holds"
            return self._fall_back(reason, args, kwargs)
        tensors = tree.flatten((args, kwargs))[1]
        dense = [tensor for tensor in tensors if _torch.is_dense(tensor)]
        kinds = [(t.dtype, t.device, t.requires_grad, t.ndim) for t in dense]
        setting = kinds, Modes(*current_modes()).autocast, getattr(self.fn, "training", None)
        shapes = [size for tensor in dense for size in tensor.shape]
        if (plan := self._plan_for(setting, shapes)) is None:
            return self._survey(setting, shapes, tensors, args, kwargs)
        self.report, stash = plan.report, Stash(plan.decisions)
        stash.heads = self._heads
        try:
            output = stash.during(self.fn, args, kwargs)
        finally:
            stash.close()
        if stash.kernels != plan.course[0] or stash.bytes > 1.02 * plan.course[1]:
            plan.misses += 1
            if plan.misses >= self._patience and plan in self._plans:
                self._plans.remove(plan)
                self._patience *= 2
        return output

    def _plan_for(self, setting: object, shapes: list[int]) -> _DropPlan | None:
        alike = [plan for plan in self._plans if plan.setting == setting and plan.had_gradients == plan.has_gradients()]
        larger = [plan for plan in alike if all(map(int.__ge__, plan.shapes, shapes))]
        best = min(larger, key=lambda plan: plan.course[1], default=None)
        return best if best is not None and (best.shapes == shapes or len(alike) >= _EXACT_SHAPES) else None

    def _budget_for(self, plain: int) -> float:
        return self._budget * plain if self._budget <= 1 else self._budget

    def _survey(
        self, setting: object, shapes: list[int], tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tree:
        paths = {module: path for path, module in reversed(names_in(self.fn).modules.items())}
        survey, state = Survey(paths, self._budget_for), RandomState()
        survey.heads = self._heads.begin()
        try:
            output = survey.during(self.fn, args, kwargs)
            with collector_paused():
                leaves = rehearse(survey, tensors, rehearsed(tree.flatten(output)[1]))
                planner = DropPlanner(survey.log)
                budget = self._budget_for(max(planner.plain.peak, self._heads.plain_bytes))
                room = budget if budget >= planner.plain.peak else budget * (1 - _MARGIN)
                chosen = planner.plan(room)
            self.report = report = report_of(survey.log, planner, chosen, budget)
            self._heads.describe_in(report)
            if chosen.peak > room and self._heads.widen():
                survey.undo_writes()
                state.restore()
                survey.close()
                del output
                return self._survey(setting, shapes, tensors, args, kwargs)
            if chosen.peak > room:
                if self._strict:
                    survey.undo_writes()
                    state.restore()
                self._miss(survey.log, chosen, report)
            if survey.uncovered is not None:
                report.refused.append(f"the budget does not cover what the call saves under {survey.uncovered}")
                warn_fallback(f"{self.name}: {report.refused[-1]}.")
            survey.settle(chosen.states)
        finally:
            survey.close()
        course, refs = (survey.kernels, survey.bytes), [weakref.ref(leaf) for leaf in leaves]
        plan = _DropPlan(setting, shapes, _decisions(survey.log, chosen), course, refs, False, report)
        plan.had_gradients = plan.has_gradients()
        self._plans = [plan, *self._plans[: _MAX_PLANS - 1]]
        return output

    def _miss(self, log: Log, lowest: Forecast, report: MemoryReport) -> None:
        moment, least = int(lowest.levels.argmax()), lowest.peak / (1 - _MARGIN)
        kernel, share = log.kernels[lowest.kernels[moment]], -(-100 * least // report.plain_bytes)
        layer = f"`{kernel.module}`" if kernel.module else "the call"
        problem = (
            f"{self.name} cannot stay within {scaled(report.budget_bytes, 'B')}. The lowest peak is "
            f"{scaled(1.005 * least, 'B')}, {min(100, share):.0f}% of the plain one. It is set by "
            f"{'the backward of ' if moment >= lowest.exit else ''}`{kernel.name}` in {layer} "
            f"({kernel.source})"
        )
        if self._strict:
            raise GraphSurgeonError(
                f"{problem}. Raise the budget, work in smaller pieces there, or pass `strict=False`."
            )
        report.refused.append(problem)
        warn_fallback(f"{problem}.")


def _decisions(log: Log, chosen: Forecast) -> Decisions:
    decisions: Decisions = defaultdict(list)
    for kernel in log.kernels:
        states = tuple(chosen.states[number] for number in kernel.outputs)
        decisions[kernel.op].append(states if any(states) else None)
    return dict(decisions)
