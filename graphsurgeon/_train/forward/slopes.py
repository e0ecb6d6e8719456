"""The partial derivatives of an elementwise op, of any order. Nearly all come from PyTorch's own backward formulas."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._graphs.elements.rules.pointwise import is_tagged_pointwise
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._graphs.kernels.linearity import PIECEWISE_LINEAR, linear_positions
from graphsurgeon._train.forward.kernel_history import CUSTOM, History, StaysReverse, in_order
from graphsurgeon._train.forward.product_sums import Scaled, Term, scaled_total

# For these f' = a + b f + c f², so each higher derivative is f' times a polynomial in f.
_QUADRATIC = {"tanh": (1, 0, -1), "sigmoid": (0, 1, -1), "exp": (0, 1, 0), "tan": (1, 0, 1)}
_UNTAGGED = frozenset(
    "hardswish hardsigmoid log_sigmoid_forward _prelu_kernel softplus elu celu mish gelu silu".split()
)
# Their slopes are finite wherever their values are.
_REGULAR = frozenset(
    """sin cos sinh cosh erf erfc atan asinh expm1 exp2 log log2 log10 log1p reciprocal rsqrt div sinc lerp addcmul
    addcdiv logaddexp""".split()
).union(_QUADRATIC, PIECEWISE_LINEAR, _UNTAGGED)
_EXPONENTIAL = frozenset("exp exp2 expm1 sinh cosh".split())
_BOUNDED = frozenset("tanh sigmoid sin cos erf erfc atan".split())


def is_elementwise(step: Step) -> bool:
    if step.facts is None:  # A custom Function. `Slopes` checks that it is what it seems.
        return step.name == CUSTOM and len(step.outputs) == 1 and not step.origin.writes
    is_reduction = step.name in ("max", "min") and step["other"] is None
    return not (step.facts.random or is_reduction) and (
        is_tagged_pointwise(step.name) or step.name in _UNTAGGED or step.name in PIECEWISE_LINEAR
    )


def may_be_infinite(step: Step) -> bool:
    """As the slope of a root is at zero."""
    is_whole_power = step.name == "pow" and type(power := step["exponent"]) in (int, float) and power % 1 == 0
    return not (is_whole_power or step.name in _REGULAR)


def exponential_in(value: Value) -> str | None:
    """The user's own op by which it may grow so fast that the square of its slope overflows."""
    stack, seen = [value], {value}
    while stack:
        if (step := stack.pop().step) is None or step.name in _BOUNDED or (step.facts and step.facts.costly):
            continue
        if step.name in _EXPONENTIAL and getattr(step.origin, "name", "").rstrip("_") in _EXPONENTIAL:
            return step.name
        stack += [each for each in step.inputs if each not in seen]
        seen.update(step.inputs)
    return None


