"""Which inner gradients to carry forward, which nodes that makes needless, and which sums have to be formed."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Protocol

from graphsurgeon._base import tree
from graphsurgeon._graphs.kernels.graph import Value
from graphsurgeon._graphs.kernels.sizes.symbols import is_symbolic
from graphsurgeon._graphs.tape.aliases import AliasGroup
from graphsurgeon._graphs.tape.tape import GRAD, OP, Node
from graphsurgeon._train.forward.formulas import Base, Entry, Place, Sum, added, per_sample, through
from graphsurgeon._train.forward.inner_gradients import GradientSurvey
from graphsurgeon._train.forward.kernel_history import CHEAPER, GRADIENT, StaysReverse, in_order
from graphsurgeon._train.forward.operators import Basis, Operator, Partial, smallest_basis
from graphsurgeon._train.forward.samples import Derived, Dims, Samples, moved

_MAX_FEATURES = 1024  # Of a sample. Beyond it, not even the formulas are worth their time.
_LAYER_NORM = (
    "PyTorch's own third derivative of `layer_norm` is inexact, and forward mode would not repeat its error. Write "
    "the norm with `mean` and `rsqrt`"
)


@dataclass
class ForwardPlan:
    """It names values by their places, so it serves any run of the script."""

    carried: list[Node] = field(default_factory=list)
    reverse: dict[Node, str] = field(default_factory=dict)  # The other inner gradients, each with the reason.
    skipped: dict[Node, list[Sum | None]] = field(default_factory=dict)  # With the sum for each result that is read.
    copied: set[Node] = field(default_factory=set)  # Those of them whose results need memory of their own.
    roots: dict[Place, tuple[Dims, int]] = field(default_factory=dict)  # Each with the number of its first direction.
    places: set[Place] = field(default_factory=set)  # All that the sums and roots name.
    basis: Basis = field(default_factory=Basis)
    limit: int = 0  # With more operators than this, reverse mode is cheaper.


class Slots(Protocol):
    """What a script knows of its slots, as a `Flow` does."""

    real: list[int]
    storages: list[int]
    group_of: dict[int, AliasGroup]
    outputs: list[int]


def plan_of(survey: GradientSurvey, slots: Slots) -> ForwardPlan:
    reverse: dict[Node, str] = {}
    while True:
        planner = _Planner(survey, slots, reverse)
        if not (refused := planner.refused()):
            return planner.plan
        reverse = planner.plan.reverse | refused


class _Planner:
    """Carries every gradient that it can but those of `reverse`, and then looks at what that would take."""

    def __init__(self, survey: GradientSurvey, slots: Slots, reverse: dict[Node, str]) -> None:
        self._survey, self._slots, self.plan = survey, slots, ForwardPlan(reverse=dict(reverse))
        self._places: dict[Value, Place] = {}
        self._last_reader: dict[int, float] = {}
        self._makers: dict[int, int] = {}
        for node, inputs in survey.inputs.items():
            self._makers.update(dict.fromkeys(node.outputs, node.index))
            for position, value in enumerate(inputs):
                self._places.setdefault(value, (node, position))
                self._last_reader[self._slot_at((node, position))] = node.index
        self._last_reader.update(dict.fromkeys(slots.outputs, math.inf))
        self._given_out = Counter(slots.storages[slot] for slot in set(slots.outputs))
        self._gradients = [node for node in survey.inputs if node.kind is GRAD]
        self._wrt = {value for node in self._gradients for value in self._argument(node, node.args[1])}
        self._samples: dict[Value, Samples] = {}
        self._derived: Derived = {}
        self._memo: dict[Hashable, Dims | None] = {}
        self._sums: dict[Value, Sum] = {}  # Those that readers may take as formulas.
        self._made: dict[Node, list[Sum]] = {}
        self._passes: dict[Node, Hashable] = {}  # Equal for the gradients that one backward pass would give.
        self._directions = 0
        for node in survey.inputs:
            if node.kind is GRAD and node not in reverse:
                try:
                    self._carry(node)
                except StaysReverse as reason:
                    self.plan.reverse[node] = str(reason)
            elif node.kind is OP and not self._sums.keys().isdisjoint(survey.inputs[node]):
                self._put_off(node)
        self._find_skipped()

    def _slot_at(self, place: Place) -> int:
        return self._slots.real[place[0].inputs[place[1]]]

    def _argument(self, node: Node, template: tree.Template) -> list[Value]:
        return [self._survey.inputs[node][ref] for ref in tree.refs(template)]

    def _carry(self, node: Node) -> None:
        roots, results = self._argument(node, node.args[1]), self._survey.outputs[node]
        if not node.kwargs["create_graph"] or node.kwargs.get("is_grads_batched"):
            raise StaysReverse("only a plain gradient with `create_graph=True` is carried forward")
        if len(results) != len(roots) or any(
            [value.step is None or value.step.origin is not node for value in results]
        ):
            raise StaysReverse("a result is constant, or is one of the arguments")
        seeds = tree.build(node.kwargs.get("grad_outputs"), self._survey.inputs[node])
        outputs = self._argument(node, node.args[0])
        seeds = seeds if isinstance(seeds, (list, tuple)) else [seeds] * len(outputs)
        parts = [self._peeled(output, seed) for output, seed in zip(outputs, seeds, strict=True)]
        roots = [self._original(root, self._survey.inputs[node]) for root in roots]
        found = [self._proved(root, parts, roots) for root in roots]
        made = []
        for samples, result in zip(found, results, strict=True):
            root, place = samples.root, self._places[samples.root]
            shape = per_sample(root.shape, samples.dims)
            if root not in self._samples:
                self._samples[root], self.plan.roots[place] = samples, (samples.dims, self._directions)
                self._directions += math.prod(shape)
            reached = [(part, dims) for part in parts if isinstance(dims := samples[part[0]], tuple)]
            whole = added([self._whole(*part, dims) for part, dims in reached])
            entries = [whole.along(self.plan.roots[place][1] + i) for i in range(math.prod(shape))]
            made.append(Sum(entries, shape, samples.dims, place, samples.dims, node))
            sources = {value: dims for part, dims in reached for value in part[:2] if value is not None}
            self._derived[result] = samples.dims, sources
        self.plan.carried.append(node)
        self._passes[node] = tuple(parts)
        self._note(node, made)

    def _note(self, node: Node, made: list[Sum]) -> None:
        """Who differentiates by a value has to find it in the history of all that was computed from it."""
        self._made[node] = made
        self._sums.update((v, s) for v, s in zip(self._survey.outputs[node], made, strict=True) if v not in self._wrt)

    def _peeled(self, output: Value, seed: Value | None) -> tuple[Value, Value | None, bool]:
        """What is summed, what that is multiplied by, and whether the sum is a mean."""
        step, seed = output.step, None if seed is not None and self._survey.history.fills.get(seed) == 1 else seed
        is_total = step is not None and step.name in ("sum", "mean") and not output.ndim and output not in self._wrt
        if step is not None and is_total and step.inputs[0] in self._places and step.inputs[0].dtype == output.dtype:
            return step.inputs[0], seed, step.name == "mean"
        return output, seed, False

    def _original(self, root: Value, reaching: list[Value]) -> Value:
        """A gradient by a view is one by its source too, if that reaches the outputs through nothing else."""
        while (step := root.step) is not None and step.name in ("view", "alias") and root not in self._samples:
            source = step.inputs[0]
            if source.kind != root.kind or source not in self._places or source in in_order(reaching, {root}):
                break
            root = source
        return root

    def _proved(self, root: Value, parts: list[tuple[Value, Value | None, bool]], beside: list[Value]) -> Samples:
        """Its samples lie along as many of its first dimensions as possible."""
        if root not in self._samples:
            for other in {*self._samples, *beside} - {root}:
                if other in in_order([root]) or root in in_order([other]):
                    raise StaysReverse("one input of a gradient is computed from another")
        wide = [dim for dim, size in enumerate(root.shape) if size != 1]
        choices = [Samples(root, tuple(wide[:k]), self._derived, self._memo) for k in range(len(wide), 0, -1)]
        reason = CHEAPER
        for samples in [self._samples[root]] if root in self._samples else choices if root.size else ():
            if _count_features(root, samples.dims) > _MAX_FEATURES or root.dtype.is_complex:
                raise StaysReverse(CHEAPER)
            found = [samples[value] for value, _, _ in parts]
            if any([seed is not None and samples[seed] is not None for _, seed, _ in parts]):
                raise StaysReverse("its `grad_outputs` depend on its inputs")
            problems = [each for each in found if isinstance(each, str)]
            if any(found) and not problems:
                return samples
            reason = next(iter(problems), reason)
        raise StaysReverse(reason)

    def _whole(self, value: Value, seed: Value | None, is_mean: bool, dims: Dims) -> Entry:
        """The sum of the features of each sample."""
        known = self._sums.get(value)
        if known is not None and known.dims == dims and seed is None and not (is_mean or known.others):
            return added(known.entries)
        base = Base(self._places[value], dims, None if seed is None else self._places[seed], is_mean)
        return Entry({(base, i, ()): Fraction(1) for i in range(_count_features(value, dims))})

    def _put_off(self, node: Node) -> None:
        survey, inputs = self._survey, self._survey.inputs[node]
        if node.draws or not node.outputs or not self._may_skip(node):
            return
        sums = {value: self._sums[value] for value in inputs if value in self._sums}
        places = {value: self._places[value] for value in inputs}
        for step in survey.steps[node]:
            if step.facts is not None and not sums.keys().isdisjoint(step.inputs):
                found = through(step, sums, places, functools.partial(moved, step, memo=self._memo))
                sums.update(zip(step.outputs, found, strict=False))
        if all([value in sums and value.step is not None and value not in inputs for value in survey.outputs[node]]):
            self._note(node, [sums[value] for value in survey.outputs[node]])

    def _may_skip(self, node: Node) -> bool:
        """A sum that is formed has memory of its own, so nobody may be able to tell that eager's is shared."""
        storages, group_of = self._slots.storages, self._slots.group_of
        if node.writes:  # As in `total += u_xx`, after which nothing reads the old `total`.
            group = group_of.get(node.writes[0])
            return (
                group is not None
                and list(node.writes) == [node.inputs[0]]
                and not group.externals
                and all([self._is_done(self._slots.real[slot], node) for slot in group.slots])
            )
        viewed = {storages[slot] for slot in node.inputs}
        views = [slot for slot in node.outputs if storages[slot] in viewed]
        return not any([slot in group_of or self._given_out[storages[slot]] > 1 for slot in views])

    def _is_done(self, slot: int, node: Node) -> bool:
        maker = self._makers.get(slot, -1)
        return maker >= node.index or (maker >= 0 and self._last_reader.get(slot, 0) <= node.index)

    def _find_skipped(self) -> None:
        plan, slots, live = self.plan, self._slots, set(self._slots.outputs)
        plan.places.update(plan.roots)
        live.update(self._slot_at(place) for place in plan.roots)
        for node in reversed(self._survey.inputs):
            if node in self._made:
                sums = [
                    each if slot in live else None for slot, each in zip(node.outputs, self._made[node], strict=True)
                ]
                plan.skipped[node] = sums
                named = {place for each in sums if each is not None for place in _places_in(each)}
                plan.places.update(named)
                live.update(self._slot_at(place) for place in named)
                if any([slot in slots.group_of or self._given_out[slots.storages[slot]] for slot in node.outputs]):
                    plan.copied.add(node)
            elif node.kind is OP and node.outputs and not (node.writes or node.draws) and live.isdisjoint(node.outputs):
                plan.skipped[node] = [None] * len(node.outputs)
            else:
                live.update(self._slots.real[slot] for slot in node.inputs)

    def refused(self) -> dict[Node, str]:
        """The gradients that had better stay in reverse mode after all. If there are none, the plan is complete."""
        plan = self.plan
        if not plan.carried:
            return {}
        orders, normed, roots = self._ancestry()
        for node in self._gradients:
            outputs = self._argument(node, node.args[0])
            if any([orders[value] and value in normed for value in outputs]):
                return dict.fromkeys(plan.carried, _LAYER_NORM)
            inner = [value for value in self._argument(node, node.args[1]) if value.step and not orders[value]]
            if node in plan.reverse and inner and any([orders[value] for value in outputs]):
                return dict.fromkeys(plan.carried, f"the gradient at {node.source} needs their history")
        families: list[tuple[frozenset[Value], list[Node]]] = []  # The gradients that share inputs.
        for node in plan.carried:
            own = frozenset[Value]().union(*[roots[value] for value in self._survey.inputs[node]])
            met = [family for family in families if family[0] & own]
            families = [family for family in families if family not in met]
            families.append((own.union(*[each for each, _ in met]), [*(n for _, nodes in met for n in nodes), node]))
        refused, single, by_order = dict[Node, str](), frozenset[Partial](), False
        for _, nodes in families:
            # A gradient passes back through the work of all earlier ones, and an operator passes forward once.
            limit = sum({self._passes[n]: 2 ** (orders[self._survey.outputs[n][0]] - 1) for n in nodes}.values())
            if (basis := smallest_basis(self._wanted(set(nodes)), limit)) is None:
                refused.update(dict.fromkeys(nodes, CHEAPER))
            else:
                single, by_order, plan.limit = single | basis.single, by_order or basis.by_order, plan.limit + limit
        plan.basis = Basis(single, by_order)
        return refused

    def _ancestry(self) -> tuple[dict[Value, int], set[Value], dict[Value, frozenset[Value]]]:
        """Of each value: how many gradients deep it is, whether it comes from a layer norm, and its roots."""
        orders, normed = defaultdict[Value, int](int), set[Value]()
        roots = defaultdict[Value, frozenset[Value]](frozenset, {root: frozenset([root]) for root in self._samples})
        for step in self._survey.history.steps:
            order = max([orders[value] for value in step.inputs], default=0) + (step.name == GRADIENT)
            reached = frozenset[Value]().union(*[roots[value] for value in step.inputs])
            is_normed = (step.name == "native_layer_norm" and bool(reached)) or not normed.isdisjoint(step.inputs)
            for value in step.outputs:
                if value.step is not None:
                    orders[value], roots[value] = order, roots[value] | reached
                    normed.update([value] * is_normed)
        return orders, normed, roots

    def _wanted(self, nodes: set[Node]) -> list[Operator]:
        sums = [each for made in self.plan.skipped.values() for each in made if each is not None and each.node in nodes]
        return [operator for each in sums for entry in each.entries for operator in entry.operators().values()]


def _count_features(value: Value, dims: Dims) -> int:
    if is_symbolic(shape := per_sample(value.shape, dims)):
        raise StaysReverse("the number of a sample's features varies")
    return math.prod(shape)


def _places_in(made: Sum) -> Iterator[Place]:
    yield from (place for _, place in made.others)
    for base in {base for entry in made.entries for base, _, _ in entry}:
        yield from (base.place,) if base.seed is None else (base.place, base.seed)
