"""`checkpoint`: train within a memory budget."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError, require_callable, warn_fallback
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.names import names_in
from graphsurgeon._train.memory import budgets
from graphsurgeon._train.memory.backward_log import log_backward
from graphsurgeon._train.memory.course import DROP_ALL, Guide
from graphsurgeon._train.memory.growth import Shapes
from graphsurgeon._train.memory.heads.start import Heads, rehearsed
from graphsurgeon._train.memory.plans import Plans, Solution
from graphsurgeon._train.memory.stash import Stash
from graphsurgeon._train.memory.survey import Survey
from graphsurgeon._train.memory.takeover import taking_over
from graphsurgeon._train.memory.weighing import is_host
from graphsurgeon._train.rewrite.runtime.engine import Engine, RewriteReport
from graphsurgeon._train.rewrite.runtime.module import Rewritten

_MAX_SETTINGS = 16
_AMPLE = 4  # A step that would fit so many times over is not even watched.


def checkpoint(fn: Callable[..., Tree], *, budget: float | str, strict: bool = True) -> Rewritten:
    """A module that computes what `fn` does, and recomputes in backward just enough to stay within a memory budget.

    Results, gradients of every order, buffers and random state are eager's, bit for bit wherever two eager runs agree
    so. `fn` runs once at each call. If the budget is too small for a wide layer's result, that layer and its loss run
    on a few rows at a time, and results agree up to rounding.

    Args:
        fn: A module, or any callable. Include the loss, so that the budget covers it.
        budget: The most that forward and backward may allocate above the weights, inputs and existing gradients. It is
            a share of their plain peak, such as 0.3, a count of bytes, or a size such as "2GB". "auto" takes what the
            device has free, less a margin and an optimizer's state.
        strict: If False, a budget that cannot be met gives a warning and a peak near the lowest, rather than an error.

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
    return Rewritten.like_original(CheckpointEngine(fn, budgets.parsed(budget), strict))