class Slopes:
    """Of one step. A partial derivative is named by a tuple of inputs."""

    def __init__(self, step: Step, history: History) -> None:
        self._step, self._history = step, history
        self._found: dict[tuple[Value, ...], Scaled | None] = {}
        self._handles: dict[Value, Tensor] = {}  # What autograd differentiates by, for each input.
        self._powers: list[Any] = [None]  # Of the result.

    def __getitem__(self, by: tuple[Value, ...]) -> Scaled | None:
        if by not in self._found:
            name = self._step.name
            rule = self._quadratic if name in _QUADRATIC else self._wave if name in ("sin", "cos") else self._autograd
            self._found[by] = rule(by)
        return self._found[by]

    @functools.cached_property
    def common(self) -> Scaled | None:
        """A factor that is left out of all the others, so that it is applied once."""
        return self._of_result(_QUADRATIC[self._step.name]) if self._step.name in _QUADRATIC else None

    def _quadratic(self, by: tuple[Value, ...]) -> Scaled | None:
        return self._of_result(_polynomial(self._step.name, len(by)))

    def _of_result(self, factors: Sequence[float]) -> Scaled | None:
        """A polynomial in the op's result."""
        y, powers = self._history.tensor_of(self._step.out), self._powers
        while len(powers) < len(factors) - 1:
            powers.append(y if len(powers) == 1 else powers[-1] * y)
        terms: list[Term] = [(c, y, power) for c, power in zip(factors[1:], powers, strict=False)]
        if not any(factors[1:]):
            return Scaled(factors[0], None)
        return scaled_total([(factors[0], y.new_ones(()), None), *terms])

    def _wave(self, by: tuple[Value, ...]) -> Scaled | None:
        if len(by) > 1 and (earlier := self[by[2:]]) is not None:
            return Scaled(-earlier.factor, earlier.tensor)
        if not by:
            return Scaled(1.0, self._history.tensor_of(self._step.out))
        x = self._history.tensor_of(by[0])
        return Scaled(1.0, x.cos()) if self._step.name == "sin" else Scaled(-1.0, x.sin())

    def _autograd(self, by: tuple[Value, ...]) -> Scaled | None:
        if not by:
            return Scaled(1.0, self._custom() if self._step.name == CUSTOM else self._again())
        if (lower := self[by[:-1]]) is None or not lower.tensor.requires_grad:
            return None
        slope = self._checked(lower.tensor, by[-1]) if self._step.name == CUSTOM else self._slope(lower.tensor, by[-1])
        if slope is None:
            return None
        return Scaled(1.0, (slope.detach() if self._step.name in PIECEWISE_LINEAR else slope).to(self._step.out.dtype))

    def _slope(self, y: Tensor, by: Value, seed: Tensor | None = None) -> Tensor | None:
        seed = torch.ones_like(y) if seed is None else seed
        return torch.autograd.grad(y, self._handles[by], seed, create_graph=True, allow_unused=True)[0]

    def _again(self) -> Tensor:
        """On views of the inputs, so that none is computed from another, and none is broadcast."""
        step, history = self._step, self._history
        for value in filter(history.is_tracked, step.inputs):
            self._handles[value] = history.tensor_of(value).expand(step.out.shape)
        return step.run(lambda value: self._handles[value] if value in self._handles else history.tensor_of(value))[0]

    def _custom(self) -> Tensor:
        """Its forward is not run again, since it may draw random numbers."""
        self._handles = {value: self._history.tensor_of(value) for value in self._step.inputs}
        return self._history.tensor_of(self._step.out)

    def _checked(self, y: Tensor, by: Value) -> Tensor | None:
        """A custom backward has to scale each element of the gradient that it gets, with ops that autograd sees."""
        probe, seed = History(), torch.ones_like(y).requires_grad_()
        start = probe.value_of(seed)
        slope = probe.during(None, self._slope, y, by, seed)
        if slope is not None and not _only_scales(probe, start, probe.value_of(slope)):
            raise StaysReverse(f"the backward of `{self._step.origin.name}` does more than scale each element")
        return None if slope is None else self._slope(y, by)


@functools.cache
def _polynomial(name: str, order: int) -> list[float]:
    """What the slope is multiplied by to give this derivative."""
    if order == 1:
        return [1.0]
    product = np.convolve(_polynomial(name, order - 1), _QUADRATIC[name])
    return [power * float(factor) for power, factor in enumerate(product)][1:]


def _only_scales(history: History, seed: Value, result: Value) -> bool:
    seeded, scaled = {seed}, {seed}  # All that comes from the seed, and what is a multiple of it in each element.
    for inputs, outputs in history.reads:
        if not seeded.isdisjoint(inputs):
            if not outputs:  # Python has read it.
                return False
            seeded.update(outputs)
    for value in in_order([result]):
        if (step := value.step) is None:
            continue
        places = [i for i, argument in enumerate(step.args) if type(argument) is Value and argument in seeded]
        if not (is_elementwise(step) or step.name == "_to_copy"):
            return False
        is_sum = step.name in ("add", "sub") and places == [0, 1]
        is_multiple = len(places) == 1 and places[0] in linear_positions(step, history.fills)
        if (is_sum or is_multiple) and all([step.args[i] in scaled for i in places]):
            scaled.add(value)
    return result in scaled
