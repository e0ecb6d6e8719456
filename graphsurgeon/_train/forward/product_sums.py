"""Sums of products of tensors, in as few kernels as their forward and backward allow."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Term = tuple[float, Tensor, Tensor | None]  # A number, times one tensor or two.


class Scaled(NamedTuple):
    """A tensor with a factor that no kernel has applied yet."""

    factor: float
    tensor: Any  # A slope that is the same everywhere has None.


def total(terms: Iterable[Term]) -> Tensor | None:
    """None stands for zero, here and in all that carries derivatives."""
    return _total(_gathered(terms), 1.0)


def scaled_total(terms: Iterable[Term]) -> Scaled | None:
    gathered = _gathered(terms)
    lead = max([factor for factor, _, _ in gathered], key=abs, default=1.0)
    return None if (tensor := _total(gathered, lead)) is None else Scaled(lead, tensor)


def _gathered(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[int], Term] = {}
    for factor, a, b in terms:
        key = frozenset((id(a), id(b)))
        found[key] = factor + found.get(key, (0,))[0], a, b
    return [term for term in found.values() if term[0]]


def _total(terms: list[Term], unit: float) -> Tensor | None:
    if not terms:
        return None
    terms = sorted(terms, key=lambda term: (term[0] != unit, term[2] is not None))  # The first needs no kernel.
    if len(terms) == 1 and terms[0][0] == unit and terms[0][2] is None:
        return terms[0][1]
    tensors = list({id(t): t for _, *factors in terms for t in factors if t is not None}.values())
    places = {id(tensor): i for i, tensor in enumerate(tensors)}
    return _Products.apply([(c / unit, places[id(a)], places.get(id(b))) for c, a, b in terms], *tensors)


class _Products(torch.autograd.Function):
    """PyTorch's own backward would scale each factor of each term, and take a square's factors one at a time."""

    @staticmethod
    def forward(ctx: Any, terms: Sequence[tuple[float, int, int | None]], *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.terms = terms
        ctx.save_for_backward(*tensors)
        (c, a, b), *others = [(c, tensors[i], None if j is None else tensors[j]) for c, i, j in terms]
        found = _term(c, a, b)
        for c, a, b in others:
            found = found.add(a, alpha=c) if b is None else found.addcmul(a, b, value=c)
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found: list[Tensor | None] = [None] * len(tensors)
        for c, i, j in ctx.terms if gradient is not None else ():
            for to, other in [(i, j)] if j in (None, i) else [(i, j), (j, i)]:
                if ctx.needs_input_grad[1 + to]:
                    part = _term(c * (1 + (i == j)), gradient, None if other is None else tensors[other])
                    found[to] = part if (earlier := found[to]) is None else earlier + part
        return None, *found


def _term(c: float, a: Any, b: Tensor | None) -> Tensor:
    """In one kernel, which can also add it to a sum."""
    if b is None:
        return a if c == 1 else a * c
    return a * b if c == 1 else torch.addcmul(a.new_zeros(()), a, b, value=c)
