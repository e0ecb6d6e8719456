"""Find a Jacobian's pattern in the kernels of a backward pass, and tell whether an earlier one still holds.

The backward pass multiplies a seed by the Jacobian, so the pattern is which elements of the seed reach which of the
result. Unlike the forward's, that follows what autograd does: `detach`, hooks and custom backward functions.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._ask.sparse.reach import Csr, Reach, TooLarge, boolean_matrix, carried
from graphsurgeon._ask.sparse.varying import is_arbitrary, reads_values
from graphsurgeon._graphs.elements.analysis import everything, rule_for
from graphsurgeon._graphs.elements.relations import Mask, Pairs
from graphsurgeon._graphs.elements.rules.pointwise import is_elementwise_op
from graphsurgeon._graphs.elements.rules.table import Known, Link, is_nonzero, is_zero
from graphsurgeon._graphs.kernels.graph import KernelGraph, Step, Value

Test = Callable[[Tensor], Tensor]


class Premise(NamedTuple):
    """What a rule learnt about a constant: where it passes a test, or without one, all that it holds."""

    value: int
    test: Test | None
    found: Any


def _contents(value: Value) -> Tensor:
    """Of a sparse tensor, only where its entries lie matters."""
    return value.tensor() if value.strides is not None else value.tensor().to_sparse_coo().coalesce().indices()


class Pullback:
    """The steps that lead from the seed to the result. The pattern follows from `key` and its premises alone."""

    def __init__(self, graph: KernelGraph, free: Iterable[Value], seed: Value, result: Value) -> None:
        self.seed, self.result = seed, result
        self.free, active = {*free, *graph.weights, seed}, {seed}
        steps = []
        for step in graph.steps:
            reads = reads_values(step.name)
            if (step.facts and is_arbitrary(step.facts)) or (reads and not self.free.isdisjoint(step.inputs)):
                self.free.update(step.outputs)
            if reads and not active.isdisjoint(step.inputs):
                active.update(step.outputs)
                steps.append(step)
        needed = {result}
        self.steps: list[Step] = []
        for step in reversed(steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                self.steps.append(step)
        self.steps.reverse()
        self.numbers: dict[Value, int] = {}
        self.key = (self._spelled(seed), *map(self._spelled_step, self.steps), self._spelled(result))

    def _spelled_step(self, step: Step) -> Any:
        # Of a factor such as a time step, the rules only ask whether it is zero.
        is_pointwise = is_elementwise_op(step.name)
        args = [arg == 0 if is_pointwise and type(arg) is float else arg for arg in (*step.args, *step.kwargs.values())]
        return step.facts or step.name, *step.kwargs, self._spelled(args), self._spelled(step.outputs)

    def _spelled(self, argument: Any) -> Any:
        if type(argument) is Value:
            number = self.numbers.setdefault(argument, len(self.numbers))
            return number, argument.shape, argument.strides, argument.offset, argument.dtype, argument in self.free
        return tuple(map(self._spelled, argument)) if type(argument) is list else repr(argument)

    def gives(self, premises: list[Premise]) -> bool:
        """Whether its constants answer as those of an earlier pass with the same key did."""
        values, known = list(self.numbers), Known()
        for number, test, found in premises:
            if test is None:
                is_same = torch.equal(_contents(values[number]).cpu(), found)
            else:
                now = known.where(values[number], test)
                is_same = now is found if now is None or found is None else np.array_equal(now, found)
            if not is_same:
                return False
        return True


class _Asked(Known):
    """Writes down all that the rules learn about constants."""

    def __init__(self, pullback: Pullback) -> None:
        super().__init__()
        self.free.update({value: everything(value) for value in pullback.numbers if value in pullback.free})
        self._numbers = pullback.numbers
        self.premises: dict[tuple[Value, Test | None], Premise] = {}

    def constant(self, value: Value) -> Tensor | None:
        return None if value in self.free else self.contents(value)

    def contents(self, value: Value) -> Tensor:
        found = _contents(value)
        self.premises[value, None] = Premise(self._numbers[value], None, found.to("cpu", copy=True))
        return found

    def where(self, value: Any, test: Test) -> Mask | None:
        # Other tests look for masking terms, which hide a value but not its derivative.
        if not isinstance(value, Value) or value in self.free or test not in (is_zero, is_nonzero):
            return None
        found = super().where(value, test)
        self.premises[value, test] = Premise(self._numbers[value], test, found)
        return found


class Pattern(NamedTuple):
    """The entries that may be other than zero, and what was assumed in finding them."""

    matrix: Csr  # SciPy's CSR, (outputs, inputs), with sorted indices.
    premises: list[Premise]
    bounds: list[str]  # The kernels without an exact rule, which may have marked too much.


def detect(pullback: Pullback) -> Pattern:
    """Raises `TooLarge`."""
    seed, result, known = pullback.seed, pullback.result, _Asked(pullback)
    diagonal, nothing = np.arange(seed.size), np.arange(0)
    reaches = {seed: Reach(seed.shape, boolean_matrix(diagonal, diagonal, (seed.size, seed.size)))}
    last_readers = {value: step for step in pullback.steps for value in step.inputs}
    for step in pullback.steps:
        try:
            for target, reach in _spread(step, known, reaches):
                reaches[target] = reaches[target].joined(reach) if target in reaches else reach
        except TooLarge as error:
            error.kernel = step.name
            raise
        for value in step.inputs:
            if last_readers[value] is step and value is not result:
                reaches.pop(value, None)
    if result in reaches:
        matrix = reaches[result].expanded(result.shape).matrix.T.tocsr()
        matrix.sort_indices()
    else:
        matrix = boolean_matrix(nothing, nothing, (seed.size, result.size))
    return Pattern(matrix, list(known.premises.values()), sorted({step.name for step in known.bounds}))


def _links(step: Step, known: _Asked, reaches: dict[Value, Reach]) -> Iterable[Link]:
    """The step's element rule, with all that it reads of constants written down."""
    for value in step.inputs:
        if value.dtype in (torch.bool, torch.uint8):  # The rules for indexing read a mask without asking.
            known.constant(value)
    if step.name in ("mm", "mv"):  # Those for products take a sparse factor as dense.
        for side, (matrix, other) in enumerate([step.args[:2], step.args[1::-1]]):
            is_fixed = matrix.strides is None and matrix not in reaches and matrix.ndim == 2
            if is_fixed and None not in (other.strides, step.out.strides) and not matrix.tensor().dense_dim():
                targets, sources = known.contents(matrix).cpu().numpy()[:: -1 if side else 1]
                return [(other, step.out, Pairs(side, sources, targets, (other.shape[side], step.out.shape[side])))]
    return rule_for(step)(step, known)


def _spread(step: Step, known: _Asked, reaches: dict[Value, Reach]) -> Iterator[tuple[Value, Reach]]:
    if not any(value.size for value in step.outputs):
        return
    for source, target, *relations in _links(step, known, reaches):
        if type(source) is not Value or source not in reaches or not (source.size and target.size):
            continue
        reach = reaches[source]
        try:
            for relation in relations:
                reach = reach if relation is None else carried(reach, relation)
        except NotImplementedError:  # A relation that has no sparse form is dense.
            known.bounds.add(step)
            reach = Reach((1,) * target.ndim, reaches[source].merged(range(source.ndim)).matrix)
        yield target, reach
