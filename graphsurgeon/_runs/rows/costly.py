"""Row rules for the ops that hold nearly all the work: matrix products, attention and convolutions."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graphsurgeon._graphs.elements.relations import any_over
from graphsurgeon._graphs.elements.rules import products, windows
from graphsurgeon._graphs.kernels.cost import ATTENTIONS
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._runs.rows.differences import Flat, RowSet, beside, picked
from graphsurgeon._runs.rows.row_rules import by_rows, row_rule
from graphsurgeon._runs.rows.variants import Variants

_SPARSE_SHARE = 0.6  # Above this share of the pixels, a convolution's own kernel is quicker than gathering windows.
_WINDOW_ELEMENTS = 2**20  # Gathered at once, so that they stay in the cache.


@row_rule("mm addmm")
def _matrix_product(variants: Variants, step: Step, outs: list[Value]) -> bool:
    """Only the needed columns, if those are few, as they are when the result reads some logits."""
    (left, right), term, out = step.args[-2:], step.args[0] if step.name == "addmm" else None, step.out
    columns = np.flatnonzero(any_over(variants.needed[out], [1]))
    is_narrow = variants.needed[out].shape[2] > 1 and len(columns) <= out.shape[1] // 2
    has_rows = term is not None and term.ndim == 2 and term.shape[0] > 1
    if not is_narrow or has_rows or right in variants or term in variants or right is term:
        return by_rows(variants, step, outs)
    rows = variants.wanted(outs, [0])
    if (step, id(variants.needed)) not in variants.tables:
        wide = [value for value in (right, term) if value is not None and value.shape[-1:] == out.shape[-1:]]
        variants.tables[step, id(variants.needed)] = {value: picked(value.tensor(), columns, -1) for value in wide}
    operands = {**variants.tables[step, id(variants.needed)], left: variants.take(left, rows)[:, 0]}
    (found,) = step.run(lambda value: operands[value] if value in operands else value.tensor())
    variants.spend(step, found.numel())
    result = variants.take(out, rows)
    result = result.index_copy(2, beside(found, columns), found[:, None])
    variants.put(out, rows, result)
    return True


def _blocks(variants: Variants, out: Value, dim: int) -> tuple[RowSet, Flat, Callable[[Value], RowSet]]:
    """The wanted entries along dimension 0, the positions along `dim` that any of them wants, and their product."""
    batch = variants.wanted([out], [0])
    used = np.broadcast_to(variants.table(out, [dim]).any(0).ravel(), out.shape[dim])
    positions, (which, places) = np.flatnonzero(used), batch.places()

    def product(value: Value) -> RowSet:
        grid = {0: places.get(0, which * 0)[:, None], dim: positions}
        return RowSet.at(value.shape, np.broadcast_to(which[:, None], (len(which), len(positions))), grid)

    return batch, positions, product


@row_rule("bmm")
def _batched_product(variants: Variants, step: Step, outs: list[Value]) -> bool:
    (left, right), (batch, positions, product) = step.args, _blocks(variants, step.out, 1)
    if len(batch.flat):
        rows = variants.take(left, product(left)).reshape(len(batch.flat), len(positions), -1)
        result = torch.bmm(rows, variants.take(right, batch)[:, 0])
        variants.spend(step, result.numel())
        variants.put(step.out, product(step.out), result.view(-1, 1, 1, result.shape[-1]))
    return True


@row_rule(ATTENTIONS)
def _attention(variants: Variants, step: Step, outs: list[Value]) -> bool:
    """Only the wanted queries, against keys and values that are the recorded ones except where they changed."""
    query, mask, out = step["query"], products.mask_of(step), step.out
    if outs != [out] or (mask in variants and mask is not None and mask.ndim < 4):
        return False
    batch, positions, product = _blocks(variants, out, 2)
    if not len(batch.flat):
        return True
    queries = variants.take(query, product(query)).reshape(len(batch.flat), len(positions), *query.shape[1::2])
    keys, values = (variants.take(step[name], batch)[:, 0] for name in ("key", "value"))
    bias, is_causal = None if mask is None else mask.tensor(), bool(step["is_causal"])
    if mask is not None and mask.ndim == 4 and (mask in variants or mask.shape[0] > 1):
        which, places = batch.places()
        bias = variants.take(mask, RowSet.at(mask.shape, which, places))[:, 0]
    if bias is not None and bias.shape[-2] > 1:
        bias = picked(bias, positions, -2)
    offset = products.causal_offset(step)
    if is_causal and (bias is not None or offset or len(positions) < out.shape[2]):
        later = beside(keys, positions[:, None] + offset < np.arange(keys.shape[2]))
        bias, is_causal = torch.where(later, -torch.inf, keys.new_zeros(()) if bias is None else bias), False
    grouped = keys.shape[1] != query.shape[1]
    result = F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, bias, is_causal=is_causal, scale=step["scale"], enable_gqa=grouped
    )
    variants.spend(step, result.numel())
    variants.put(out, product(out), result.transpose(1, 2).reshape(-1, 1, out.shape[1], 1, out.shape[3]))
    return True


def _by_window(variants: Variants, step: Step, fill: float, combine: Callable[[Tensor], Tensor]) -> bool:
    """For each wanted pixel, gather its window as (taps, channels) and combine that. Declines if most are wanted."""
    source, out = step.inputs[0], step.out
    spatial = range(2, out.ndim)
    if len(spatial) != windows.spatial_dims(step):
        return False
    rows, images = variants.wanted([out], [0, *spatial]), variants.wanted([out], [0])
    if not 0 < len(rows.flat) <= _SPARSE_SHARE * len(images.flat) * math.prod(out.shape[2:]):
        return False
    (which, places), window = rows.places(), windows.window_of(step)
    taps = np.indices([size for size, *_ in window]).reshape(len(window), 1, -1)
    read = {0: places.get(0, which * 0)[:, None]}
    inside = np.ones((len(which), taps.shape[-1]), bool)
    for dim, offsets, (_, stride, padding, dilation) in zip(spatial, taps, window, strict=True):
        read[dim] = places.get(dim, which * 0)[:, None] * stride - padding + offsets * dilation
        inside &= (read[dim] >= 0) & (read[dim] < source.shape[dim])
    pixels = RowSet.at(source.shape, np.broadcast_to(which[:, None], inside.shape), read)
    used = np.zeros(variants.count * math.prod(pixels.sizes) + 1, bool)
    flat = np.where(inside.ravel(), pixels.flat, len(used) - 1)  # The last row of the table is the padding.
    used[flat] = True
    distinct = np.flatnonzero(used[:-1])
    order = np.empty(len(used), np.intp)
    order[distinct], order[-1] = np.arange(len(distinct)), len(distinct)
    table = variants.take(source, pixels._replace(flat=distinct)).reshape(len(distinct), source.shape[1])
    table = torch.cat([table, table.new_full((1, source.shape[1]), fill)])
    index = beside(table, order[flat]).view(inside.shape)
    blocks = index.split(
        max(256, _WINDOW_ELEMENTS // (inside.shape[1] * source.shape[1])) if table.is_cpu else len(index)
    )
    result = torch.cat([combine(table.index_select(0, block.flatten()).view(*block.shape, -1)) for block in blocks])
    variants.spend(step, result.numel())
    variants.put(out, rows, result.view(rows.shape_of(out.shape)))
    return True


@row_rule("convolution")
def _convolution(variants: Variants, step: Step, outs: list[Value]) -> bool:
    weight, bias = step["weight"], step["bias"]

    def combine(gathered: Tensor) -> Tensor:
        if (weight, "taps") not in variants.tables:
            variants.tables[weight, "taps"] = weight.tensor().movedim(1, -1).flatten(1)
        return F.linear(gathered.flatten(1), variants.tables[weight, "taps"], bias and bias.tensor())

    is_plain = step["groups"] == 1 and not (step["transposed"] or weight in variants or bias in variants)
    return (is_plain and _by_window(variants, step, 0, combine)) or by_rows(variants, step, outs)


@row_rule("max_pool2d_with_indices max_pool3d_with_indices max_pool2d")
def _max_pool(variants: Variants, step: Step, outs: list[Value]) -> bool:
    is_plain = outs == [step.out] and step.out.dtype.is_floating_point
    return (is_plain and _by_window(variants, step, -math.inf, lambda t: t.amax(1))) or by_rows(variants, step, outs)
