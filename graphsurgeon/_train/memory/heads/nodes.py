"""Put-off work as a graph, any rows of which can be computed alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._graphs.kernels.strides import Placement
from graphsurgeon._train.memory.heads.sources import ReadTensor

Shape = tuple[int, ...]


def place_of(tensor: Tensor) -> Placement:
    return Placement(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def in_order(shape: Sequence[int]) -> Placement:
    return Placement(tuple(shape), tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))]), 0)


def is_all_of(place: Placement, count: int) -> bool:
    """Whether it shows that many elements from the start, in order."""
    steps = zip(place.shape, place.strides, in_order(place.shape).strides, strict=True)
    return all([n == 1 or a == b for n, a, b in steps]) and not place.offset and math.prod(place.shape) == count


def shown(place: Placement, data: Tensor) -> Tensor:
    if is_all_of(place, data.numel()):
        return data.reshape(place.shape)
    data = data.contiguous()
    return data.as_strided(place.shape, place.strides, data.storage_offset() + place.offset)


@dataclass(eq=False)
class RowNode:
    """One result of a kernel, in contiguous memory."""

    run: Callable[[list[Tensor]], Tensor]
    inputs: list[Any]  # `RowPart` and `PlainOperand`; and `Part`, where it is not by rows.
    count: int  # Of its rows. Zero if it is not computed by rows, but at once from small values.
    width: int  # The elements in a row.
    dtype: torch.dtype
    saves_inputs: bool = True  # Whether autograd may.
    is_product: bool = False  # Whether it multiplies its last two inputs, and at most adds a bias.
    is_log_softmax: bool = False  # Over the whole of each row.
    run_once: Callable[[list[Tensor]], Tensor] | None = None  # A leaner `run`, for one backward pass of first order.


@dataclass(eq=False)
class RowPart:
    """Some rows of a node, or the same part of each."""

    node: RowNode
    index: Any  # Their numbers, in an array that has the shape of the tensor's leading dimensions.
    tail: Placement  # Within a row.
    is_tracked: bool  # Whether gradients flow back through it.

    @staticmethod
    def at(node: RowNode, place: Placement, is_tracked: bool) -> RowPart | None:
        """None if the tensor's leading dimensions do not pick whole rows."""
        (shape, strides, offset), width = place, node.width
        if not node.count or 0 in shape:
            return None
        lead = max([dim + 1 for dim, size in enumerate(shape) if size > 1 and strides[dim] >= width], default=0)
        tail = Placement(shape[lead:], strides[lead:], offset % width)
        if tail.end > width or any([shape[dim] > 1 and strides[dim] % width for dim in range(lead)]):
            return None
        index = np.array(offset // width)
        for dim in range(lead):
            index = index[..., None] + np.arange(shape[dim]) * (strides[dim] // width)
        return RowPart(node, index, tail, is_tracked)


@dataclass(eq=False)
class Part:
    """A small value: a view of a node, or without a place the sum of all elements of some rows."""

    rows: RowPart
    place: Placement | None


@dataclass(eq=False)
class PlainOperand:
    """An ordinary operand."""

    source: Any  # A `ReadTensor`, or its position once it is `parted`.
    lead: Shape = ()  # If it varies from row to row: the leading dimensions that it is broadcast to.
    missing: int = 0  # How many of those it lacks.


def parted(rows: RowPart) -> tuple[RowPart, list[ReadTensor]]:
    """A copy that holds no tensors, and the sources that it leaves out."""
    sources: list[ReadTensor] = []
    return _parted(rows, sources, {}), sources


def _parted(each: Any, sources: list[ReadTensor], copies: dict[RowNode, RowNode]) -> Any:
    if type(each) is PlainOperand:
        sources.append(each.source)
        return replace(each, source=len(sources) - 1)
    if (node := each.node) not in copies:
        copies[node] = replace(node, inputs=[_parted(operand, sources, copies) for operand in node.inputs])
    return replace(each, node=copies[node])


def upstream(node: RowNode, seen: set[RowNode]) -> Iterator[RowNode]:
    if node not in seen:
        seen.add(node)
        yield node
        for each in node.inputs:
            if type(each) is not PlainOperand:
                yield from upstream((each.rows if type(each) is Part else each).node, seen)


def as_it_is(node: RowNode, operands: list[Tensor]) -> Tensor:
    return node.run(operands)


def computed(
    rows: RowPart, chosen: Any, tensors: list[Tensor], known: dict[Any, Tensor], run: Any = as_it_is
) -> Tensor:
    """The `chosen` ones of some `parted` rows. They lie along the last leading dimension; the others have size 1."""
    node, numbers, tail = rows.node, rows.index.reshape(-1)[chosen], rows.tail
    if (data := known.get(key := (node, numbers.tobytes()))) is None:
        operands = [
            _given(each, tensors[each.source], numbers)
            if type(each) is PlainOperand
            else computed(each, numbers, tensors, known, run)
            for each in node.inputs
        ]
        data = known[key] = run(node, operands)
    lead = (*[1] * (rows.index.ndim - 1), len(numbers))
    place = Placement((*lead, *tail.shape), (*[node.width] * len(lead), *tail.strides), tail.offset)
    return shown(place, data if rows.is_tracked else data.detach())


def _given(given: PlainOperand, tensor: Tensor, numbers: Any) -> Tensor:
    if not (lead := given.lead):
        return tensor
    tail = tensor.shape[len(lead) - given.missing :]
    index = tuple([torch.as_tensor(each, device=tensor.device) for each in np.unravel_index(numbers, lead)])
    return tensor.expand(*lead, *tail)[index].reshape(*[1] * (len(lead) - 1), len(numbers), *tail)
