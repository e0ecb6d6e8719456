"""Attention that is written as a product, a mask, a softmax and another product.

The first product is put off, and the ops on its result are noted. At the second, all of them run block by block.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.rules.along import SOFTMAXES
from graphsurgeon._graphs.elements.rules.movement import PERMUTES, order_of
from graphsurgeon._graphs.elements.rules.pointwise import is_elementwise_op
from graphsurgeon._graphs.kernels.graph import RESHAPES
from graphsurgeon._train.share.apart import derived
from graphsurgeon._train.share.attention import as_term, attended, batch_size, with_shape
from graphsurgeon._train.share.batch import Operand
from graphsurgeon._train.share.kernel import Postponed, RowKernel, rule, whole
from graphsurgeon._train.share.partitions import NeedsWhole
from graphsurgeon._train.share.query_blocks import Stack
from graphsurgeon._train.share.rows import Rows
from graphsurgeon._train.share.sight import Term, hides

Step = tuple[Callable[..., Tensor], int]  # It takes the scores, and so many of the terms.
_OTHER_USE = "it uses the scores of an attention in a way that needs them all"


class Scores(Postponed):
    """`queries @ keys`, after `steps`. Its shape may be any that has the elements in order."""

    def __init__(self, kernel: RowKernel, queries: Rows, keys: Operand) -> None:
        self.queries, self.keys, self.count = queries, keys, batch_size([queries, keys])
        self.shape = self.flat = (*queries.shape[:2], keys.shape[2])
        self.dtype, self.device, self.has_grad_mode = queries.dtype, queries.device, torch.is_grad_enabled()
        self.requires_grad = self.has_grad_mode and (queries.requires_grad or keys.requires_grad)
        self.steps: tuple[Step, ...] = ()
        self.terms: tuple[Term, ...] = ()
        self.is_normalized = False
        self.sources = [each.data if isinstance(each, Rows) else each for each in (queries, keys)]
        self.states = list(map(kernel.batch.state_of, self.sources))

    def then(self, kernel: RowKernel, function: Callable[..., Tensor], *added: Term, **changes: Any) -> "Scores":
        new, tensors = copy.copy(self), [term.tensor for term in added]
        vars(new).update(changes, deferred=None, steps=(*self.steps, (function, len(added))))
        new.terms, new.sources = (*new.terms, *added), [*self.sources, *tensors]
        new.states = [*self.states, *map(kernel.batch.state_of, tensors)]
        new.requires_grad |= self.has_grad_mode and any([tensor.requires_grad for tensor in tensors])
        return new

    def term(self, operand: Operand) -> Tensor:
        if self.shape[-2:] != self.flat[1:] or np.broadcast_shapes(self.shape, operand.shape) != self.shape:
            raise NeedsWhole(_OTHER_USE)
        return as_term(whole(operand), self.shape[:-2], self.count)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, stack: Stack, terms: Any) -> Tensor:
        scores, terms = q @ k.mT, iter(terms)
        for function, count in self.steps:
            scores = function(scores, stack, *(next(terms) for _ in range(count)))
        return scores @ v


@rule("bmm baddbmm")
def _product(kernel: RowKernel) -> Tree:
    *added, left, right = kernel.operands
    if not isinstance(left, Rows) or left.axis_at(1) is None or left.shape[::2] != tuple(right.shape[:2]):
        return derived(kernel)
    if isinstance(right, Tensor) and (right.shape[0] == 1 or not right.stride(0) or left.axis_at(0) is None):
        return derived(kernel)
    scores = Scores(kernel, left, right)
    if added:
        alpha, beta = kernel["alpha"], kernel["beta"]
        scores = scores.then(kernel, lambda x, _: x * alpha)
        if beta:
            term = _added(scores.term(added[0]), beta >= 1e-3)
            scores = scores.then(kernel, lambda x, _, t: torch.add(x, t, alpha=beta), term)
    return scores


def _added(tensor: Tensor, may_hide: bool) -> Term:
    if not (may_hide and tensor.ndim and tensor.is_floating_point()):
        return Term(tensor)
    return Term(tensor, hides, is_added=True)


def on_scores(kernel: RowKernel) -> Tree:
    """The rule for any op that takes scores."""
    scores, *others = [each for each in kernel.operands if isinstance(each, Scores)]
    if others or scores.has_grad_mode != torch.is_grad_enabled() or kernel.facts.random:
        raise NeedsWhole(_OTHER_USE)
    is_first = kernel.operands[0] is scores
    if kernel.name == "bmm" and is_first and scores.is_normalized and scores.shape == scores.flat:
        return _weighted(kernel, scores, kernel.operands[1])
    if kernel.facts.view and _keeps_order(kernel, scores):
        return scores.then(kernel, lambda x, _: x, shape=kernel.shapes[0])
    if kernel.name in SOFTMAXES.split()[::2] and not scores.is_normalized:
        if math.prod(scores.shape[kernel["dim"] :]) != scores.flat[2] or scores.shape[kernel["dim"]] != scores.flat[2]:
            raise NeedsWhole(_OTHER_USE)
        normalize = functools.partial(_normalized, _detached(kernel))
        return scores.then(kernel, normalize, is_normalized=True, dtype=_dtype_of(kernel, scores))
    if not is_elementwise_op(kernel.name) or kernel.facts.view or (kernel["device"] or scores.device) != scores.device:
        raise NeedsWhole(_OTHER_USE)
    return _pointwise(kernel, scores)


def _keeps_order(kernel: RowKernel, scores: Scores) -> bool:
    if kernel.name in PERMUTES.split():
        order = [dim for dim in order_of(kernel) if scores.shape[dim] > 1]
        return order == sorted(order)
    is_reshape = kernel.name in (*RESHAPES, "expand", "slice", "alias") and kernel["dtype"] is None
    return is_reshape and math.prod(kernel.shapes[0]) == math.prod(scores.shape)


def _detached(kernel: RowKernel) -> RowKernel:
    """The kernel without its operands, which a step must not keep alive."""
    return RowKernel(kernel.batch, kernel.facts, *kernel.with_operands([Postponed()] * len(kernel.operands)))


def _dtype_of(kernel: RowKernel, scores: Scores) -> torch.dtype:
    with _torch.no_dispatch_modes(), torch.no_grad():
        likes = [torch.empty([0] * bool(x.ndim), dtype=x.dtype, device=x.device) for x in kernel.operands]
        result = kernel.run(likes) if kernel["dim"] is None else kernel.run(likes, dim=0)
    if not isinstance(result, Tensor) or not result.is_floating_point():
        raise NeedsWhole(_OTHER_USE)
    return result.dtype


def _normalized(softmax: RowKernel, scores: Tensor, stack: Stack) -> Tensor:
    scores = scores if stack.sees_all else scores.masked_fill(stack.hidden(scores.device), -torch.inf)
    return softmax.run([scores], dim=-1)


def _pointwise(kernel: RowKernel, scores: Scores) -> Scores:
    place = next(i for i, each in enumerate(kernel.operands) if each is scores)
    tensors = [scores.term(each) for each in kernel.operands if each is not scores]
    terms, earlier = [Term(tensor) for tensor in tensors], scores.terms
    if scores.is_normalized:  # The weight of a hidden key has to stay zero.
        fills_zero = kernel.name == "masked_fill" and place == 0 and _number(kernel.args[2]) == 0
        if kernel.name not in ("_to_copy", "clone", "mul") and not fills_zero:
            raise NeedsWhole(_OTHER_USE)
    elif kernel.name == "add" and kernel["alpha"] == 1:
        terms = [_added(tensor, True) for tensor in tensors]
    elif kernel.name in ("masked_fill", "where") and _is_masking(_filling(kernel, scores)) and tensors[0].ndim:
        terms[0] = Term(tensors[0], torch.logical_not if kernel.name == "where" and place == 1 else Tensor.bool)
    elif not _keeps_hidden(kernel, place):
        earlier = tuple(Term(term.tensor) for term in earlier)
    op = _detached(kernel)

    def step(x: Tensor, _: Stack, *given: Tensor) -> Tensor:
        return op.run([*given[:place], x, *given[place:]])

    return scores.then(kernel, step, *terms, terms=earlier, dtype=_dtype_of(kernel, scores))


def _filling(kernel: RowKernel, scores: Scores) -> Any:
    return kernel.args[1] if kernel.args[2] is scores else kernel.args[2]


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        with _torch.no_dispatch_modes():
            return float(value.detach())
    return value if isinstance(value, (int, float)) else None


def _is_masking(value: Any) -> bool:
    number = _number(value)
    return number is not None and (number < -9e8 or number == torch.finfo(torch.float16).min)


def _keeps_hidden(kernel: RowKernel, place: int) -> bool:
    """Whether a masked score is still far below all others after this op."""
    if kernel.name in ("_to_copy", "clone"):
        return True
    other = kernel.args[1 - place] if place < 2 <= len(kernel.args) else None
    if kernel.name in ("maximum", "clamp_min"):
        return _is_masking(other)
    factor = _number(other) if kernel.name == "mul" or (kernel.name == "div" and place == 0) else None
    return factor is not None and 1e-3 <= factor <= 1e3


def _weighted(kernel: RowKernel, scores: Scores, values: Operand) -> Tree:
    batch, (lead, length, width), count = kernel.batch, scores.flat, scores.count
    if scores.states != list(map(batch.state_of, scores.sources)) or tuple(values.shape[:2]) != (lead, width):
        raise NeedsWhole(_OTHER_USE)
    keys = scores.keys.permuted([0, 2, 1]) if isinstance(scores.keys, Rows) else scores.keys.mT
    four = [with_shape(batch, x, (count, lead // count, *x.shape[1:])) for x in (scores.queries, keys, values)]
    result = attended(batch, four, list(scores.terms), scores.attend, is_causal=False, is_fused=False)
    return with_shape(batch, result, (lead, length, values.shape[2]))
