"""How an operator that is carried passes through each kind of kernel.

A *stream* is one operator applied to one value. It has the value's number of dimensions, and may have size one along
any where it does not vary. So the streams of the first layer are as small as its weights.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from graphsurgeon._graphs.kernels.graph import Step, Value, values_in
from graphsurgeon._train.forward.kernel_history import History, StaysReverse
from graphsurgeon._train.forward.opened import can_open
from graphsurgeon._train.forward.operators import Basis, Key
from graphsurgeon._train.forward.product_sums import Scaled, Term, scaled_total, total
from graphsurgeon._train.forward.slopes import Slopes, exponential_in, is_elementwise, may_be_infinite


class Carried(Protocol):
    """What a rule may ask for."""

    history: History
    basis: Basis
    memo: dict[Any, Any]

    def stream(self, key: Key, value: Value) -> Tensor | None: ...
    def varies(self, key: Key, value: Value) -> bool: ...
    def opened(self, step: Step) -> Value: ...


Rule = Callable[[Carried, Key, Step], Sequence[Tensor | None]]  # It gives the streams of the step's first results.
RULES: dict[str, Rule] = {}

# Linear in their first argument, and blind to the sizes of the dimensions that they do not name.
_NAMING = "select slice unbind split split_with_sizes sum mean cumsum flip index_select diagonal"
_BLIND = "t transpose permute clone alias _to_copy neg"


def rule_of(step: Step) -> Rule | None:
    if any([value.dtype.is_complex for value in (*step.inputs, *step.outputs)]):
        return None
    if step.name in RULES:
        return RULES[step.name]
    return _elementwise if is_elementwise(step) else _opened if step.facts is not None and can_open(step) else None


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def widened(stream: Tensor, value: Value, dims: Sequence[int] | None = None) -> Tensor:
    """With the value's own size along `dims`, or along all."""
    wide = range(value.ndim) if dims is None else [dim % max(value.ndim, 1) for dim in dims]
    shape = [size if dim in wide else stream.shape[dim] for dim, size in enumerate(value.shape)]
    return stream if list(stream.shape) == shape else stream.expand(shape)


def _fitted(stream: Tensor, out: Value) -> Tensor:
    stream = stream.to(out.device, out.dtype)
    return stream if stream.ndim == out.ndim else stream[(None,) * (out.ndim - stream.ndim)]


def _applied(carried: Carried, step: Step, stream: Tensor, position: int = 0, **replaced: Any) -> list[Tensor]:
    """The kernel on a stream in place of one argument. It writes to neither."""
    assert step.facts is not None
    own = carried.history.described(stream)
    step = step.with_args([own if i == position else argument for i, argument in enumerate(step.args)])
    return step.run(lambda value: stream if value is own else carried.history.tensor_of(value), **replaced)


