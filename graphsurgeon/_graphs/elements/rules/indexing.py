"""Ops that take or put elements by index. A constant index picks its elements, and any other may pick any."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from graphsurgeon._graphs.elements.relations import (
    Gate,
    Gather,
    Positions,
    Relation,
    Reshape,
    Reverse,
    Shape,
    Window,
    counting,
)
from graphsurgeon._graphs.elements.rules.table import (
    Known,
    Link,
    broadcast,
    dim_of,
    is_nonzero,
    is_zero,
    keeping,
    mapped,
    rule,
    unless,
)
from graphsurgeon._graphs.kernels.graph import Step, Value

_MASKS = (torch.bool, torch.uint8)


class _Selection(NamedTuple):
    """Some elements of a tensor, in a shape of their own."""

    shape: Shape
    gather: Gather
    indices: list[tuple[Value, Relation | None]]  # Each index tensor, and how it reaches the selection.
    is_constant: bool


def _positions(known: Known, index: Value, size: int) -> Positions | None:
    constant = known.constant(index)
    return None if constant is None else np.asarray(constant.cpu().numpy().astype(np.intp) % max(1, size))


def _advanced(source: Value, indices: list[Value | None], known: Known) -> _Selection:
    """As in `source[indices]`."""
    by_dim: dict[int, tuple[Value, Shape, Positions | None]] = {}
    dim = 0
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            for chosen in np.nonzero(index.tensor().cpu().numpy()) if index.ndim else ():
                by_dim[dim] = index, chosen.shape, None if index in known.free else chosen
                dim += 1
            continue
        if index is not None:
            by_dim[dim] = index, index.shape, _positions(known, index, source.shape[dim])
        dim += 1
    common = np.broadcast_shapes(*(shape for _, shape, _ in by_dim.values()))
    others = [dim for dim in range(source.ndim) if dim not in by_dim]
    start = min(by_dim) if by_dim and max(by_dim) - min(by_dim) < len(by_dim) else 0
    shape = (*(source.shape[d] for d in others[:start]), *common, *(source.shape[d] for d in others[start:]))
    after = len(others) - start
    coordinates: list[Positions | None] = [None] * source.ndim
    for place, dim in enumerate(others):
        coordinates[dim] = counting(source.shape[dim], place + len(common) * (place >= start), len(shape))
    reaches = {}
    for dim, (index, _, positions) in by_dim.items():
        coordinates[dim] = None if positions is None else positions.reshape(positions.shape + (1,) * after)
        own = [] if index.dtype in _MASKS else list(range(index.ndim))
        reaches[index] = mapped(index, [*[None] * (len(shape) - after - len(own)), *own, *[None] * after])
    is_constant = not any(index in known.free for index in reaches)
    return _Selection(shape, Gather(source.shape, shape, coordinates), list(reaches.items()), is_constant)


def _elementwise(source: Value, dim: int, index: Value, known: Known) -> _Selection:
    """As in `source.gather(dim, index)`."""
    coordinates: list[Positions | None] = [counting(size, d, index.ndim) for d, size in enumerate(index.shape)] or [
        None
    ]
    coordinates[dim] = _positions(known, index, source.shape[dim] if source.ndim else 1)
    gather = Gather(source.shape, index.shape, coordinates[: source.ndim])
    return _Selection(index.shape, gather, [(index, None)], index not in known.free)


def _selection(step: Step, known: Known) -> _Selection:
    source = step.args[0]
    if step.name != "embedding" and any(i in known.free and i.dtype in _MASKS for i in step["indices"] or ()):
        known.bounds.add(step)  # Any element may come to any place, although their order limits that.
    if step.name == "embedding":
        return _advanced(source, [step["indices"]], known)
    if step["indices"] is not None:
        return _advanced(source, step["indices"], known)
    if step.name.startswith("index_"):
        dim = dim_of(step, source)
        return _advanced(source, [*[None] * dim, step["index"]], known) if source.ndim else _advanced(source, [], known)
    return _elementwise(source, dim_of(step, source), step["index"], known)


@rule("index _unsafe_index index_select embedding gather")
def _take(step: Step, known: Known) -> Iterator[Link]:
    out, selection = step.out, _selection(step, known)
    reshape = None if selection.shape == out.shape else Reshape(selection.shape, out.shape)
    yield step.args[0], out, selection.gather, reshape
    for index, relation in selection.indices:
        yield index, out, relation, reshape


@rule("index_put _index_put_impl index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce")
def _put(step: Step, known: Known) -> Iterator[Link]:
    source, out = step["self"], step.out
    new: Any = next((step[name] for name in ("values", "source", "src", "value") if step[name] is not None), None)
    combines = bool(step["accumulate"] or step["reduce"] or step.name.endswith("_add"))
    given = [index for index in step["indices"] or () if index is not None]
    if len(given) == 1 and given[0].dtype in _MASKS and new.size == 1:  # A `masked_fill`, whose shape is not dynamic.
        yield from _fill_where(step, known, given[0], new, combines)
        return
    selection = _selection(step, known)
    if not all(selection.shape):
        yield source, out
        return
    scatter = Reverse(selection.gather)
    if selection.is_constant and (not combines or step["include_self"] is False):
        yield source, out, Gate(~scatter.forward(np.ones((1,) * (len(selection.shape) + 1), bool))[0])
    else:
        yield source, out
    for index, relation in selection.indices:
        yield index, out, relation, scatter
    if isinstance(new, Value) and step["alpha"] != 0:
        yield new, out, *_fitted(step, new, selection.shape), scatter


def _fitted(step: Step, new: Value, shape: Shape) -> list[Relation | None]:
    if step.name.startswith("scatter") and new.ndim == len(shape):  # Its `src` may be larger than its index.
        return [Window(dim, slice(size), new.shape[dim]) for dim, size in enumerate(shape)]
    if new.size == np.prod(shape):
        return [Reshape(new.shape, shape)]
    return [broadcast(new, shape)]


def _fill_where(step: Step, known: Known, mask: Value, new: Value, combines: bool) -> Iterator[Link]:
    out, start = step.out, step["indices"].index(mask)
    trailing = (1,) * (out.ndim - start - mask.ndim)
    on, off = (known.where(mask, test) for test in (is_nonzero, is_zero))
    yield step["self"], out, None if combines or on is None else unless(on.reshape(on.shape + trailing))
    yield new, out, keeping(new, out), None if off is None else unless(off.reshape(off.shape + trailing))
    yield mask, out, mapped(mask, [*[None] * start, *range(mask.ndim), *[None] * len(trailing)])


@rule("nll_loss_forward nll_loss2d_forward")
def _negative_log_likelihood(step: Step, known: Known) -> Iterator[Link]:
    scores, target, weight = step["self"], step["target"], step["weight"]
    out, total = step.outputs[:2]
    classes, constant = min(1, scores.ndim - 1), known.constant(target)
    chosen = None if constant is None else constant.cpu().numpy()
    valid = None if chosen is None else np.asarray(chosen != step["ignore_index"])
    picked = None if chosen is None else np.asarray(chosen * valid)
    coordinates: list[Positions | None] = [counting(size, dim, target.ndim) for dim, size in enumerate(target.shape)]
    coordinates = [*coordinates[:classes], picked, *coordinates[classes:]][: scores.ndim]
    reduce = None if out.shape == target.shape else keeping(target, out)
    yield scores, out, Gather(scores.shape, target.shape, coordinates, valid), reduce
    yield target, out, reduce
    yield target, total, keeping(target, total)
    if weight is not None:
        weights = Gather(weight.shape, target.shape, [picked], valid)
        yield weight, out, weights, reduce
        yield weight, total, weights, keeping(target, total)
