"""Which slices of which values have to go together. It follows the element rules, and so knows no layer types."""

from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._edit.surgery.cuts import Cut
from graphsurgeon._graphs.elements.analysis import Analysis, Edge, everything
from graphsurgeon._graphs.elements.relations import Mask, along, any_over
from graphsurgeon._graphs.elements.rules.table import Cuts
from graphsurgeon._graphs.kernels.cost import ATTENTIONS, Cost, count_flops
from graphsurgeon._graphs.kernels.graph import RESHAPES, KernelGraph, Step, Value, substituted

Axis = tuple[Value, int]
WITHIN_GROUPS = -1  # In place of a dimension: the input channels of a grouped convolution's weight, group by group.
_REGROUPS = RESHAPES | {"pixel_shuffle", "pixel_unshuffle"}


def summed_axes(step: Step) -> list[Axis]:
    """The dimensions that a kernel sums a product over. A slice can go from all of them, as if it were zero."""
    if step.name in ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv"):
        left, right = step.args[-2:]
        return [(left, left.ndim - 1), (right, max(0, right.ndim - 2))]
    if step.name == "convolution" and step["groups"] == 1:
        return [(step["input"], 1), (step["weight"], int(not step["transposed"]))]
    if step.name in ATTENTIONS.split():
        return [(step["query"], 3), (step["key"], 3)]
    if step.name == "sum" and step["dim"] and len(step["dim"]) == 1 and step["self"].ndim:
        return [(step["self"], step["dim"][0] % step["self"].ndim)]
    return []


def _is_grouped(step: Step) -> bool:
    return step.name == "convolution" and 1 < step["groups"] < step["input"].shape[1] and not step["transposed"]


