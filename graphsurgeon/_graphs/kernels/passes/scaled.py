"""The pass that scales the rows of an inner gradient, in place of running that backward pass again.

Say that forward took the gradient of a column `y` with a seed of ones, and backward passes through the same layers with
a seed `c`. Where those kernels treat each row apart and are linear, they give `c` times what they gave in forward. The
same holds for second derivatives. So a product that forward has computed becomes a multiplication by `c`.
"""

from collections.abc import Container, Hashable, Sequence

import torch

from graphsurgeon._graphs.kernels.graph import SUM, KernelGraph, Step, Value
from graphsurgeon._graphs.kernels.linearity import is_row_wise, linear_positions
from graphsurgeon._graphs.kernels.numbering import Numbering, kernel_key
from graphsurgeon._graphs.kernels.passes.simplify import fills_in

aten = torch.ops.aten
_MAX_TERMS = 64
Scaled = tuple[Value, int]  # A factor for each row, and the number of the value that it scales.


def reuse_scaled(graph: KernelGraph, earlier: Sequence[Step], available: Container[Value]) -> KernelGraph:
    """`graph` may come to read those outputs of the `earlier` steps that are `available`."""
    values = _Values(KernelGraph([*earlier, *graph.steps]))
    known: dict[int, Value] = {}
    for step in earlier:
        values.add(step)
        if step.flops and step.out in available:
            known[values.number(step.out)] = step.out
    seeded: dict[Value, Scaled | None] = {}  # Every value that depends on an input.

    def note(value: Value, scaled: Scaled | None) -> None:
        is_column = value.ndim and value.size == value.shape[0] > 1
        seeded[value] = (value, values.ones(value)) if is_column else scaled

    for value in graph.inputs:
        note(value, None)
    steps = []
    for step in graph.steps:
        steps.append(step)
        if seeded.keys().isdisjoint(step.inputs):
            values.add(step)
            continue
        scaled = values.scaled(step, seeded)
        for value in step.outputs:
            note(value, scaled if value is step.out else None)
        if scaled is not None and scaled[1] in known and len(step.outputs) == 1 and scaled[0].dtype == step.out.dtype:
            steps[-1:] = _scaling(step, scaled[0], known[scaled[1]])
    return graph.with_steps(steps)


def _scaling(step: Step, factor: Value, base: Value) -> list[Step]:
    column = Value(factor)
    column.shape, column.strides = (factor.size, *[1] * (base.ndim - 1)), (1,) * base.ndim
    shaping = step.replaced(aten.view.default, factor, list(column.shape), out=column)
    return [shaping, step.replaced(aten.mul.Tensor, base, column)]


class _Values:
    """Numbers for values that the graph computes, and for those that it would with a seed of ones."""

    def __init__(self, graph: KernelGraph) -> None:
        self._numbers, self._fills = Numbering(), fills_in(graph)
        self._of: dict[Value, int] = {}
        self._terms: dict[int, tuple[int, ...]] = {}
        self._transposed: dict[int, int] = {}

    def number(self, value: Value) -> int:
        if value in self._fills:
            return self._numbers[float(self._fills[value]), value.kind]
        return self._of[value] if value in self._of else self._numbers[value]

    def ones(self, like: Value) -> int:
        return self._numbers[1.0, like.kind]

    def add(self, step: Step) -> None:
        if step.name == SUM or (step.facts is not None and not step.draws):
            self._of.update((value, self._output(step, {}, i)) for i, value in enumerate(step.outputs))

    def scaled(self, step: Step, seeded: dict[Value, Scaled | None]) -> Scaled | None:
        """What the step's first output is, if its inputs from the seed are all scaled by one factor."""
        given = {value: seeded[value] for value in step.inputs if value in seeded}
        factors = {None if scaled is None else scaled[0] for scaled in given.values()}
        if len(factors) > 1 or (factor := factors.pop()) is None:
            return None
        if step.name == SUM:
            is_scaled = len(given) == len(set(step.inputs))
        else:
            is_scaled = sum(value in given for value in step.inputs) == 1 and any(
                type(step.args[i]) is Value and step.args[i] in given and is_row_wise(step, i)
                for i in linear_positions(step, self._fills)
            )
        bases = {value: scaled[1] for value, scaled in given.items() if scaled is not None}
        return (factor, self._output(step, bases, 0)) if is_scaled else None

    def _output(self, step: Step, bases: dict[Value, int], position: int) -> int:
        def number_of(value: Value) -> int:
            return bases[value] if value in bases else self.number(value)

        if step.name == SUM:
            given = list(map(number_of, step.inputs))
            terms = sorted(term for number in given for term in self._terms.get(number, (number,)))
            flat = tuple(terms if len(terms) <= _MAX_TERMS else sorted(given))
            self._terms[self._numbers[SUM, flat]] = flat
            return self._numbers[SUM, flat]
        if step.name == "t" and (source := number_of(step.inputs[0])) in self._transposed:
            return self._transposed[source]
        # A mask of wanted outputs does not change the first.
        args = step.args[:-1] if step.name == "native_layer_norm_backward" and position == 0 else step.args
        key: Hashable = kernel_key(step.facts, step.name, args, step.kwargs, number_of)
        number = self._numbers[key, position, step.outputs[position].kind]
        if step.name == "t":
            self._transposed[number] = source
        return number
