"""How ops are computed on rows. Most follow their element rule, by `by_rows`. If a rule declines, `whole` serves."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._graphs.elements.alongside import lined_up
from graphsurgeon._graphs.elements.relations import blocks_of
from graphsurgeon._graphs.elements.rules import movement
from graphsurgeon._graphs.kernels.graph import HIDDEN, RENAME, RESHAPES, Step, Value
from graphsurgeon._runs.rows.differences import RowSet, picked
from graphsurgeon._runs.rows.variants import Variants

# It puts the patches of the given outputs, and returns whether it could.
RowRule = Callable[[Variants, Step, list[Value]], bool]
ROW_RULES: dict[str, RowRule] = {}
_SMALL = 2048  # So many elements are gathered one by one in the time that a call for one variant takes.


def row_rule(*names: str) -> Callable[[RowRule], RowRule]:
    def register(function: RowRule) -> RowRule:
        ROW_RULES.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return register


@row_rule(RENAME, "clone")
def _same(variants: Variants, step: Step, outs: list[Value]) -> bool:
    if step.inputs[0].is_lazy != step.out.is_lazy:  # The clone of a lazy conjugate has elements of its own.
        return elementwise(variants, step, outs)
    variants[step.out] = variants[step.inputs[0]]
    return True


@row_rule(HIDDEN)
def _hidden(variants: Variants, step: Step, outs: list[Value]) -> bool:
    value, reads, inputs = step.args
    if any(read in variants for read in reads):
        variants.failed.update(*map(variants.variants, (*reads, *inputs)))
    if value in variants:
        variants[step.out] = variants[value]
    return True


@row_rule(*RESHAPES)
def _reshape(variants: Variants, step: Step, outs: list[Value]) -> bool:
    source, out = step.inputs[0], step.out
    if source.dtype != out.dtype:
        return False
    rows = variants[source].rows
    # Dimensions that merge or part belong to the rows' position together, or not at all.
    blocks = [(old, new) for old, new in blocks_of(source.shape, out.shape) if any([dim in rows.dims for dim in old])]
    if blocks and blocks[-1][0].stop == source.ndim and len(blocks[-1][0]) > 1:
        blocks.pop()
    dims = [dim for old, _ in blocks for dim in old if source.shape[dim] > 1]
    if tuple(dims) != rows.dims:
        which, places = rows.places()
        rows = RowSet.at(source.shape, which, {dim: places[dim] for dim in dims if dim in places})
        rows = rows._replace(flat=np.unique(rows.flat))
        if more := [dim for dim in dims if dim not in places]:
            rows = rows.split(source.shape, more)
    values = variants.take(source, rows)
    kept = tuple(dim for _, new in blocks for dim in new if out.shape[dim] > 1)
    rows = RowSet(kept, tuple(out.shape[dim] for dim in kept), rows.flat)
    variants.put(out, rows, values.reshape(rows.shape_of(out.shape)))
    return True


@row_rule(movement.PERMUTES)
def _permute(variants: Variants, step: Step, outs: list[Value]) -> bool:
    (rows, values), order = variants[step["self"]], movement.order_of(step)
    which, places = rows.places()
    rows = RowSet.at(step.out.shape, which, {order.index(dim): place for dim, place in places.items()})
    variants.put(step.out, rows, values.permute(0, *[dim + 1 for dim in order]))
    return True


@row_rule("expand")
def _expand(variants: Variants, step: Step, outs: list[Value]) -> bool:
    (rows, values), extra = variants[step["self"]], step.out.ndim - step["self"].ndim
    rows = rows._replace(dims=tuple(dim + extra for dim in rows.dims))
    variants.put(step.out, rows, _padded(values, extra).expand(rows.shape_of(step.out.shape)))
    return True


def _padded(values: Tensor, extra: int) -> Tensor:
    return values[(slice(None), *[None] * extra)] if extra else values


@row_rule(movement.SLICES)
def _slice(variants: Variants, step: Step, outs: list[Value]) -> bool:
    source, (dim, parts) = step["self"], movement.parts_of(step, [out.shape for out in step.outputs])
    rows, values = variants[source]
    for out, part in zip(step.outputs, parts, strict=True):
        if out not in outs:
            continue
        (which, places), drops = rows.places(), out.ndim < source.ndim
        if dim in rows.dims:
            place, rest = np.divmod(places[dim] - part.start, part.step)
            kept = np.flatnonzero((place >= 0) & (rest == 0) & (places[dim] < part.stop))
            which, places = which[kept], {d: each[kept] for d, each in (places | {dim: place}).items()}
            taken = picked(values, kept)
        else:
            taken = values[(*[slice(None)] * (dim + 1), part)]
        if drops:
            taken, places = taken.squeeze(dim + 1), {d - (d > dim): each for d, each in places.items() if d != dim}
        variants.put(out, RowSet.at(out.shape, which, places), taken)
    return True


def _projected(rows: RowSet, source: Value, dims: Mapping[int, int]) -> RowSet:
    """The source's rows behind these of the result, where `dims` maps the result's dimensions to the source's."""
    own = tuple(dims.get(dim) for dim in rows.dims)
    if all([dim is not None and source.shape[dim] > 1 for dim in own]) and list(own) == sorted(own):  # type: ignore[type-var]
        return RowSet(own, rows.sizes, rows.flat)  # type: ignore[arg-type]
    which, places = rows.places()
    return RowSet.at(source.shape, which, {dims[dim]: place for dim, place in places.items() if dim in dims})


