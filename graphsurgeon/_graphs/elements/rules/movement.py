"""Ops that only move elements: views, joins, padding, and writes through views."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._graphs.elements.relations import (
    Gate,
    Gather,
    Pairs,
    Positions,
    Relation,
    Reshape,
    Reverse,
    Shape,
    Window,
    compact,
    counting,
)
from graphsurgeon._graphs.elements.rules.table import Known, Link, broadcast, dense, dim_of, keeping, mapped, rule
from graphsurgeon._graphs.kernels.graph import (
    HIDDEN,
    OVERLAY,
    RENAME,
    RESHAPES,
    Step,
    Value,
)
from graphsurgeon._graphs.kernels.strides import box_in

PERMUTES = "t transpose permute"
SLICES = "slice select split split_with_sizes unsafe_split unsafe_split_with_sizes unbind"


class NamedArguments(Protocol):
    """A step, or another call of a kernel that gives its arguments by name."""

    name: str

    def __getitem__(self, name: str) -> Any: ...


@rule(RENAME)
def _same(step: Step, known: Known) -> Iterator[Link]:
    yield step.inputs[0], step.out


@rule(HIDDEN)
def _hidden(step: Step, known: Known) -> Iterator[Link]:
    value, reads, _ = step.args
    yield from dense(step, known) if any(read in known.free for read in reads) else [(value, step.out)]


@rule(" ".join(RESHAPES))
def _reshape(step: Step, known: Known) -> Iterator[Link]:
    source, out = step.inputs[0], step.out
    yield from [(source, out, Reshape(source.shape, out.shape))] if source.size == out.size else dense(step, known)


def order_of(step: NamedArguments) -> list[int]:
    """For each dimension of a permutation's result, the input's."""
    ndim = step["self"].ndim
    if step.name == "permute":
        return [dim % ndim for dim in step["dims"]]
    order = list(range(ndim))
    if ndim > 1:
        a, b = (0, 1) if step.name == "t" else (step["dim0"], step["dim1"])
        order[a], order[b] = order[b], order[a]
    return order


@rule(PERMUTES)
def _permute(step: Step, known: Known) -> Iterator[Link]:
    yield step["self"], step.out, mapped(step["self"], order_of(step))


@rule("expand")
def _expand(step: Step, known: Known) -> Iterator[Link]:
    yield step["self"], step.out, broadcast(step["self"], step.out.shape)


def parts_of(step: NamedArguments, shapes: list[Shape]) -> tuple[int, list[slice]]:
    """The dimension along which a step cuts its input, and the part of each output. Those have `shapes`."""
    source = step["self"]
    dim = step["dim"] % source.ndim
    if step.name in ("slice", "slice_scatter"):
        return dim, [slice(*slice(step["start"], step["end"], step["step"]).indices(source.shape[dim]))]
    if step.name in ("select", "select_scatter"):
        start = step["index"] % source.shape[dim]
        return dim, [slice(start, start + 1, 1)]
    return dim, _runs([shape[dim] if len(shape) == source.ndim else 1 for shape in shapes])


def _runs(sizes: list[int]) -> list[slice]:
    return [slice(*ends, 1) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _cut(whole: Shape, box: dict[int, slice], part: Shape) -> list[Relation]:
    shape = tuple(len(range(size)[box.get(dim, slice(None))]) for dim, size in enumerate(whole))
    windows: list[Relation] = [Window(dim, index, whole[dim]) for dim, index in box.items()]
    return windows if shape == part else [*windows, Reshape(shape, part)]


def _pasted(whole: Shape, box: dict[int, slice], part: Shape) -> list[Relation]:
    return [Reverse(relation) for relation in reversed(_cut(whole, box, part))]


def _outside(whole: Shape, box: dict[int, slice]) -> Gate:
    inside = np.ones((1,) * (len(whole) + 1), bool)
    for dim, index in box.items():
        inside = Window(dim, index, whole[dim]).backward(inside)
    return Gate(~inside[0])


@rule(SLICES)
def _slice(step: Step, known: Known) -> Iterator[Link]:
    dim, parts = parts_of(step, [out.shape for out in step.outputs])
    for out, part in zip(step.outputs, parts, strict=True):
        yield step["self"], out, *_cut(step["self"].shape, {dim: part}, out.shape)


@rule("slice_scatter select_scatter")
def _slice_scatter(step: Step, known: Known) -> Iterator[Link]:
    (dim, (part,)), out = parts_of(step, [step["src"].shape]), step.out
    yield step["self"], out, _outside(out.shape, {dim: part})
    yield step["src"], out, *_pasted(out.shape, {dim: part}, step["src"].shape)


@rule("cat stack")
def _join(step: Step, known: Known) -> Iterator[Link]:
    out = step.out
    dim, sources = dim_of(step, out), [source for source in step["tensors"] if source.size]
    parts = _runs([source.shape[dim] if step.name == "cat" else 1 for source in sources])
    for source, part in zip(sources, parts, strict=True):
        yield source, out, *_pasted(out.shape, {dim: part}, source.shape)


@rule("constant_pad_nd")
def _pad(step: Step, known: Known) -> Iterator[Link]:
    source, out, pad = step["self"], step.out, step["pad"]
    relations: list[Relation] = []
    for dim, before, after in zip(reversed(range(out.ndim)), pad[::2], pad[1::2], strict=False):
        start, stop = max(0, -before), source.shape[dim] - max(0, -after)  # Negative padding crops.
        if stop <= start:
            return
        relations.append(Window(dim, slice(start, stop), source.shape[dim]))
        relations.append(Reverse(Window(dim, slice(max(0, before), max(0, before) + stop - start), out.shape[dim])))
    yield source, out, *relations


@rule(OVERLAY)
def _overlay(step: Step, known: Known) -> Iterator[Link]:
    (old, new), out = step.args, step.out
    if new.dtype != out.dtype or new.strides is None or out.strides is None:
        yield from dense(step, known)
    elif not new.size:
        yield old, out
    elif (box := box_in(new.placement, out.placement)) is not None:
        yield old, out, _outside(out.shape, dict(enumerate(box)))
        yield new, out, *_pasted(out.shape, dict(enumerate(box)), new.shape)
    else:
        positions = _positions_in(new, out).numpy()
        valid = compact(np.asarray(positions >= 0), 0)
        coordinates = np.unravel_index(positions.clip(0), new.shape) if new.ndim else ()
        yield old, out, Gate(~valid)
        yield new, out, Gather(new.shape, out.shape, [np.asarray(c) for c in coordinates], valid)


def _positions_in(source: Value, target: Value) -> Tensor:
    """For each element of `target`, the flat position of the element of `source` in the same memory, or -1."""

    def addresses(value: Value) -> Tensor:
        found = torch.tensor(value.offset, device="cpu")
        for size, stride in zip(value.shape, value.strides or (), strict=True):
            found = found[..., None] + torch.arange(size, device="cpu") * stride
        return found

    had, wanted = addresses(source).flatten(), addresses(target)
    table = torch.full((int(torch.cat([had, wanted.flatten(), had.new_zeros(1)]).max()) + 1,), -1, device="cpu")
    table[had] = torch.arange(len(had), device="cpu")
    return table[wanted]


@rule("tril triu")
def _triangle(step: Step, known: Known) -> Iterator[Link]:
    keep = np.tril if step.name == "tril" else np.triu
    yield step["self"], step.out, Gate(keep(np.ones(step.out.shape[-2:], bool), step["diagonal"]))


def _probed(source: Value, target: Value, move: Callable[[Tensor], Tensor]) -> Gather:
    """Where an op takes each element from, found by having it move coordinates. Zero marks what it fills in."""
    labels = [counting(size, dim, source.ndim) + 1.0 for dim, size in enumerate(source.shape)] or [np.ones(())]
    moved = [compact(move(torch.from_numpy(label).expand(source.shape)).numpy(), 0) for label in labels]
    valid = compact(np.asarray(moved[0] > 0), 0)
    coordinates = [np.asarray(label - 1).clip(0).astype(np.intp) for label in moved[: source.ndim]]
    return Gather(source.shape, target.shape, coordinates, None if valid.all() else valid)


@rule(
    "flip rot90 repeat unfold diagonal diag_embed pixel_shuffle pixel_unshuffle im2col "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)
def _move(step: Step, known: Known) -> Iterator[Link]:
    yield step["self"], step.out, _probed(step["self"], step.out, lambda label: step.run(lambda _: label)[0])


def _reordered(dim: int, order: Positions) -> Pairs:
    """These are not probed. An order that happens to move nothing would then seem to do so at any size."""
    return Pairs(dim, order, np.arange(len(order)), (len(order), len(order)))


@rule("roll")
def _roll(step: Step, known: Known) -> Iterator[Link]:
    source = step["self"]
    shape = source.shape if step["dims"] else (source.size,)
    turns = zip(step["dims"] or [0], step["shifts"], strict=True)
    orders = [_reordered(dim % len(shape), np.roll(np.arange(shape[dim]), shift)) for dim, shift in turns]
    yield source, step.out, Reshape(source.shape, shape), *orders, Reshape(shape, source.shape)


@rule("channel_shuffle")
def _shuffle_channels(step: Step, known: Known) -> Iterator[Link]:
    groups = np.arange(step.out.shape[1]).reshape(step["groups"], -1)
    yield step["self"], step.out, _reordered(1, groups.T.ravel())


@rule("_pack_padded_sequence")
def _pack(step: Step, known: Known) -> Iterator[Link]:
    source, lengths = step["input"], known.constant(step["lengths"])
    if lengths is None:
        yield from dense(step, known)
    else:
        yield (
            source,
            step.out,
            _probed(source, step.out, lambda label: step.run(lambda v: label if v is source else lengths)[0]),
        )
        yield from ((step["lengths"], out, keeping(step["lengths"], out)) for out in step.outputs)


@rule("col2im")
def _fold(step: Step, known: Known) -> Iterator[Link]:
    source, options = step["self"], [step[name] for name in ("kernel_size", "dilation", "padding", "stride")]
    yield source, step.out, Reverse(_probed(step.out, source, lambda label: torch.ops.aten.im2col(label, *options)))
