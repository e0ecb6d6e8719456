"""Finds each kernel of a running call in the log, and checks that its results are no larger than the plan expects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.memory.log import Log
from graphsurgeon._train.memory.recipes import HOLD, TEMP

# For each logged kernel, and last for any other: the states of its results, or None if all are kept.
Decisions = Sequence[tuple[int, ...] | None]

aten = torch.ops.aten
_ITEMSIZE = 4  # Where it is not known.
# A layer with weights runs one of these. Kernels are counted from the latest, so a mask that only some batches need
# does not shift the plan for the layers after it.
LANDMARKS = frozenset(map(id, (aten.mm.default, aten.addmm.default, aten.convolution.default)))


class _DropAll:
    def __getitem__(self, _: int) -> tuple[int, ...]:
        return (TEMP,)


DROP_ALL: Any = _DropAll()


def decisions_of(log: Log, states: list[int]) -> Decisions:
    every = [tuple([states[number] for number in kernel.outputs]) for kernel in log.kernels]
    return [*[each if any(each) else None for each in every], (HOLD,) if any(states) else None]


def elements_of(result: Tree) -> int:
    if isinstance(result, Tensor):
        return 0 if result.is_nested else result.numel()
    return sum(map(elements_of, result)) if isinstance(result, (tuple, list)) else 0


class Course:
    """The order of a log's kernels."""

    def __init__(self, log: Log) -> None:
        self.firsts: dict[int, dict[int, int]] = {}  # By section and op, the first such kernel.
        self.successors = [-1] * (len(log.kernels) + 1)  # The next with the same section and op.
        for index, kernel in reversed(list(enumerate(log.kernels))):
            firsts = self.firsts.setdefault(kernel.section, {})
            self.successors[index], firsts[kernel.op] = firsts.get(kernel.op, -1), index
        self.elements = np.array([kernel.elements for kernel in log.kernels], float)
        self.in_function = np.array([kernel.in_function for kernel in log.kernels], bool)


class Guide:
    """For one call. Once the results outgrow their limits by more than `slack` bytes, it has all the rest dropped."""

    def __init__(self, course: Course, decisions: Decisions, limits: list[float], slack: float) -> None:
        self.decisions, self.section, self.strays = decisions, 0, 0  # The elements from kernels that the log lacks.
        self.kept = 0  # At most so many bytes were kept before all the rest was dropped.
        self.elements = [-1] * len(course.successors)
        self._course, self._successors, self._limits, self._slack = course, course.successors, limits, slack
        self._next = dict(course.firsts.get(0, ()))

    @staticmethod
    def blank(course: Course | None = None) -> "Guide":
        """For a call of unknown sizes."""
        course = course or Course(Log())
        return Guide(course, DROP_ALL, [math.inf] * len(course.elements), 0)

    def find(self, op: int, is_landmark: bool) -> int:
        """The kernel's place in the log, or -1."""
        if is_landmark and not _torch.in_custom_function():
            self.section += 1
            self._next = dict(self._course.firsts.get(self.section, ()))
        index = self._next.get(op, -1)
        self._next[op] = self._successors[index]
        return index

    def note(self, index: int, result: Tree) -> None:
        is_plain = type(result) is Tensor and not result.is_nested
        count = self.elements[index] = result.numel() if is_plain else elements_of(result)
        if index < 0:
            self.strays += 0 if _torch.in_custom_function() else count  # A Function may loop over pieces.
        elif count > self._limits[index]:
            self._slack -= (count - self._limits[index]) * getattr(result, "itemsize", _ITEMSIZE)
            if self._slack < 0 and self.decisions is not DROP_ALL:
                self.decisions, self.kept = DROP_ALL, _ITEMSIZE * sum([n for n in self.elements if n > 0])

    def growth(self) -> tuple[np.ndarray, bool]:
        """Of each kernel's results since the survey, and whether the call took another course."""
        course = self._course
        found, logged = np.array(self.elements[:-1], float), course.elements
        is_met = found >= 0
        total = found[is_met].sum()
        growth = np.where(is_met & (logged > 0), found / np.maximum(1, logged), total / max(1, logged[is_met].sum()))
        missing = logged[~is_met & ~course.in_function].sum()
        return growth, bool(self.strays > 0.02 * total or missing > 0.25 * logged.sum())