@_rule(f"{_NAMING} {_BLIND} view _unsafe_view _reshape_alias squeeze repeat roll tril triu index gather")
def _linear(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    source = step.args[0]
    if (stream := carried.stream(key, source)) is None:
        return [None] * len(step.outputs)
    dims: list[int] | None = [] if step.name in _BLIND.split() else None
    if step.name in _NAMING.split():
        named = [step[name] for name in ("dim", "dims", "dim1", "dim2") if step[name] is not None]
        dims = [dim for each in named for dim in (each if type(each) is list else [each])] or None
    return _applied(carried, step, widened(stream, source, dims))


@_rule("unsqueeze")
def _unsqueeze(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    return [None if (stream := carried.stream(key, step.args[0])) is None else stream.unsqueeze(step["dim"])]


@_rule("expand")
def _expand(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    return [None if (stream := carried.stream(key, step.args[0])) is None else _fitted(stream, step.out)]


@_rule("constant_pad_nd")
def _pad(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    stream = carried.stream(key, step.args[0])
    return [None] if stream is None else _applied(carried, step, widened(stream, step.args[0]), value=0)


@_rule("cat stack")
def _join(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    parts, out = [part for part in step.args[0] if part.shape != (0,)], step.out
    streams, dim = [carried.stream(key, part) for part in parts], step["dim"] % out.ndim
    if not (known := [stream for stream in streams if stream is not None]):
        return [None]
    sizes = [next((s.shape[d] for s in known if s.shape[d] != 1), 1) for d in range(known[0].ndim)]
    zero, wide = known[0].new_zeros(()), []
    for part, stream in zip(parts, streams, strict=True):
        shape = [part.shape[d] if step.name == "cat" and d == dim else size for d, size in enumerate(sizes)]
        wide.append((zero if stream is None else stream).to(out.dtype).expand(shape))
    return [torch.cat(wide, dim) if step.name == "cat" else torch.stack(wide, dim)]


@_rule("add sub rsub")
def _add(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    alpha = step["alpha"]
    factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[step.name]
    streams = [carried.stream(key, value) if type(value) is Value else None for value in step.args[:2]]
    return [total([(c, _fitted(s, step.out), None) for c, s in zip(factors, streams, strict=True) if s is not None])]


@_rule("where masked_fill")
def _choose(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    """A product with the mask would let through a NaN of the branch that is not taken."""
    mask, *branches = step.args if step.name == "where" else (step["mask"], step["value"], step["self"])
    streams = [carried.stream(key, value) if type(value) is Value else None for value in branches]
    if streams[0] is None and streams[1] is None:
        return [None]
    chosen: list[Any] = [0.0 if stream is None else _fitted(stream, step.out) for stream in streams]
    return [torch.where(carried.history.tensor_of(mask), chosen[0], chosen[1])]


def _leibniz(carried: Carried, key: Key, a: Value, b: Value) -> Iterator[tuple[float, Tensor, Tensor]]:
    if (left := carried.stream(key, a)) is not None:
        yield 1, left, carried.history.tensor_of(b)
    if (right := carried.stream(key, b)) is not None:
        yield 1, carried.history.tensor_of(a), right
    if _has_history(carried, a) and _has_history(carried, b):
        for factor, of_a, of_b in carried.basis.pairs(key):
            if (right := carried.stream(of_b, b)) is not None and (left := carried.stream(of_a, a)) is not None:
                yield factor, left, right


def _has_history(carried: Carried, value: Any) -> bool:
    return type(value) is Value and carried.history.is_tracked(value)


@_rule("mul")
def _multiply(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    a, b = step.args
    if all([_has_history(carried, value) and value.device == step.out.device for value in (a, b)]):
        terms = _leibniz(carried, key, a, b)
        return [total([(c, f.to(step.out.dtype), g.to(step.out.dtype)) for c, f, g in terms])]
    varying, other = (a, b) if _has_history(carried, a) and carried.varies(key, a) else (b, a)
    if type(varying) is not Value or (stream := carried.stream(key, varying)) is None:
        return [None]
    return [_fitted(stream * (carried.history.tensor_of(other) if type(other) is Value else other), step.out)]


@_rule("div")
def _divide(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    a, b = step.args
    if step["rounding_mode"] is not None or (_has_history(carried, b) and carried.varies(key, b)):
        return _elementwise(carried, key, step)
    if type(a) is not Value or (stream := carried.stream(key, a)) is None:
        return [None]
    return [_fitted(stream / (carried.history.tensor_of(b) if type(b) is Value else b), step.out)]


@_rule("mm bmm mv addmm baddbmm addmv")
def _matrix_product(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    *biases, a, b = values_in(step.args)
    alpha, beta = (step["alpha"], step["beta"]) if biases else (1, 0)
    batch = [0] * (a.ndim == 3)
    terms: list[Term] = [
        (alpha * c, widened(f, a, [*batch, -1]) @ widened(g, b, [*batch, max(b.ndim - 2, 0)]), None)
        for c, f, g in _leibniz(carried, key, a, b)
    ]
    terms += [(beta, _fitted(s, step.out), None) for bias in biases if (s := carried.stream(key, bias)) is not None]
    return [total(terms)]


def _opened(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    if not any([carried.varies(key, value) for value in step.inputs]):
        return [None]
    return [carried.stream(key, carried.opened(step))]


def _elementwise(carried: Carried, key: Key, step: Step) -> Sequence[Tensor | None]:
    """Faà di Bruno's formula: each partial derivative of the op, times the operator on that power of the changes."""
    inputs = [value for value in dict.fromkeys(step.inputs) if carried.varies(key, value)]
    slopes = carried.memo.get(step) or carried.memo.setdefault(step, Slopes(step, carried.history))
    terms: list[Term] = []
    for order in range(1, carried.basis.order(key) + 1):
        for by in itertools.combinations_with_replacement(inputs, order):
            if (slope := slopes[by]) is not None and (power := _power(carried, key, by, step.out)) is not None:
                factor = slope.factor * power.factor / math.prod(map(math.factorial, Counter(by).values()))
                steep = slope.tensor
                if (
                    len(set(by)) < order
                    and steep is not None
                    and (name := next(filter(None, map(exponential_in, by)), None))
                ):
                    raise StaysReverse(
                        f"`{step.name}` takes a result of `{name}`, whose slope may overflow when squared"
                    )
                if may_be_infinite(step):  # Reverse mode never multiplies it by a change that a mask has cut off.
                    steep = torch.where(power.tensor == 0, steep.nan_to_num(0, 0, 0), steep)
                terms.append((factor, power.tensor, steep))
    if not terms or (common := slopes.common) is None:
        return [total(terms)]
    inner = total([(common.factor * factor, a, b) for factor, a, b in terms])
    return [None if inner is None else inner * common.tensor]


def _power(carried: Carried, key: Key, by: tuple[Value, ...], out: Value) -> Scaled | None:
    """The operator on the product of the changes in these values."""
    name = key, by, out.dtype, out.ndim
    if name not in carried.memo:
        terms: list[Term] = []
        if len(by) == 1 and (stream := carried.stream(key, by[0])) is not None:
            terms.append((1, _fitted(stream, out), None))
        for c, first, rest in carried.basis.pairs(key) if len(by) > 1 else ():
            if (g := _power(carried, rest, by[1:], out)) and (f := _power(carried, first, by[:1], out)):
                terms.append((c * f.factor * g.factor, f.tensor, g.tensor))
        carried.memo[name] = scaled_total(terms)
    return carried.memo[name]