def _rows_for(variants: Variants, outs: list[Value], parallel: Iterable[int], maps: Mapping[Value, Any]) -> set[int]:
    dims = set(variants.varying(outs[0]))
    for source, mapping in maps.items():
        if source in variants:
            dims.update([dim for dim, own in mapping.items() if own in variants[source].rows.dims])
    return dims.intersection(parallel)


def elementwise(variants: Variants, step: Step, outs: list[Value]) -> bool:
    out = step.out
    if any(each.shape != out.shape for each in outs) or (step.name == "fill" and step.args[1] in variants):
        return False
    if len({source.dtype for source in step.inputs}) > 1 and any(not s.ndim and s in variants for s in step.inputs):
        return False  # A batch of scalars would be promoted as a tensor is.
    maps = {
        source: dict(zip(range(out.ndim - source.ndim, out.ndim), range(source.ndim), strict=True))
        for source in step.inputs
    }
    rows = variants.wanted(outs, _rows_for(variants, outs, range(out.ndim), maps))
    if not len(rows.flat):
        return True
    operands = {}
    for source, mapping in maps.items():
        own = _projected(rows, source, mapping)
        is_taken = source in variants or own.dims
        operands[source] = _padded(variants.take(source, own), out.ndim - source.ndim) if is_taken else source.tensor()
    assert step.facts is not None
    if step.facts.writes or step.name in ("copy", "fill"):
        written = step["out"] or step.args[0]
        operands[written] = operands[written].expand(rows.shape_of(out.shape))
    results = step.run(operands.__getitem__, **({"memory_format": None} if step["memory_format"] else {}))
    pairs = zip(step.outputs, results, strict=False)
    return _put_results(variants, outs, rows, {v: r.expand(rows.shape_of(out.shape)) for v, r in pairs if v in outs})


def _put_results(variants: Variants, outs: list[Value], rows: RowSet, made: dict[Value, Tensor]) -> bool:
    if any([made[out].dtype != out.dtype or list(made[out].shape) != rows.shape_of(out.shape) for out in outs]):
        return False
    for out in outs:
        variants.put(out, rows, made[out])
    return True


def _apart(variants: Variants, step: Step) -> dict[Value, dict[int, int]]:
    """The inputs that run along the dimensions which the op treats apart, with their own dimension for each."""
    if step not in variants.tables:
        apart = lined_up(copy.copy(step))
        sources = next(iter(apart.values()), {}).keys()  # A norm's weights make its channels another kind of row.
        dims = [dim for dim, own in apart.items() if own.keys() == sources]
        variants.tables[step] = {source: {dim: apart[dim][source] for dim in dims} for source in sources}
    return variants.tables[step]


def by_rows(variants: Variants, step: Step, outs: list[Value]) -> bool:
    """Call the op itself, with all rows stacked along one of the dimensions that it treats apart."""
    out, maps = step.out, {} if step.facts is None else _apart(variants, step)
    if not maps or any([source in variants and source not in maps for source in step.inputs]):
        return False
    if any([each.ndim != out.ndim for each in outs]):
        return False
    parallel = list(next(iter(maps.values())))
    dims = _rows_for(variants, outs, parallel, maps)
    axis = next((dim for dim in parallel if dim in dims or out.shape[dim] == 1), parallel[0])
    are_columns = any([0 < own[axis] == source.ndim - 1 and source.size > _SMALL for source, own in maps.items()])
    if are_columns and axis == out.ndim - 1 and axis not in dims:  # That saves no work, and gathers single elements.
        return False
    rows = variants.wanted(outs, {*dims, axis})
    if not len(rows.flat):
        return True
    operands = {
        source: variants.take(source, _projected(rows, source, mapping)).transpose(0, mapping[axis] + 1)[0]
        for source, mapping in maps.items()
    }
    counted = {"N": len(rows.flat)} if step["N"] else {}
    if counted:  # Group norm repeats the batch size, and takes no tensor with gaps.
        operands = {source: tensor.contiguous() for source, tensor in operands.items()}
    results = step.run(lambda v: operands[v] if v in operands else v.tensor(), **counted)
    variants.spend(step, results[0].numel())
    pairs = zip(step.outputs, results, strict=False)
    return _put_results(variants, outs, rows, {v: r[None].transpose(0, axis + 1) for v, r in pairs if v in outs})


def whole(variants: Variants, step: Step, outs: list[Value]) -> None:
    """The step for each variant in turn."""
    chosen = set().union(*map(variants.variants, step.inputs)) - variants.failed
    if not step.has_dynamic_shape:
        chosen.intersection_update(np.concatenate([variants.wanted([out], ()).flat for out in outs]).tolist())
    made = {}
    for variant in sorted(chosen):
        operands = {source: variants.whole(source, variant) for source in step.inputs}
        try:
            results = step.run(lambda v, given=operands: v.tensor() if given[v] is None else given[v])  # type: ignore[misc]
        except (RuntimeError, IndexError):  # The rerun will raise it, with the user's line.
            results = []
        if [tuple(result.shape) for result in results] == [out.shape for out in step.outputs]:
            made[variant] = dict(zip(step.outputs, results, strict=True))
            variants.spend(step, math.prod(step.out.shape))
        else:
            variants.failed.add(variant)
    for out in outs if made else ():
        variants.put(out, RowSet((), (), np.array(list(made))), torch.stack([each[out] for each in made.values()]))
