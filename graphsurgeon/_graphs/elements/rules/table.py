"""The table of rules, and what they are written with."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._graphs.elements.relations import Dims, Gate, Mask, Relation, Shape, compact
from graphsurgeon._graphs.kernels.facts import PURE
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._graphs.kernels.strides import unexpanded

# A source, a target, and the relations that lead from one to the other. Sources that are no tensors, and relations
# that are None, are skipped.
Link = tuple[Any, ...]
Operand = Value | complex | None  # An argument of a kernel where a tensor may stand.
# It cuts nothing. It says that what an op does at a position depends on where that is, or on how many there are.
UNALIKE = Gate(np.ones((), bool))


class Cuts(enum.Enum):
    """Which constants cut a link."""

    ALL = enum.auto()
    SAME_BITS = enum.auto()  # Those that leave every bit of the result the same, for finite values.
    CHOICES = enum.auto()  # Those that pick elements, and so hold for NaN and infinity too.


class Known:
    """Which elements are constants: those that no input, weight or random draw reaches."""

    def __init__(self, cuts: Cuts = Cuts.ALL) -> None:
        self.free: dict[Value, Mask] = {}  # The other elements, of the values that have any.
        self.bounds: set[Step] = set()  # The steps whose links may mark too much.
        self.cuts = cuts
        self.assumes_finite: dict[Step, list[Value]] = {}  # The values for which a step's links need that.

    def if_finite(self, step: Step, pattern: Mask | None, *values: Operand) -> Mask | None:
        """A pattern of zero factors or masking terms, which cuts links only while `values` are finite."""
        if pattern is None or self.cuts is Cuts.CHOICES:
            return None
        self.assumes_finite.setdefault(step, []).extend(value for value in values if isinstance(value, Value))
        return pattern

    def zeros(self, factor: Operand) -> Mask | None:
        """Where a product with `factor` is zero. Its sign still follows the other factor."""
        return self.where(factor, is_zero) if self.cuts is Cuts.ALL else None

    def constant(self, value: Value) -> Tensor | None:
        return None if value in self.free else value.tensor()

    def where(self, value: Operand, test: Callable[[Tensor], Tensor]) -> Mask | None:
        """The constant elements that pass the test, as a pattern that broadcasts to the value, if there are any."""
        if not isinstance(value, Value):
            return np.ones((), bool) if value is not None and test(torch.tensor(value, device="cpu")) else None
        free = self.free.get(value)
        if (free is not None and free.size == 1) or value.strides is None:
            return None
        passed = test(unexpanded(value.tensor())).cpu().numpy()
        found = np.asarray(passed if free is None else passed & ~free[0])
        return compact(found, 0) if found.any() else None


def is_zero(tensor: Tensor) -> Tensor:
    return tensor == 0


def is_nonzero(tensor: Tensor) -> Tensor:
    return tensor != 0


def is_masking(tensor: Tensor) -> Tensor:
    """Minus infinity, or a dtype's minimum. That may have been scaled or converted since it was made."""
    if not tensor.is_floating_point():
        return torch.zeros_like(tensor, dtype=torch.bool)
    half = torch.tensor(torch.finfo(torch.float16).min, dtype=tensor.dtype, device="cpu")  # In bf16 that is -65536.
    return (tensor.float() < -1e30) | (tensor == half.item())


ElementRule = Callable[[Step, Known], Iterable[Link]]
RULES: dict[str, ElementRule] = {}


def rule(names: str, pure: bool = False) -> Callable[[ElementRule], ElementRule]:
    """Register a rule for ops, by name. It serves all overloads, and the variants that work in place too.

    `pure` promises of custom ops, before their first call, that they draw nothing and keep no state, and that their
    backward is linear in the gradient. No check could show that. They may then run on some rows, as ATen's do.
    """

    def register(function: ElementRule) -> ElementRule:
        RULES.update(dict.fromkeys(names.split(), function))
        PURE.update(names.split() if pure else ())
        return function

    return register


def dense(step: Step, known: Known) -> Iterator[Link]:
    """The safe answer."""
    known.bounds.add(step)
    return ((source, target, keeping(source, target)) for source in step.inputs for target in step.outputs)


def mapped(source: Operand, sources: Sequence[int | None]) -> Relation | None:
    """`Dims` for a value, whose dimensions of size one may broadcast."""
    if not isinstance(source, Value):
        return None
    return _dims(source.ndim, tuple(None if dim is None or source.shape[dim] == 1 else dim for dim in sources))


_dims = functools.cache(Dims)


def keeping(source: Operand, target: Value, dims: Iterable[int] = ()) -> Relation | None:
    """These dimensions run alongside each other, and along all others everything touches."""
    kept = set(dims)
    return mapped(source, [dim if dim in kept else None for dim in range(target.ndim)])


def mixing(source: Value, target: Value, dim: int) -> Relation | None:
    """Along this dimension everything touches, and all others run alongside each other."""
    return keeping(source, target, set(range(target.ndim)) - {dim})


def by_channel(source: Value | None, target: Value) -> Link:
    return source, target, mapped(source, [0 if dim == 1 else None for dim in range(target.ndim)])


def broadcast(source: Operand, shape: Shape) -> Relation | None:
    if not isinstance(source, Value) or source.shape == shape:
        return None
    extra = len(shape) - source.ndim
    return mapped(source, [dim - extra if dim >= extra else None for dim in range(len(shape))])


def unless(*patterns: Mask | None) -> Relation | None:
    found = [pattern for pattern in patterns if pattern is not None]
    return Gate(~functools.reduce(np.logical_or, found)) if found else None


def dim_of(step: Step, value: Value, name: str = "dim") -> int:
    return int(step[name] % max(1, value.ndim))
