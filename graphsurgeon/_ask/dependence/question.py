"""What all questions about elements share: a run's graph, its sites as values, and indices as masks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, Inexact, warn_fallback
from graphsurgeon._base.modes import plain_kernels
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._graphs.elements.analysis import Analysis
from graphsurgeon._graphs.elements.relations import Mask, compact
from graphsurgeon._graphs.kernels.graph import HIDDEN, Step, Value
from graphsurgeon._graphs.tape.grammar import Site, listed
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._graphs.tape.tape import LAYOUT_GUARD
from graphsurgeon._runs.replay.lowered import Lowered, lower
from graphsurgeon._runs.run.run import Run, require_run

Index: TypeAlias = "int | slice | EllipsisType | torch.Tensor | NDArray[np.generic] | Sequence[Index] | None"

MAX_ELEMENTS = 2**31
_NO_NUMBERS = (bool, str, type(None))


@contextmanager
def asking(caller: str) -> Iterator[None]:
    """Rules run a few kernels of their own, which must not feel the caller's modes."""
    with outside_any_trace(f"calls {caller}"), plain_kernels():
        yield


class Question:
    """A run that `caller` asks about, with the inputs that it takes as constants."""

    def __init__(self, caller: str, run: Run, fixed: Site, max_elements: int) -> None:
        self.caller, self.run = caller, run
        self.held, self.sites = require_run(caller, run)
        self.tape = self.held.tape
        largest = max((int(np.prod(meta.shape or ())) for meta in self.held.metas), default=0)
        if largest > max_elements:
            raise GraphSurgeonError(
                f"{caller} may need a mask for a tensor of {largest:,} elements, and its limit is {max_elements:,}. "
                "Trace a smaller input, or raise `max_elements=`."
            )
        self.fixed = [slot for target in self.sites.optional(fixed) for slot in target.slots]

    @property
    def lowered(self) -> Lowered:
        try:
            return lower(self.held)
        except Inexact as reason:
            raise GraphSurgeonError(
                f"{self.caller} cannot follow this call: {reason}. Write that line with tensor ops (`w * mask` for "
                "`w.data *= mask`), or trace the parts before and after it apart."
            ) from None

    def target(self, site: Site) -> Target:
        """A site that is one tensor, or holds only one."""
        target = self.sites.one(site)
        if len(target.slots) != 1:
            leaves = [name for name, part in tree.walk(target.template, target.label) if type(part) is tree.Ref]
            advice = f"Name one of {listed(leaves)} as the site or `of=`." if leaves else "Name a tensor."
            raise GraphSurgeonError(f"{self.caller} needs one tensor, and `{target.label}` has {len(leaves)}. {advice}")
        if self.held.metas[target.slots[0]].shape is None:
            raise GraphSurgeonError(f"`{target.label}` is a nested tensor, which has no elements to index. Pad it.")
        return target

    def shape(self, target: Target) -> tuple[int, ...]:
        return tuple(self.held.metas[target.slots[0]].shape or ())

    def value(self, target: Target) -> Value:
        value = self.lowered.values[target.slots[0]]
        if value.step is None:
            raise GraphSurgeonError(f"`{target.label}` is a weight or buffer itself. Name a value computed from it.")
        return value

    def mask(self, target: Target, index: Index) -> Mask:
        """`value[index]` as a mask. None stands for all of the value."""
        shape = self.shape(target)
        mask = torch.zeros(shape, dtype=torch.bool, device="cpu")
        template, tensors = tree.flatten(... if index is None else index)
        try:
            mask[tree.build(template, [tensor.cpu() for tensor in tensors])] = True
        except (IndexError, TypeError, RuntimeError, ValueError) as error:
            raise GraphSurgeonError(
                f"Cannot index `{target.label}`, of shape {shape}, with {index!r}: {str(error).splitlines()[0]}. "
                "The index counts the batch dimension too."
            ) from None
        return compact(mask.numpy()[None])

    def analysis(self, site: Value | None = None) -> Analysis:
        """With every input free but the fixed ones. A site that is asked about is free too, whatever it held."""
        lowered = self.lowered
        fixed = frozenset(lowered.values[slot] for slot in self.fixed)
        free = frozenset(lowered.values[slot] for slot in self.tape.arguments.outputs)
        analysis = lowered.analysis(free, fixed)
        if site is None or (site in analysis.known.free and analysis.known.free[site].size == 1):
            return analysis
        return lowered.analysis(free | {site}, fixed - {site})

    def name(self, step: Step) -> str:
        name = step.origin.name if step.facts is None else step.name
        what = "a change" if step.name == HIDDEN and step.origin.func is None else f"`{name}`"
        return f"{what} at {self.tape.locate(step.origin)}"

    def bounds(self, analysis: Analysis, sources: Collection[Value], targets: Collection[Value]) -> list[str]:
        return list(dict.fromkeys(map(self.name, analysis.bounds_between(sources, targets))))

    def lost_number(self, analysis: Analysis, reached: Collection[Value]) -> str | None:
        """Warns of a number that may carry values on where no kernel shows it. A branch is control flow."""
        steps = (step for step in analysis.graph.steps if any(value in reached for value in step.inputs))
        selections = [value for step in steps if step.has_dynamic_shape for value in step.outputs]
        counts = {size for value in selections for size in value.shape}
        counted = {v for v in analysis.downstream(selections) if counts.intersection(v.shape)} if selections else ()
        for node, values in self.lowered.guards:
            if node.kind is LAYOUT_GUARD:
                is_lost = any(value in counted for value in values)
            else:
                is_lost = type(node.result) not in _NO_NUMBERS and any(value in reached for value in values)
            if is_lost:
                number = f"the number that {self.tape.locate(node)} reads with `{node.name}`"
                warn_fallback(
                    f"{self.caller} cannot follow {number}, and takes it as a constant. Keep it in a tensor if results "
                    "depend on it."
                )
                return number
        return None
