"""Whole numbers that know how they follow from the sizes that vary, and what has been assumed of those."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphsurgeon._base.tree import Tree

Terms = dict[tuple[str, ...], int]  # A polynomial: for each product of factors, its coefficient.
Values = tuple[int, ...]  # Of the symbols, in one call.
Formula = Callable[[Sequence[Any]], Any]

_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!="}


class Unsized(Exception):
    """No formula says what this does at other sizes."""


class _Formula:
    """A number that is known by the text of its formula, and not by its value."""

    text: str
    sizes: Sizes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Formula) and type(other) is type(self) and self.text == other.text

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Size(_Formula, int):
    """A polynomial in the symbols `n[0]`, `n[1]` and so on, with the value that it had when it was made.

    It equals only the same polynomial, so nothing is merged because two sizes happen to agree. To ask about values,
    use `equal` or an ordering. Their answers become guards.
    """

    terms: Terms

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __neg__(self) -> int:
        return self * -1


class Real(_Formula, float):
    """A float that follows from sizes, such as the `2 / (n - 1)` in the slope of a variance."""


class Marked(int):
    """An argument that is an ordinary number to all code, and says which formula it stands for."""

    size: Size

    @staticmethod
    def of(size: Size, values: Values) -> Marked:
        marked = Marked(formula(size)(values))
        marked.size = size
        return marked


SYMBOLIC = (Size, Real)
_CARRIERS = (*SYMBOLIC, Marked)


class Sizes:
    """The symbols of one program, their values in the call that is being recorded, and the guards so far."""

    def __init__(self, values: Iterable[int] = ()) -> None:
        self.values = list(values)
        self.guards: dict[str, None] = {}
        self._memo: dict[Any, Any] = {}
        self._check: tuple[int, Formula] = 0, lambda _: True

    def symbol(self, value: int) -> int:
        self.values.append(value)
        return self.of({(f"n[{len(self.values) - 1}]",): 1})

    def move_to(self, values: Values) -> None:
        """Go on recording in another call, which the guards admit."""
        self.values, self._memo = list(values), {}

    def admits(self, values: Values) -> bool:
        if self._check[0] != len(self.guards):
            self._check = len(self.guards), formula_of(" and ".join(self.guards))
        return bool(self._check[1](values))

    def count_free(self) -> int:
        """The symbols that may have other values. Those that are 0 or 1 here never may."""
        return sum([abs(value) > 1 and f"n[{i}] == {value}" not in self.guards for i, value in enumerate(self.values)])

    def of(self, terms: Terms) -> int:
        terms = {factors: times for factors, times in sorted(terms.items(), reverse=True) if times}
        if not any(terms):
            return terms.get((), 0)
        text = " + ".join(
            ["*".join([str(times)] * (times != 1 or not each) + [*each]) for each, times in terms.items()]
        )
        if text not in self._memo:
            size = self._memo[text] = Size(formula_of(text)(self.values))
            size.terms, size.text, size.sizes = terms, text, self
        return self._memo[text]

    def own(self, size: Size) -> int:
        """The same formula, with the value that it has here."""
        return self.of(size.terms)

    def real(self, text: str) -> Real:
        number = Real(formula_of(text)(self.values))
        number.text, number.sizes = text, self
        return number

    def combine(self, sign: str, a: Any, b: Any) -> Any:
        """`a` and `b` under an operator. A comparison gives a plain answer, which later calls have to give too."""
        key = sign, repr(a), repr(b)
        if key not in self._memo:
            self._memo[key] = self._compare(sign, a, b) if sign in _OPPOSITES else self._compute(sign, a, b)
        return self._memo[key]

    def _compare(self, sign: str, a: Any, b: Any) -> bool:
        if isinstance(a, int) and isinstance(b, int) and type(gap := a - b) is int:
            return bool(formula_of(f"n {sign} 0")(gap))  # type: ignore[arg-type]
        a, b = (b, a) if sign == "==" and type(a) is int else (a, b)
        holds = bool(formula_of(f"{a!r} {sign} {b!r}")(self.values))
        self.guards[f"{a!r} {sign if holds else _OPPOSITES[sign]} {b!r}"] = None
        return holds

    def _compute(self, sign: str, a: Any, b: Any) -> Any:
        if sign in ("/", "//", "%") and equal(b, 0):
            raise Unsized("divides by a size of zero")
        if sign in ("/", "**") or isinstance(a, float) or isinstance(b, float):
            return self.real(f"({a!r}) {sign} ({b!r})")
        left, right, found = _terms(a), _terms(b), Counter[tuple[str, ...]]()
        if sign == "*":
            for factors, times in left.items():
                found.update({tuple(sorted(factors + others)): times * more for others, more in right.items()})
        elif sign in "+-":
            found.update(left)
            (found.update if sign == "+" else found.subtract)(right)
        elif (quotient := _divided(left, right)) is not None:
            return self.of(quotient) if sign == "//" else 0
        else:
            return self.of({(f"(({a!r}) {sign} ({b!r}))",): 1})
        return self.of(found)


def _terms(number: int) -> Terms:
    return number.terms if type(number) is Size else {(): int(number)}


def _divided(above: Terms, below: Terms) -> Terms | None:
    """The quotient, if it is evident that nothing remains."""
    if len(below) > 1:
        factors, times = next(iter(below.items()))
        first = _divided(dict([next(iter(above.items()))]), {factors: times}) or {}
        whole = {tuple(sorted(a + b)): i * j for a, i in first.items() for b, j in below.items()}
        return first if whole == above else None
    ((factors, times),) = below.items()
    if any(count % times or Counter(factors) - Counter(each) for each, count in above.items()):
        return None
    return {tuple((Counter(each) - Counter(factors)).elements()): count // times for each, count in above.items()}


def _operator(sign: str, is_reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return self.sizes.combine(sign, other, self) if is_reflected else self.sizes.combine(sign, self, other)

    return method


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}.items():
    setattr(Size, f"__{_name}__", _operator(_sign, False))
    setattr(Size, f"__r{_name}__", _operator(_sign, True))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Size, f"__{_name}__", _operator(_sign, False))


def combine(sign: str, a: Any, b: Any) -> Any:
    if type(a) in SYMBOLIC:
        return a.sizes.combine(sign, a, b)
    return b.sizes.combine(sign, a, b) if type(b) in SYMBOLIC else _plain_operator(sign)(a, b)


@functools.cache
def _plain_operator(sign: str) -> Callable[[Any, Any], Any]:
    return eval(f"lambda a, b: a {sign} b")


def equal(a: float, b: float) -> bool:
    """Whether their values are, here and in every call that the guards admit."""
    return a is b or combine("==", a, b)


def pinned(number: Any) -> Any:
    """A plain number, which it has to be in every call."""
    if type(number) not in SYMBOLIC:
        return number
    plain = formula_of(number.text)(number.sizes.values)
    equal(number, plain)
    return plain


def settled(number: Any) -> Any:
    """Kernels and passes treat 0 and 1 apart. So a formula stands only for values that are neither, and of one sign."""
    if type(number) is Size:
        return number if (number >= 2 if int(number) > 0 else number <= -2) else pinned(number)
    return pinned(number) if type(number) is Real and equal(number, 0) else number


@functools.lru_cache(maxsize=4096)
def formula_of(text: str) -> Formula:
    return eval(f"lambda n: {text}", {"inf": float("inf")})


def formula(value: Tree) -> Formula:
    """From the symbols' values to those of numbers, in any nesting of plain tuples and lists."""
    return formula_of(repr(value))


def mapped(value: Tree, change: Callable[[Any], Any]) -> Tree:
    """With each formula changed, in any nesting of tuples, lists and slices."""
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    if type(value) is tuple or type(value) is list:
        return type(value)([mapped(item, change) for item in value])
    return change(value) if type(value) in _CARRIERS else value


def is_symbolic(value: Tree) -> bool:
    return any(map(is_symbolic, value)) if isinstance(value, (tuple, list)) else type(value) in SYMBOLIC


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a contiguous tensor."""
    return tuple(functools.reduce(operator.mul, [size or 1 for size in shape[i + 1 :]], 1) for i in range(len(shape)))
