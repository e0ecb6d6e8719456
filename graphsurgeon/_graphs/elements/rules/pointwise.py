"""Pointwise ops, and the constants that cut them: a zero factor, a masking term, a fixed condition."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from graphsurgeon._graphs.elements.relations import Mask
from graphsurgeon._graphs.elements.rules.table import (
    RULES,
    Cuts,
    Known,
    Link,
    Operand,
    broadcast,
    is_masking,
    is_nonzero,
    is_zero,
    keeping,
    mapped,
    rule,
    unless,
)
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._graphs.kernels.graph import Step, Value

# Pointwise ops that lack PyTorch's tag for it.
UNTAGGED = (
    "_to_copy hardswish leaky_relu log_sigmoid_forward _prelu_kernel floor_divide complex polar bernoulli "
    "native_dropout _conj _neg_view normal fake_quantize_per_tensor_affine_cachemask "
    "hardswish_backward hardsigmoid_backward hardtanh_backward hardshrink_backward softshrink_backward mish_backward "
    "softplus_backward leaky_relu_backward elu_backward log_sigmoid_backward"
)


@functools.cache
def is_tagged_pointwise(name: str) -> bool:
    """By name, since the variants that work in place often lack the tag."""
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [FACTS.of(getattr(packet, each)) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(facts.pointwise and not facts.gives_number for facts in overloads)  # `equal` has the tag.


def _link(step: Step, source: Operand, *cuts: Mask | None) -> Link:
    return source, step.out, broadcast(source, step.out.shape), unless(*cuts)


@rule(UNTAGGED)
def pointwise(step: Step, known: Known) -> Iterator[Link]:
    for target in step.outputs:
        if target.shape == step.out.shape:
            yield from ((source, target, broadcast(source, target.shape)) for source in step.operands)


@rule(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided new_zeros "
    "new_ones new_full zero uniform exponential geometric cauchy log_normal random"
)
def _nothing(step: Step, known: Known) -> list[Link]:
    return []


@rule("copy fill")
def _overwrite(step: Step, known: Known) -> Iterator[Link]:
    yield _link(step, step.args[1])


@rule("add sub")
def _add(step: Step, known: Known) -> Iterator[Link]:
    a, b, alpha = step.args[0], step.args[1], step["alpha"] * (1 if step.name == "add" else -1)
    sign = 1 if isinstance(alpha, complex) or alpha > 0 else -1
    is_float = step.out.dtype.is_floating_point
    masked = known.where(b, lambda t: is_masking(t.float() * sign)) if is_float and alpha else None
    yield _link(step, a, known.if_finite(step, masked, a))
    if alpha or known.cuts is not Cuts.ALL:
        yield _link(step, b, known.if_finite(step, known.where(a, is_masking), b))


@rule("mul logical_and bitwise_and")
def _product(step: Step, known: Known) -> Iterator[Link]:
    a, b = step.args[:2]
    yield _link(step, a, known.zeros(b))
    yield _link(step, b, known.zeros(a))


@rule("logical_or bitwise_or")
def _either(step: Step, known: Known) -> Iterator[Link]:
    a, b = step.args[:2]
    is_logical = step.name == "logical_or" or step.out.dtype == torch.bool
    yield _link(step, a, known.where(b, is_nonzero) if is_logical else None)
    yield _link(step, b, known.where(a, is_nonzero) if is_logical else None)


@rule("div")
def _quotient(step: Step, known: Known) -> Iterator[Link]:
    yield _link(step, step.args[0])
    yield _link(step, step.args[1], known.zeros(step.args[0]))


@rule("addcmul")
def _add_product(step: Step, known: Known) -> Iterator[Link]:
    a, b = step["tensor1"], step["tensor2"]
    yield _link(step, step["self"])
    if step["value"] or known.cuts is not Cuts.ALL:
        yield _link(step, a, known.zeros(b))
        yield _link(step, b, known.zeros(a))


@rule("minimum")
def _minimum(step: Step, known: Known) -> Iterator[Link]:
    a, b = step.args[:2]
    yield _link(step, a, known.if_finite(step, known.where(b, is_masking), a))
    yield _link(step, b, known.if_finite(step, known.where(a, is_masking), b))


@rule("where masked_fill")
def _choice(step: Step, known: Known) -> Iterator[Link]:
    condition, chosen, other = step.args[:3] if step.name == "where" else (step["mask"], step["value"], step["self"])
    yield _link(step, chosen, known.where(condition, is_zero))
    yield _link(step, other, known.where(condition, is_nonzero))
    masked = [known.where(side, is_masking) for side in (chosen, other)]
    both = None if masked[0] is None or masked[1] is None or known.cuts is not Cuts.ALL else masked[0] & masked[1]
    yield _link(step, condition, both)


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _pointwise_loss(step: Step, known: Known) -> Iterator[Link]:
    for source in step.operands:
        yield (source, step.out, keeping(source, step.out)) if step["reduction"] else _link(step, source)


@rule("bucketize")
def _bucketize(step: Step, known: Known) -> Iterator[Link]:
    yield _link(step, step["self"])
    yield step["boundaries"], step.out, keeping(step["boundaries"], step.out)


@rule("view_as_real view_as_complex")
def _complex_parts(step: Step, known: Known) -> Iterator[Link]:
    source: Value = step["self"]
    yield source, step.out, mapped(source, [d if d < source.ndim else None for d in range(step.out.ndim)])


# The rules of ops whose every output element is computed from the inputs' elements at its own place.
ELEMENTWISE = {pointwise, _overwrite, _add, _product, _either, _quotient, _add_product, _minimum, _choice}


def is_elementwise_op(name: str) -> bool:
    return RULES[name] in ELEMENTWISE if name in RULES else is_tagged_pointwise(name)
