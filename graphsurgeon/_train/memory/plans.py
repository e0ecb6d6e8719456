"""What one survey has taught, and the plans that it gives for calls of any size."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.memory.amounts import Scales
from graphsurgeon._train.memory.backward_log import extras_among
from graphsurgeon._train.memory.course import LANDMARKS, Course, Decisions, Guide, decisions_of
from graphsurgeon._train.memory.growth import Growth, Shapes
from graphsurgeon._train.memory.log import FIXED
from graphsurgeon._train.memory.plan_report import MemoryReport, report_of, shortfall
from graphsurgeon._train.memory.planner import DropPlanner
from graphsurgeon._train.memory.scratch import weigh_when_run
from graphsurgeon._train.memory.survey import Survey

_MARGIN = 0.002  # Of the budget, for scalars and other small things that the log does not have.
_SCALED_MARGIN = 0.01  # At another size than the survey's, where workspaces are estimates.
_MOST_SOLVED = 256


class Solution(NamedTuple):
    """A plan for one size."""

    decisions: Decisions
    limits: list[float]  # The elements that each kernel may give.
    slack: float  # The bytes by which all together may pass those.
    report: MemoryReport
    problem: str | None  # Why it misses the budget.


class Plans:
    """For the calls that differ from a survey's only in their sizes, and in which gradients exist already."""

    def __init__(
        self,
        survey: Survey,
        shapes: Shapes,
        arguments: list[Tensor],
        leaves: list[Tensor],
        budget_for: Callable[..., float],
    ) -> None:
        """`budget_for` takes a plain peak."""
        self._log, self._budget_for, self._uncovered = survey.log, budget_for, survey.uncovered
        self.heads = survey.heads and survey.heads.as_surveyed()
        self.course, self._growth = Course(self._log), Growth(shapes, len(self._log.kernels))
        self.was_met = True
        self.has_inner_gradients = self._log.has_inner_gradients()
        places = {id(tensor): place for place, tensor in enumerate(arguments)}
        # A leaf that the call makes is a new one each time, so the gradient of the old one does not count.
        self._leaves: list[Any] = [
            places.get(id(leaf), weakref.ref(leaf) if isinstance(leaf, nn.Parameter) or leaf.grad is not None else None)
            for leaf in leaves
        ]
        self._unweighed = {moment: weakref.ref(node) for node, moment in survey.unweighed}
        self._scales, self._solved = Scales(self._log), dict[tuple[Shapes, tuple[bool, ...]], Solution]()
        self.keeps_extras: bool | None = None  # Whether the caller holds them through backward, once that was seen.
        amounts = self._scales.at(np.ones(len(self._log.kernels)), self.lacking(arguments), True)
        self._planner = DropPlanner(self._log, amounts)
        self._largest = 0.0  # Of the budgets so far.

    def leaves(self, arguments: list[Tensor]) -> list[Tensor | None]:
        return [arguments[leaf] if isinstance(leaf, int) else leaf and leaf() for leaf in self._leaves]

    def lacking(self, arguments: list[Tensor]) -> tuple[bool, ...]:
        return tuple([leaf is None or not leaf.is_leaf or leaf.grad is None for leaf in self.leaves(arguments)])

    def foresee(self, shapes: Shapes, lacking: tuple[bool, ...]) -> Solution | None:
        """None if only the call itself can tell its sizes."""
        if (solution := self._solved.get((shapes, lacking))) is None:
            if (growth := self._growth.foretell(shapes)) is None:
                return None
            if len(self._solved) >= _MOST_SOLVED:
                self._solved.clear()
            solution = self._solved[shapes, lacking] = self.solve(self._with_pieces(growth), lacking)
        return solution

    def guess(self, shapes: Shapes) -> np.ndarray:
        return self._with_pieces(self._growth.guess(shapes))

    def _with_pieces(self, growth: np.ndarray) -> np.ndarray:
        """A head reserves memory with `empty`: for no more rows than in the survey, and two copies of its totals."""
        if self.heads is None:
            return growth
        kernels, sizes = self._log.kernels, self._log.sizes
        is_piece = self.course.in_function & [kernel.name == "empty" for kernel in kernels]
        made = np.array([sum([sizes[number] for number in kernel.outputs]) for kernel in kernels])
        more = 2 * (made * np.maximum(0, growth - 1))[self.course.in_function & ~is_piece].sum()
        return np.where(is_piece, 1 + more / np.maximum(1, made), growth)

    def learn(self, shapes: Shapes, guide: Guide) -> bool:
        """From a call that has run. Gives whether it took another course."""
        growth, has_strayed = guide.growth()
        self._growth.learn(shapes, growth)
        return has_strayed

    def measured(self, shapes: Shapes, lacking: tuple[bool, ...], guide: Guide) -> Solution:
        """For a call that has run with all dropped, from the start or since it outgrew its plan."""
        self._solved = {key: each for key, each in self._solved.items() if key[0] != shapes}
        return self.solve(guide.growth()[0], lacking, guide.kept)

    def watch_extras(self, output: Tree) -> Callable[[], None] | None:
        """What to call when backward starts, to learn whether the caller keeps the results beside the loss."""
        if self.keeps_extras or not self._log.extras:
            return None
        largest = sorted(extras_among(tree.flatten(output)[1]), key=lambda tensor: tensor.nbytes)[-1:]
        refs = [weakref.ref(tensor.untyped_storage()) for tensor in largest]

        def look() -> None:
            if (keeps := self.keeps_extras or any([ref() is not None for ref in refs])) != self.keeps_extras:
                self.keeps_extras, self._solved = keeps, {}

        return look

    def hope(self, shapes: Shapes, lacking: tuple[bool, ...], solution: Solution) -> Solution:
        """For a survey that found no plan: most callers keep only the loss."""
        if solution.problem and self.keeps_extras is None and self._log.extras:
            self.keeps_extras, self._solved = False, {}
            return self.foresee(shapes, lacking) or solution
        return solution

    @collector_paused()
    def solve(self, growth: np.ndarray, lacking: tuple[bool, ...], reserve: int = 0) -> Solution:
        """It leaves `reserve` bytes of the budget unused, if it can."""
        log, planner = self._log, self._planner
        planner.resize(self._scales.at(growth, lacking, self.keeps_extras is not False))
        # A head has as many rows as the last layer before it.
        layers = [i for i, kernel in enumerate(log.kernels) if kernel.op in LANDMARKS and not kernel.in_function]
        whole = self.heads.plain_bytes * (growth[layers[-1]] if layers else growth.max()) if self.heads else 0
        plain = max(planner.plain.peak, int(whole))
        budget, margin = self._budget_for(plain), _MARGIN if (growth == 1).all() else _SCALED_MARGIN
        chosen = lowest = planner.plan(room := budget if budget >= planner.plain.peak else budget * (1 - margin))
        if chosen.peak > room and chosen.peak <= self._largest * (1 - margin) and self._budget_for(0) == 0:
            room = budget = self._largest  # A share of a small call's peak may not even hold the gradients.
        self._largest = max(self._largest, budget)
        if chosen.peak > room:
            chosen = planner.sensible(lowest)
        elif chosen.peak > (less := room / (2 if self._unweighed else 1) - reserve):
            chosen = planner.cautious(less, chosen)
        report = report_of(log, planner, chosen, budget)
        report.plain_bytes = plain
        if self.heads is not None:
            self.heads.describe_in(report)
        problem = shortfall(log, lowest, lowest.peak / (1 - _MARGIN), report) if lowest.peak > room else None
        report.refused += [problem] if problem else []
        if self._uncovered is not None:
            report.refused.append(f"the budget does not cover what the call saves under {self._uncovered}")
        spare = 0.04 * chosen.peak if problem else budget - chosen.peak  # Half for all kernels alike, half for any.
        limits = growth * self.course.elements * (1 + spare / 2 / max(1, chosen.peak)) + 0.5
        slack = min(spare / 2, 0.05 * budget)  # What is kept before it is used up stays kept.
        return Solution(decisions_of(log, chosen.states), limits.tolist(), slack, report, problem)

    def is_blind(self) -> bool:
        """Whether a custom Function is left that can no longer be weighed, since the survey's backward never ran."""
        return any([ref() is None for ref in self._unweighed.values()])

    def weigh_functions(self, then: Callable[[], Any]) -> None:
        """`then` is called in backward, once all are weighed."""
        for moment, ref in self._unweighed.items():
            weigh_when_run(ref(), functools.partial(self._note_scratch, moment, then))

    def _note_scratch(self, moment: int, then: Callable[[], Any], peak: int) -> None:
        terms, results = self._log.gradients[moment], self._log.functions[moment][1]
        terms[-1] = max(terms[-1][0], peak - results), (*terms[-1][1], FIXED)
        del self._unweighed[moment]
        if not self._unweighed:
            self._scales, self._solved = Scales(self._log), {}
            then()
