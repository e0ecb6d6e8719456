"""Changes to a run as variants of its graph, so that only the elements that they touch are computed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import Inexact
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.rules.table import Cuts
from graphsurgeon._graphs.kernels.fused import RECURRENT
from graphsurgeon._graphs.kernels.graph import Value
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.changes import Change, Parsed, SiteChange, change_leaves, check_separable
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._graphs.tape.tape import GUARD, LAYOUT_GUARD, Tape
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.lowered import lower
from graphsurgeon._runs.rows.evaluator import Evaluator, NewValues
from graphsurgeon._runs.rows.variants import Variants

_READS_LAYOUT = frozenset("stride storage_offset is_contiguous as_strided".split())
_READS_FLAGS = frozenset("requires_grad is_leaf".split())


def as_values(
    new: Parsed, tape: Tape, read: Callable[[Target], Tree], read_after: Callable[[Target, Parsed], Tree] | None = None
) -> Parsed:
    """The changes with their functions applied, in the order of the call.

    `read_after` gives a site's value under earlier changes. Without it, a function that may see one raises `Inexact`.
    """
    first = min((target.node.index for target, _, _ in new), default=0)
    for target, change, _ in new:
        check_separable(target, change)
        if target.is_weight:
            raise Inexact("a weight has no rows of its own")
        if change.function is not None and (
            (target.node.index > first and read_after is None)
            or any(other is not change and not {*at.slots}.isdisjoint(target.slots) for at, other, _ in new)
        ):
            raise Inexact("a function may see another change")
    applied: Parsed = []
    for target, change, spreads in sorted(new, key=lambda each: each.target.node.index):
        if change.function is not None:
            earlier = [each for each in applied if each.target.node.index < target.node.index]
            old = read_after(target, earlier) if read_after and earlier else read(target)
            with target.node.modes.entered():
                change.ahead = change(old)
            function, change = change, Change(target, change.ahead, tape)
            change.further = function
        applied.append(SiteChange(target, change, spreads))
    return applied


def new_tensors(held: Held, changes: Parsed) -> dict[int, Tensor]:
    """By slot, what value changes put there. Raises `Inexact` unless they differ from the run in elements only."""
    tape, found = held.tape, {}
    for target, change, _ in changes:
        leaves: list[Any] = [None] * len(target.node.outputs)
        change_leaves(target.node.result, leaves, [change])
        found.update({slot: leaf for slot, leaf in zip(target.node.outputs, leaves, strict=True) if leaf is not None})
    for slot, new in found.items():
        if not _torch.is_dense(new) or new.shape != held.metas[slot].shape:
            raise Inexact(f"the change at {tape.locate(tape.nodes[tape.producers[slot]])} has another shape")
    return found


class Partly:
    """A run prepared for computing in rows: it turns changes into variants, and those into whole results."""

    def __init__(self, held: Held, keeps_all: bool, of: Target | None = None) -> None:
        """Its results are those of the call, or the site `of`. Raises `Inexact` if the variants need reruns."""
        self._held, self._tape, self._keeps_all = held, held.tape, keeps_all
        if self._tape.hooked:
            raise Inexact("a forward hook keeps a tensor")
        if any(node.name in RECURRENT for node in self._tape.nodes):
            raise Inexact("a fused recurrent kernel is far quicker than its steps in rows")
        if any(node.modes.backends != self._tape.modes.backends for node in self._tape.nodes):
            raise Inexact("the call sets backend flags")
        self.lowered = lower(held)
        self._of = of = of or Target.output_of(self._tape)
        self._key, end = (keeps_all, of.node.index, of.path), of.node.index
        self._outputs = [self.lowered.values[slot] for slot in of.slots]
        self._guards = [(n, values) for n, values in self.lowered.guards if n.kind is GUARD and n.index <= end]
        names = {node.name for node in self._tape.nodes if node.kind is LAYOUT_GUARD or node.name == "as_strided"}
        self._reads_layout, self._reads_flags = (not names.isdisjoint(each) for each in (_READS_LAYOUT, _READS_FLAGS))
        self._separable: dict[Value, bool] = {}

    def variant(self, tensors: dict[int, Tensor]) -> NewValues:
        found = {}
        for slot, new in tensors.items():
            value = self.lowered.values[slot]
            if value.strides is None or not self._is_separable(value):
                raise Inexact("the changed tensor shares later writes with others")
            strides = zip(value.shape, value.strides, new.stride(), strict=True)
            if any(size > 1 and a != b for size, a, b in strides) and (
                self._reads_layout or self._tape.draws_after(self._tape.producers[slot])
            ):
                raise Inexact("the change has other strides")
            if self._reads_flags and new.requires_grad != self._held.differentiable[slot]:
                raise Inexact("the change has another `requires_grad`")
            found[value] = new.detach()
        return found

    def _is_separable(self, value: Value) -> bool:
        """A change takes the value out of its memory, so no write may pass between it and that memory's other names."""
        if value not in self._separable:
            joins = (pair for pair in self.lowered.graph.joins if pair[0].memory is value.memory)
            self._separable[value] = all(old.descends_from(value) == new.descends_from(value) for old, new in joins)
        return self._separable[value]

    def evaluator(self, sites: Iterable[Value]) -> Evaluator:
        """Only sites that hold constants need an analysis of their own."""
        free = self.lowered.analysis(frozenset(), cuts=Cuts.SAME_BITS).known.free
        given = frozenset(site for site in sites if site not in free or free[site].size > 1)
        analysis = self.lowered.analysis(given, cuts=Cuts.SAME_BITS)
        if self._key not in analysis.evaluators:
            results = [*self._outputs, *(value for _, values in self._guards for value in values)]
            # An element behind a mask is needed too: if it turns NaN or infinite, it passes the mask.
            uncut = self.lowered.analysis(given, cuts=Cuts.CHOICES) if analysis.known.assumes_finite else analysis
            analysis.evaluators[self._key] = Evaluator(
                analysis, uncut, [*self.lowered.values.values()] if self._keeps_all else results, self._of.node.index
            )
        return analysis.evaluators[self._key]

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The steps are kernels as autocast left them."""
        with ExitStack() as stack:
            self._tape.modes._replace(grad=False, autocast=(), saved_hooks=None).enter(stack)
            yield

    def run(self, chunk: list[NewValues]) -> Variants:
        """Call it while `computing`."""
        evaluator = self.evaluator({site for variant in chunk for site in variant})
        variants = evaluator.run([evaluator.without_hidden(each) if len(each) > 1 else each for each in chunk])
        for node, values in self._guards:
            for number in set().union(*map(variants.variants, values)) - variants.failed:
                found = node.call([self._whole(variants, value, number) for value in values])
                if not tree.same_template(tree.flatten(found)[0], node.result):
                    variants.failed.add(number)
        return variants

    def _whole(self, variants: Variants, value: Value, number: int) -> Tensor:
        found = variants.whole(value, number)
        return exact_copy(value.tensor()) if found is None else found

    def leaves(self, variants: Variants, number: int) -> list[Tensor]:
        """One variant's result. Call it while `computing`."""
        return [self._whole(variants, value, number) for value in self._outputs]