class Coupling:
    """Spreads the removal of slices through a graph."""

    def __init__(self, graph: KernelGraph) -> None:
        self._graph, self._grouped = graph, list(filter(_is_grouped, graph.steps))
        sources = {value for step in graph.steps for value in step.inputs if value.step is None}
        self._edges = Analysis(graph, sources, cuts=Cuts.CHOICES).edges
        self._steps: dict[Value, list[Step]] = defaultdict(list)
        for step in graph.steps:
            for value in dict.fromkeys((*step.inputs, *step.outputs)):
                self._steps[value].append(step)
        self.reset(0)

    def reset(self, choice: int, evenly: bool = False) -> None:
        """Where a reshape parts a dimension, `choice` says which part shrinks. The first removes whole heads.

        The parts of a `chunk` have to stay equal. `evenly` keeps those of a `split` by one size equal too.
        """
        self.gone: dict[Axis, Mask] = {}
        self.blockers: list[Step] = []  # Those that mix the slices that go with those that stay.
        self.within_groups: dict[Value, Mask] = {}  # For a grouped convolution's weight: its input channels that go.
        self.choices = 1  # How many values of `choice` make a difference.
        self._choice, self._evenly = choice, evenly
        self._queue: deque[Axis] = deque()

    def remove(self, chosen: Iterable[tuple[Axis, Mask]]) -> None:
        for axis, slices in chosen:
            self._mark(axis, slices)
        while self._queue:
            while self._queue:
                axis = self._queue.popleft()
                for step in self._steps[axis[0]]:
                    self._through(step, axis)
            for step in self._grouped:
                if (step["input"], 1) in self.gone or (step.out, 1) in self.gone:
                    self._balance(step)

    def _mark(self, axis: Axis, slices: Mask) -> None:
        old = self.gone.get(axis)
        if (slices if old is None else slices & ~old).any():
            self.gone[axis] = slices if old is None else slices | old
            self._queue.append(axis)

    def _through(self, step: Step, axis: Axis) -> None:
        (value, dim), slices, summed = axis, self.gone[axis], summed_axes(step)
        if axis in summed:
            for other in summed:
                self._mark(other, slices)
        is_even = step.origin.name == "chunk" or (self._evenly and step.name == "split")
        if is_even and len(step.outputs) > 1 and value in step.outputs:
            for part in (part for part in step.outputs if part.shape == value.shape):
                self._mark((part, dim), slices)
        mask = along(slices[None], dim, value.ndim)
        for edge in self._edges[step]:
            if _is_grouped(step) and edge.source is step["input"] and dim == 1:
                continue
            if edge.source is value and axis not in summed:
                self._cross(step, edge, axis, edge.target, edge.forward(mask), edge.forward(everything(value)))
            if edge.target is value:
                self._cross(step, edge, axis, edge.source, edge.backward(mask), edge.backward(everything(value)))

    def _cross(self, step: Step, edge: Edge, axis: Axis, other: Value, reached: Mask, region: Mask) -> None:
        """The slices reach these elements of `other`, of the `region` that the whole value reaches."""
        if not reached.any():
            return
        rest = [[each for each in range(1, reached.ndim) if each != dim + 1] for dim in range(other.ndim)]
        slabs = {dim: any_over(reached, axes) for dim, axes in enumerate(rest)}
        slabs = {dim: slab for dim, slab in slabs.items() if (slab != any_over(region, rest[dim])).any()}
        exact = [dim for dim, slab in slabs.items() if ((slab & region) == reached).all()]
        if exact or (slabs and step.name in _REGROUPS):
            dims = exact or list(slabs)
            dim, self.choices = dims[min(self._choice, len(dims) - 1)], max(self.choices, len(dims))
            self._mark((other, dim), np.broadcast_to(slabs[dim].ravel(), other.shape[dim]))
        elif step.name == "cat" and other is edge.source:  # All of one part goes.
            self.blockers.append(step)
        elif edge.source.shape == edge.target.shape and not summed_axes(step) and not _is_grouped(step):
            self._mark((other, axis[1]), self.gone[axis])  # As in a layer norm.
            self.blockers.append(step)
        elif other is edge.target and (edge.target is step.out or len(self._steps[other]) > 1):
            self.blockers.append(step)

    def _balance(self, step: Step) -> None:
        """Each group has to lose as many channels as the others, unless whole groups go."""
        axes, groups = [(step["input"], 1), (step.out, 1)], step["groups"]
        sides = [self.gone.get(axis, np.zeros(axis[0].shape[1], bool)).reshape(groups, -1) for axis in axes]
        whole = np.asarray(sides[0].all(1) | sides[1].all(1))
        for axis, side in zip(axes, sides, strict=True):
            rest = side[~whole]
            even = side if len(set(rest.sum(1))) <= 1 else side | rest.any(0)
            self._mark(axis, (even | whole[:, None]).ravel())
        if axes[0] in self.gone:
            self.within_groups[step["weight"]] = self.gone[axes[0]].reshape(groups, -1)

    def cut(self, value: Value) -> Cut:
        columns = []
        if (channels := self.within_groups.get(value)) is not None:
            count = max((~channels).sum(1))
            columns = [np.flatnonzero(~row).tolist() if not row.all() else list(range(count)) for row in channels]
        gone = [np.flatnonzero(self.gone.get((value, dim), ())).tolist() for dim in range(value.ndim)]
        return Cut(list(value.shape), gone, columns)

    def kept(self, value: Value, tensor: Tensor) -> Tensor:
        """`tensor`, which is like `value`, without the slices that go."""
        return self.cut(value)(tensor) if self.shrinks(value) else tensor

    def shape(self, value: Value) -> torch.Size:
        sizes = [self.size(value, dim) for dim in range(value.ndim)]
        if (channels := self.within_groups.get(value)) is not None:
            sizes[1] = int(max((~channels).sum(1)))
        return torch.Size(sizes)

    def flops_saved(self) -> int:
        saved = 0
        for step in self._graph.steps:
            if step.facts is not None and step.flops and any(map(self.shrinks, step.inputs)):
                args, result = (substituted(each, self.shape) for each in (list(step.args), step.result))
                kwargs = {name: substituted(each, self.shape) for name, each in step.kwargs.items()}
                saved += step.flops - count_flops([Cost(step.facts.op.overloadpacket, args, kwargs, result)])
        return saved

    def size(self, value: Value, dim: int) -> int:
        slices = self.gone.get((value, dim))
        return value.shape[dim] if slices is None else int((~slices).sum())

    def shrinks(self, value: Value) -> bool:
        return value in self.within_groups or any((value, dim) in self.gone for dim in range(value.ndim))

    def expected(self, wanted: Iterable[Value]) -> dict[Value, Tensor]:
        """These values if the slices that go are cut off from their readers.

        Those behind a random draw are left out, since a smaller tensor draws other numbers.
        """
        made: dict[Value, Tensor] = {}
        unknown: set[Value] = set()
        has_shifted = False
        for step in self._graph.steps:
            has_shifted = has_shifted or (step.draws and any(map(self.shrinks, step.outputs)))
            if (step.draws and has_shifted) or not unknown.isdisjoint(step.inputs):
                unknown.update(step.outputs)
                continue
            axes = [(step["input"], 1)] if _is_grouped(step) else summed_axes(step)[:1]
            given = {value: made[value] if value in made else value.tensor() for value in step.inputs}
            for value, dim in (axis for axis in axes if axis in self.gone):
                index = torch.from_numpy(np.flatnonzero(self.gone[value, dim])).to(value.device)
                given[value] = given[value].index_fill(dim, index, 0)
            if any(value in made or self.shrinks(value) for value in given):
                if step.draws:
                    unknown.update(step.outputs)
                else:
                    made.update(zip(step.outputs, step.run(given.__getitem__), strict=True))
        return {v: self.kept(v, made[v] if v in made else v.tensor()) for v in wanted if v not in unknown}
