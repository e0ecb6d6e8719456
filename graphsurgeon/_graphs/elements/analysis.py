"""Carry masks through a graph, forward and backward."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from graphsurgeon._graphs.elements.relations import Mask, Relation, union
from graphsurgeon._graphs.elements.rules.pointwise import is_tagged_pointwise, pointwise
from graphsurgeon._graphs.elements.rules.table import RULES, Cuts, ElementRule, Known, Link, dense, keeping
from graphsurgeon._graphs.kernels.graph import KernelGraph, Step, Value

Masks = dict[Value, Mask]  # A value with no marked element is absent.


class Edge(NamedTuple):
    """How one input of a step touches one of its outputs: through these relations, in turn."""

    source: Value
    target: Value
    relations: tuple[Relation, ...]

    def forward(self, mask: Mask) -> Mask:
        for relation in self.relations:
            mask = relation.forward(mask)
        return mask

    def backward(self, mask: Mask) -> Mask:
        for relation in reversed(self.relations):
            mask = relation.backward(mask)
        return mask


def everything(value: Value, questions: int = 1) -> Mask:
    return np.ones((questions, *(1,) * value.ndim), bool)


def rule_for(step: Step) -> ElementRule:
    if step.facts is None:
        return RULES[step.name]
    if any([value.strides is None for value in (*step.inputs, *step.outputs)]):
        return dense
    if step.name in ("max", "min") and step["other"] is not None:
        return pointwise
    return RULES.get(step.name) or (pointwise if is_tagged_pointwise(step.name) else dense)


class Analysis:
    """A graph's edges, given that weights, random draws and `free` may hold anything, and `fixed` what they did."""

    def __init__(
        self, graph: KernelGraph, free: Iterable[Value], fixed: Collection[Value] = (), cuts: Cuts = Cuts.ALL
    ) -> None:
        self.graph, self._fixed = graph, fixed
        self.known = Known(cuts)
        self._shifters: list[Value] = []  # The values that decide how many random numbers are drawn.
        self.evaluators: dict[Any, Any] = {}  # For those who compute with it to keep their own work.
        self._free = {*free, *graph.weights}.difference(fixed)
        self.known.free.update({value: everything(value) for value in self._free})
        self.edges: dict[Step, list[Edge]] = {step: self._edges_of(step) for step in graph.steps}

    def _edges_of(self, step: Step) -> list[Edge]:
        free = self.known.free
        links = rule_for(step)(step, self.known) if step.inputs and any([v.size for v in step.outputs]) else ()
        if step.draws:
            links = self._with_shifted_draws(step, links)
        edges = [
            Edge(source, target, tuple([relation for relation in relations if relation is not None]))
            for source, target, *relations in links
            if type(source) is Value and source.size and target.size and target not in self._fixed
        ]
        if step.draws:
            free.update({value: everything(value) for value in step.outputs if value not in self._fixed})
        for edge in edges:
            old = free.get(edge.target)
            if edge.source in free and (old is None or old.size > 1):
                _add(free, edge.target, edge.forward(free[edge.source]), free[edge.source])
        return edges

    def _with_shifted_draws(self, step: Step, links: Iterable[Link]) -> list[Link]:
        """A sampler without a rule may draw more for some values than for others, which shifts all later draws."""
        shifted = [(source, out, keeping(source, out)) for source in self._shifters for out in step.outputs]
        self.known.bounds.update([step] if shifted else [])
        if rule_for(step) is dense and step.facts is not None and not step.facts.has_dropout:
            self._shifters += [value for value in step.inputs if value in self.known.free]
        return [*links, *shifted]

    def spread(self, step: Step, masks: Masks) -> None:
        """Mark in `masks` what one step's marked inputs touch."""
        for edge in self.edges[step]:
            if (mask := masks.get(edge.source)) is not None:
                _add(masks, edge.target, edge.forward(mask), mask)

    def forward(self, seeds: Masks) -> Masks:
        masks = dict(seeds)
        for step in self.graph.steps:
            self.spread(step, masks)
        return masks

    def backward(self, seeds: Masks, enters: Callable[[Value], bool] | None = None) -> Masks:
        masks = dict(seeds)
        for step in reversed(self.graph.steps):
            for edge in self.edges[step]:
                if (mask := masks.get(edge.target)) is not None and (enters is None or enters(edge.source)):
                    _add(masks, edge.source, edge.backward(mask), mask)
        return masks

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """The values that any edge leads to from these, and these."""
        reached = set(values)
        for edges in self.edges.values():
            reached.update([edge.target for edge in edges if edge.source in reached])
        return reached

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        reached = set(values)
        for edges in reversed(self.edges.values()):
            reached.update([edge.source for edge in edges if edge.target in reached])
        return reached

    def bounds_between(self, sources: Collection[Value], targets: Collection[Value]) -> Iterator[Step]:
        """The steps without an exact rule that lead from one of `sources` to one of `targets`."""
        for step in self.graph.steps if self.known.bounds else ():
            if step in self.known.bounds and any(e.source in sources and e.target in targets for e in self.edges[step]):
                yield step


def _add(masks: Masks, value: Value, mask: Mask, came_from: Mask) -> None:
    if mask is came_from or mask.any():
        masks[value] = union(masks.get(value), mask)