class _Call(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    setting: Hashable  # All that needs a survey of its own.
    shapes: Shapes


class CheckpointEngine(Engine):
    """It surveys one call of each kind, and plans the others from that."""

    name = "gs.checkpoint"
    stored = ("_budget", "_strict")
    serves_methods = True

    def __init__(self, fn: Callable[..., Tree], budget: float | str, strict: bool) -> None:
        super().__init__(fn)
        self._budget, self._strict = budget, strict

    def _start(self) -> None:
        super()._start()
        self._plans: dict[Hashable, Plans] = {}
        self._heads = Heads(self._budget_for)
        self._memory: dict[torch.device, float] = {}  # For "auto": the room on each device, as first found.
        self._room, self._warned_peak = 0.0, 0  # For "auto": what is left of it in the latest call.
        self._misses = 0  # How often a plan was found stale.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if local.recorder is not None or not torch.is_grad_enabled():
            if self.report.served_by != "plan":  # A plan's report stays, so that evaluating does not hide it.
                self.report = RewriteReport()
            return self.fn(*args, **kwargs)
        if _torch.saved_tensor_hooks() is not None or _torch.in_func_transform() or _torch.in_forward_ad():
            reason = "it runs under other saved-tensor hooks, `torch.func` or forward-mode AD, so no budget holds"
            return self._fall_back(reason, args, kwargs)
        if local.keeps_values:
            reason = "it runs inside gs.jacobian or gs.hessian, which keep every value, so no budget holds"
            return self._fall_back(reason, args, kwargs)
        tensors = tree.flatten((args, kwargs))[1]
        dense = [tensor for tensor in tensors if _torch.is_dense(tensor)]
        kinds = tuple([(t.dtype, t.device, t.requires_grad, t.ndim) for t in dense])
        setting = len(tensors), kinds, Modes(*current_modes()).autocast, getattr(self.fn, "training", None)
        call = _Call(args, kwargs, tensors, setting, tuple([size for tensor in dense for size in tensor.shape]))
        if (plans := self._plans.get(setting)) is not None and plans.is_blind():
            self._note_stale(call)
        return self._planned(call, self._plans[setting]) if setting in self._plans else self._survey(call)

    def _budget_for(self, plain: int) -> float:
        if isinstance(self._budget, str):
            return self._room
        return self._budget * plain if self._budget <= 1 else self._budget

    def _find_room(self, tensors: list[Tensor], leaves: list[Tensor | None]) -> None:
        if self._budget == budgets.AUTO:
            known = [leaf for leaf in leaves if leaf is not None and leaf.is_leaf]
            device = min([each.device for each in (*known, *tensors)], key=is_host, default=torch.device("cpu"))
            if device not in self._memory:
                self._memory[device] = budgets.room_on(device, known)
            self._room = max(1, self._memory[device] - budgets.gradient_bytes(known))

    def _planned(self, call: _Call, plans: Plans) -> Tree:
        lacking = plans.lacking(call.tensors)
        self._find_room(call.tensors, plans.leaves(call.tensors) if self._budget == budgets.AUTO else [])
        foreseen = plans.foresee(call.shapes, lacking)
        solution = foreseen or plans.solve(plans.guess(call.shapes), lacking)
        if solution.problem and (self._strict or plans.was_met):
            return self._survey(call)  # An estimate is no ground for a refusal.
        if self._budget == budgets.AUTO and foreseen and _AMPLE * foreseen.report.plain_bytes < self._room:
            self.report = foreseen.report
            with taking_over(None):
                return self.fn(*call.args, **call.kwargs)
        # With everything dropped, each inner gradient would start from the inputs.
        is_ample = _AMPLE * solution.report.plain_bytes < solution.report.budget_bytes
        is_guided = foreseen or plans.has_inner_gradients or is_ample
        guide = Guide(plans.course, *solution[:3]) if is_guided else Guide.blank(plans.course)
        stash, state = Stash(guide), None if is_guided else RandomState()
        stash.heads = plans.heads
        try:
            output = stash.during(self.fn, call.args, call.kwargs)
            if plans.learn(call.shapes, guide):
                self._note_stale(call)
            if guide.decisions is DROP_ALL:
                solution = plans.measured(call.shapes, lacking, guide)
            elif not foreseen:
                solution = plans.foresee(call.shapes, lacking) or solution
            self._adopt(call, solution, stash, state)
            stash.at_backward = plans.watch_extras(output)
        finally:
            stash.close()
        return output

    def _note_stale(self, call: _Call) -> None:
        """Only the first miss, the second, the fourth and so on bring a survey. Some models never repeat a course."""
        self._misses += 1
        if self._misses.bit_count() == 1:
            self._plans.pop(call.setting, None)

    def _survey(self, call: _Call) -> Tree:
        paths = {module: path for path, module in reversed(names_in(self.fn).modules.items())}
        if self._budget == budgets.AUTO and not self._memory:  # For now. The survey will tell which weights train.
            self._find_room(call.tensors, [*{p for m in paths for p in m.parameters(False) if p.requires_grad}])
            self._memory.clear()
        survey, state = Survey(paths, self._budget_for), RandomState()
        survey.heads = self._heads.begin()
        try:
            output = survey.during(self.fn, call.args, call.kwargs)
            with collector_paused():
                leaves = log_backward(survey, call.tensors, rehearsed(tree.flatten(output)[1]))
                self._find_room(call.tensors, [*leaves])
                plans = Plans(survey, call.shapes, call.tensors, leaves, self._budget_for)
                lacking = plans.lacking(call.tensors)
                plans.keeps_extras = getattr(self._plans.get(call.setting), "keeps_extras", None)
                solution = plans.foresee(call.shapes, lacking)
            assert solution is not None
            solution = plans.hope(call.shapes, lacking, solution)
            if solution.problem and self._heads.widen():
                survey.before.restore()
                state.restore()
                survey.close()
                del output
                return self._survey(call)
            plans.was_met = solution.problem is None
            self._adopt(call, solution, survey, state)
            survey.at_backward = plans.watch_extras(output)
            if survey.uncovered is not None:
                warn_fallback(f"{self.name}: {solution.report.refused[-1]}.")
            plans.weigh_functions(functools.partial(self._check_again, plans, call.shapes, lacking))
        finally:
            survey.close()
        self._plans = dict([*self._plans.items(), (call.setting, plans)][-_MAX_SETTINGS:])
        return output

    def _adopt(self, call: _Call, solution: Solution, stash: Stash, state: RandomState | None) -> None:
        """`state` is that from before a call that can be taken back."""
        if solution.problem and self._strict:
            self._plans.pop(call.setting, None)
            if state is not None:
                stash.before.restore()
                state.restore()
        self._announce(solution)
        if stash.guide.decisions is DROP_ALL:
            stash.settle(solution.decisions)

    def _check_again(self, plans: Plans, shapes: Shapes, lacking: tuple[bool, ...]) -> None:
        """In the first backward, once it is known what custom Functions take."""
        if (solution := plans.foresee(shapes, lacking)) is not None:
            plans.was_met = solution.problem is None
            self._announce(solution)

    def _announce(self, solution: Solution) -> None:
        self.report = solution.report
        if solution.problem and self._strict:
            raise GraphSurgeonError(
                f"{solution.problem}. Raise the budget, work in smaller pieces there, or pass `strict=False`."
            )
        if solution.problem and solution.report.peak_bytes > 1.1 * self._warned_peak:
            self._warned_peak = solution.report.peak_bytes
            warn_fallback(f"{solution.problem}.")
