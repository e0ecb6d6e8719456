"""The pass that folds parallel backward passes into one.

Where a gradient kernel is linear in one argument, and nothing but the same sums reads `f(a)` and `f(b)`, it computes
`f(a + b)`. The new sum may do the same for the kernels that made `a` and `b`, and so on to where the passes began.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

from graphsurgeon._graphs.kernels.graph import SUM, KernelGraph, Step, Value, values_in
from graphsurgeon._graphs.kernels.linearity import linear_positions
from graphsurgeon._graphs.kernels.numbering import Numbering, argument_key, kernel_key
from graphsurgeon._graphs.kernels.passes.dead import drop_dead
from graphsurgeon._graphs.kernels.passes.repeats import merge_repeats
from graphsurgeon._graphs.kernels.passes.simplify import fills_in

# Which sums a step's outputs are terms of, as (output, sum, times). The times have no common factor.
Fate = frozenset[tuple[int, Step, int]]
Rank = tuple[int, Fraction | int]  # Sorting steps by these gives an order to run them in.


def merge_linear(graph: KernelGraph) -> KernelGraph:
    """A sweep follows a backward pass to its start. Another is needed for what its merges have made alike."""
    while True:
        sweep = _SumMerger(graph)
        graph = sweep.run()
        if not sweep.has_merged:
            return graph
        graph = drop_dead(merge_repeats(graph))


class _SumMerger:
    """Visits the sums from the last to the first, new ones too."""

    def __init__(self, graph: KernelGraph) -> None:
        self.has_merged = False
        self._graph, self._fills, self._numbers = graph, fills_in(graph), Numbering()
        self._places: dict[Step, Rank] = {}
        self._makers: dict[Value, Step] = {}
        self._terms: dict[Step, Counter[Value]] = {}  # Of each sum. Its `args` are out of date until the end.
        self._readers: dict[Value, Counter[Step | None]] = defaultdict(Counter)  # None stands for the caller.
        self._waiting: list[tuple[int, int, Step]] = []
        self._count = 0
        for value in graph.outputs:
            self._readers[value][None] += 1
        for index, step in enumerate(graph.steps):
            self._add(step, (index, 0))

    def run(self) -> KernelGraph:
        while self._waiting:
            total = heapq.heappop(self._waiting)[2]
            if total in self._terms:
                self._flatten(total)
                self._gather(total)
                self._merge_terms(total)
        steps = sorted(self._places, key=self._places.__getitem__)
        return self._graph.with_steps(
            [step.with_args(list(self._terms[step].elements())) if step in self._terms else step for step in steps]
        )

    def _add(self, step: Step, place: Rank) -> None:
        self._count += 1
        self._places[step] = place
        self._makers.update(dict.fromkeys(step.outputs, step))
        for value in step.inputs:
            self._readers[value][step] += 1
        if step.name == SUM:
            self._terms[step] = Counter(step.inputs)
            heapq.heappush(self._waiting, (-place[0], self._count, step))

    def _remove(self, step: Step) -> None:
        del self._places[step]
        for value in self._terms.pop(step, None) or set(step.inputs):
            del self._readers[value][step]

    def _set_term(self, total: Step, value: Value, times: int) -> None:
        if times:
            self._terms[total][value] = self._readers[value][total] = times
        else:
            del self._terms[total][value], self._readers[value][total]

    def _new_sum(self, model: Step, terms: list[Value], before: Rank) -> Value:
        out, (index, rank) = Value(terms[-1]), before
        made = (self._places[self._makers[term]] for term in terms if term in self._makers)
        latest = max((other for at, other in made if at == index), default=rank - 2)
        self._add(model.replaced(SUM, *terms, out=out), (index, Fraction(latest + rank, 2)))
        return out

    def _flatten(self, total: Step) -> None:
        """Take in the terms of the sums that only this one reads."""
        terms = self._terms[total]
        stack = list(terms)
        while stack:
            value = stack.pop()
            inner = self._makers.get(value)
            if inner in self._terms and value in terms and len(self._readers[value]) == 1:
                times, parts = terms[value], self._terms[inner]
                if times == 1:  # Repeated doubling would list its terms exponentially often.
                    self._set_term(total, value, 0)
                    self._remove(inner)
                    for part, count in parts.items():
                        self._set_term(total, part, terms[part] + count)
                    stack += parts

    def _fate(self, outputs: list[Value]) -> tuple[Fate, int] | None:
        """With the common factor. None if anything but a sum reads one."""
        uses: list[Any] = [(i, *use) for i, value in enumerate(outputs) for use in self._readers[value].items()]
        if not uses or not all([reader in self._terms for _, reader, _ in uses]):
            return None
        factor = math.gcd(*[times for *_, times in uses])
        return frozenset([(i, reader, times // factor) for i, reader, times in uses]), factor

    def _gather(self, total: Step) -> None:
        """Add up once the terms that several sums have in common."""
        groups: dict[Fate, list[Value]] = defaultdict(list)
        for value in self._terms[total]:
            if len(self._readers[value]) > 1 and (found := self._fate([value])) is not None:
                groups[found[0]] += [value] * found[1]
        for fate, values in groups.items():
            if len(set(values)) > 1:
                out = self._new_sum(total, values, min(self._places[reader] for _, reader, _ in fate))
                self.has_merged = True
                for _, reader, times in fate:
                    for value in set(values):
                        self._set_term(reader, value, 0)
                    self._set_term(reader, out, times)

    def _merge_terms(self, total: Step) -> None:
        groups: dict[tuple[int, Hashable, Fate], list[tuple[Step, int]]] = defaultdict(list)
        for step in dict.fromkeys(map(self._makers.get, self._terms[total])):
            if step is not None and step.is_gradient and (found := self._fate(step.outputs)) is not None:
                for position, key in self._keys(step):
                    groups[position, key, found[0]].append((step, found[1]))
        for (position, *_), members in sorted(groups.items(), key=lambda group: -len(group[1])):
            members = [member for member in members if member[0] in self._places]
            if len(members) > 1:
                self._merge(sorted(members, key=lambda member: self._places[member[0]]), position)

    def _keys(self, step: Step) -> Iterator[tuple[int, Hashable]]:
        """For each argument that it is linear in, what is equal for kernels that differ only there."""
        for position in linear_positions(step, self._fills):
            rest = [*step.args[:position], None, *step.args[position + 1 :]]
            kind = argument_key(step.args[position], lambda value: value.kind)
            yield position, (kind, kernel_key(step.facts, step.name, rest, step.kwargs, self._numbers.__getitem__))

    def _merge(self, members: list[tuple[Step, int]], position: int) -> None:
        """The last of them takes the sum of all their arguments."""
        self.has_merged = True
        last, factor = members[-1]
        place = self._places[last]
        parts = [values_in([step.args[position]]) for step, times in members for _ in range(times)]
        sums = [self._new_sum(last, list(terms), place) for terms in zip(*parts, strict=True)]
        for step, _ in members:
            self._remove(step)
            for value in step.outputs:
                for reader, times in list(self._readers[value].items()):
                    self._set_term(reader, value, times // factor if step is last else 0)  # type: ignore[arg-type]
        args = list(last.args)
        args[position] = sums if type(args[position]) is list else sums[0]
        self._add(last.with_args(args), place)
