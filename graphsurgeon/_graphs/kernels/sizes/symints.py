"""Our formulas as PyTorch's `SymInt`s, through which autograd and composite ops say how they use a size.

PyTorch's own nodes reason with SymPy over fake tensors, and a recording with those takes as long as 6 to 20 steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphsurgeon._graphs.kernels.sizes.symbols import SYMBOLIC, Size, Unsized, combine, pinned

SYM_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def symbolic(number: Any) -> Any:
    if type(number) not in SYMBOLIC:
        return number
    kind: Any = torch.SymInt if type(number) is Size else torch.SymFloat
    return kind(Number(number))


def _binary(sign: str) -> Callable[[Number, Number], Number]:
    return lambda self, other: Number(combine(sign, self.value, other.value))


class Number:
    """The node of a `SymInt`, a `SymFloat` or a `SymBool`. A comparison is guarded at once, so a Boolean is plain."""

    __slots__ = ("value",)
    constant = shape_env = None

    def __init__(self, value: Any) -> None:
        self.value = value

    add, sub, mul, mod = map(_binary, "+-*%")
    floordiv = int_floordiv = _binary("//")
    truediv = float_truediv = int_truediv = _binary("/")
    pow = float_pow = _binary("**")
    eq, lt, le, gt, ge = map(_binary, ("==", "<", "<=", ">", ">="))
    sym_and = and_ = _binary("and")
    sym_or = or_ = _binary("or")

    def ne(self, other: Number) -> Number:
        return self.eq(other).sym_not()

    def sym_not(self) -> Number:
        return Number(not self.value)

    def neg(self) -> Number:
        return Number(combine("*", self.value, -1))

    def sym_sum(self, terms: Sequence[Number]) -> Number:
        return Number(sum([term.value for term in terms]))

    def sym_float(self) -> Number:
        return Number(combine("*", self.value, 1.0))

    def sym_min(self, other: Number) -> Number:
        return self if self.le(other).value else other

    def sym_max(self, other: Number) -> Number:
        return self if self.ge(other).value else other

    def sym_ite(self, then: Number, otherwise: Number) -> Number:
        return then if self.value else otherwise

    def clone(self) -> Number:
        return self

    def wrap_int(self, value: Any) -> Number:
        return Number(value)

    wrap_float = wrap_bool = wrap_int

    def guard_int(self, *_: object) -> Any:
        return pinned(self.value)

    int_ = bool_ = guard_bool = guard_float = expect_true = guard_int
    guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = guard_int

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def is_int(self) -> bool:
        return type(self.value) in (int, Size)

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_constant(self) -> bool:
        return type(self.value) in (int, bool)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("str", "_graph_repr"):
            return self.value.__repr__
        raise (AttributeError if name.startswith("_") else Unsized)(f"takes `{name}` of a size")
