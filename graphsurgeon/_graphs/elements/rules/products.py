"""Matrix products and attention. A constant zero or a mask cuts them."""

from collections.abc import Iterator

import numpy as np

from graphsurgeon._graphs.elements.relations import Dims, Gate, Groups, Matrix, Relation, Reshape, any_over, compact
from graphsurgeon._graphs.elements.rules.table import (
    Cuts,
    Known,
    Link,
    broadcast,
    is_masking,
    is_zero,
    keeping,
    mapped,
    rule,
    unless,
)
from graphsurgeon._graphs.kernels.cost import ATTENTIONS
from graphsurgeon._graphs.kernels.graph import Step, Value


@rule("mm bmm mv dot vdot addmm baddbmm addbmm addmv addr")
def _matrix_product(step: Step, known: Known) -> Iterator[Link]:
    has_term = step["beta"] is not None
    (a, b), out = step.args[has_term : has_term + 2], step.out
    if step["alpha"] != 0:
        is_outer = step.name == "addr"
        masking = known.where(step["self"], lambda t: is_masking(t * step["beta"])) if has_term else None
        masked = unless(known.if_finite(step, masking, a, b))
        # Vectors are taken as matrices.
        left = a.shape if a.ndim > 1 else (*a.shape, 1) if is_outer else (1, *a.shape)
        right = b.shape if b.ndim > 1 else (1, *b.shape) if is_outer else (*b.shape, 1)
        product = (*left[:-1], right[-1])
        finish: Relation | None = None if product == out.shape else Reshape(product, out.shape)
        if step.name == "addbmm":
            finish = Dims(3, (1, 2))
        for source, shape, other, other_shape, rows in ((a, left, b, right, False), (b, right, a, left, True)):
            zeros = known.if_finite(step, known.where(other, is_zero), source)
            pattern = (
                np.ones((1, 1), bool) if zeros is None else ~Reshape(other.shape, other_shape).forward(zeros[None])[0]
            )
            matrix = Matrix(pattern if rows else pattern.swapaxes(-1, -2), rows, len(product))
            yield source, out, None if shape == source.shape else Reshape(source.shape, shape), matrix, finish, masked
    if has_term and step["beta"] != 0:
        yield step["self"], out, broadcast(step["self"], out.shape)


def mask_of(step: Step) -> Value | None:
    return step["attn_mask"] or step["attn_bias"]


def causal_offset(step: Step) -> int:
    """Where lengths differ, CUDA's flash kernel lines up the last query with the last key, and the others the first."""
    is_flash = step.name == "_scaled_dot_product_flash_attention"
    return step["key"].shape[-2] - step["query"].shape[-2] if is_flash else 0


@rule(ATTENTIONS)
def _attention(step: Step, known: Known) -> Iterator[Link]:
    query, key, value, mask, out = step["query"], step["key"], step["value"], mask_of(step), step.out
    keys = key.shape[-2]
    causal = np.tri(query.shape[-2], keys, causal_offset(step), bool) if step["is_causal"] else None
    causal = known.if_finite(step, causal, query, key, value)
    visible = np.ones((1, 1), bool) if causal is None else causal
    allowed = weighted = visible
    if (masked := known.if_finite(step, known.where(mask, is_masking), query, key, value)) is not None:
        allowed = weighted = visible & ~masked
        # A row that finite numbers mask entirely is a plain mean of its values.
        infinite = known.where(mask, lambda tensor: tensor.isneginf())
        weighted = allowed | (~any_over(allowed, [-1]) & visible & (True if infinite is None else ~infinite))
    scored = allowed & (allowed.sum(-1, keepdims=True) * (keys // allowed.shape[-1]) > 1)  # One key's share is one.
    scored = scored if known.cuts is Cuts.ALL else allowed
    scored, weighted = compact(scored, 0), compact(weighted, 0)
    heads = None if key.shape[1] == query.shape[1] else Groups(1, key.shape[1], (key.shape[1], query.shape[1]))
    rows = Dims(4, (0, 1, 2, None))
    yield value, out, heads, Matrix(weighted, True, 4)
    yield query, out, rows, Gate(any_over(scored, [-1]))
    yield key, out, rows, heads, Matrix(scored, True, 4)
    if mask is not None:
        yield mask, out, broadcast(mask, (*query.shape[:-1], keys)), Gate(scored), rows
    for other in step.outputs[1:]:  # Only backward reads these.
        for source in step.inputs:
            yield source, other, keeping(source, other, [0] if other.shape[:1] == source.shape[:1] != () else [])


@rule("_grouped_mm")
def _grouped_product(step: Step, known: Known) -> Iterator[Link]:
    """Rows follow the left factor and columns the right. The offsets may put any of them in any group."""
    left, right, out = step["self"], step["mat2"], step.out
    known.bounds.add(step)
    groups = [0 if left.ndim == right.ndim == 3 else None] * (out.ndim - 2)
    yield left, out, mapped(left, [*groups, left.ndim - 2, None])
    yield right, out, mapped(right, [*groups, None, right.ndim - 1])
    yield from ((step[name], out, keeping(step[name], out)) for name in ("offs", "bias"))


@rule("_cdist_forward _euclidean_dist")
def _distances(step: Step, known: Known) -> Iterator[Link]:
    out = step.out
    for source, along in ((step["x1"], out.ndim - 2), (step["x2"], out.ndim - 1)):
        batch = [dim if dim >= 0 else None for dim in range(source.ndim - out.ndim, source.ndim - 2)]
        yield (
            source,
            out,
            mapped(source, [*batch, *(source.ndim - 2 if d == along else None for d in range(out.ndim)[-2:])]),
        )
