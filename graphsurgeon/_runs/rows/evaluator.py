"""Compute a graph's results for variants of some of its values."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base.equality import other_bits
from graphsurgeon._graphs.elements.analysis import Analysis, Masks, everything, rule_for
from graphsurgeon._graphs.elements.relations import Mask, any_over, compact
from graphsurgeon._graphs.elements.rules.pointwise import ELEMENTWISE
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._runs.rows import costly  # noqa: F401  It adds to the table.
from graphsurgeon._runs.rows.differences import Flat, RowSet, beside, picked, table_of
from graphsurgeon._runs.rows.row_rules import ROW_RULES, by_rows, elementwise, whole
from graphsurgeon._runs.rows.variants import Variants

NewValues = dict[Value, Tensor]  # The new tensors, of the recorded shapes.


class Evaluator:
    """Runs a kernel graph for a chunk of variants, on only the rows that changed and that its results need."""

    def __init__(self, analysis: Analysis, uncut: Analysis, results: list[Value], end: int) -> None:
        """It looks at no step of a node after `end`."""
        self._analysis, self._results = analysis, results
        self._steps = [step for step in analysis.graph.steps if step.origin.index <= end]
        self._visible: dict[frozenset[Value], set[Value]] = {}
        self._tables: dict[Any, Any] = {}
        self._last_share: tuple[Any, Any] = None, None
        # A shape or a count of random draws may change even where no element is needed.
        watched = [
            v for s in self._steps if s.draws or s.has_dynamic_shape for v in (s.outputs if s.draws else s.inputs)
        ]
        seeds = {value: everything(value) for value in (*results, *watched) if value.size}
        self._needed = uncut.backward(seeds, lambda source: source.step is not None)
        self._seeds = list(seeds)
        # An index that is computed may pick any element, so masks alone would take every routed token for dirty. Such
        # a graph waits for its device anyway, so there the results are compared with the recorded ones.
        self.is_routed = any(step.has_dynamic_shape for step in self._steps)

    def without_hidden(self, variant: NewValues) -> NewValues:
        """Without the changes that reach the results only through other changed values."""
        sites = frozenset(variant)
        if sites not in self._visible:
            seen = set(self._seeds)
            for step in reversed(self._steps):
                if step.draws or any([value in seen and value not in sites for value in step.outputs]):
                    seen.update(step.inputs)
            self._visible[sites] = seen & sites
        return {value: new for value, new in variant.items() if value in self._visible[sites]}

    @cached_property
    def _freed_after(self) -> dict[Step, list[Value]]:
        last = {value: step for step in self._steps for value in (*step.outputs, *step.inputs)}
        kept, freed = set(self._results), defaultdict(list)
        for value, step in last.items():
            if value not in kept:
                freed[step].append(value)
        return freed

    @cached_property
    def bytes_for_each(self) -> int:
        """About the most that one variant holds at a time, if all that is needed of it is dirty."""
        sizes: dict[Value, float] = {}
        users: dict[Any, list[float]] = defaultdict(list)  # By memory.
        held = peak = 0.0
        for step in self._steps:
            for value in step.outputs:
                if (mask := self._needed.get(value)) is not None and value.memory.root.step is not None:
                    sizes[value] = any_over(mask, [-1] * bool(value.ndim)).mean() * value.size * value.dtype.itemsize
                    held += 0 if users[value.memory] else sizes[value]
                    users[value.memory].append(users[value.memory][0] if users[value.memory] else sizes[value])
            peak = max(peak, held + sum(sizes.get(value, 0) for value in step.inputs))  # Inputs may be gathered.
            for value in self._freed_after.get(step, ()):
                if value in sizes:
                    size = users[value.memory].pop()
                    held -= 0 if users[value.memory] else size
        return max(1, int(peak))

    def share_of_work(self, variant: NewValues) -> tuple[float, int, int]:
        """The FLOPs that one variant would take, those of its dirty steps in whole, and the number of those steps."""
        seeds = dict(zip(variant, differences({value: new[None] for value, new in variant.items()}), strict=True))
        key = tuple((value, mask.shape, hash(mask.tobytes())) for value, mask in seeds.items())
        if self._last_share[0] != key:  # A loop tends to change the same elements again.
            self._last_share = key, self._share_of(self._analysis.forward(seeds))
        return self._last_share[1]

    def _share_of(self, masks: Masks) -> tuple[float, int, int]:
        dirty = [step for step in self._steps if step.out in masks and step.facts is not None]
        parts = [(step.flops, masks[step.out].mean()) for step in dirty if step.flops]
        return sum(flops * share for flops, share in parts), sum(flops for flops, _ in parts), len(dirty)

    def run(self, chunk: list[NewValues]) -> Variants:
        variants = Variants(len(chunk), self._needed, self._tables)
        changes: dict[Value, dict[int, Tensor]] = defaultdict(dict)
        for number, variant in enumerate(chunk):
            for value, new in variant.items():
                changes[value][number] = new
        dirty, needed = variants.dirty, self._needed
        batches = {value: torch.stack(list(new.values())) for value, new in changes.items() if value in needed}
        masks = dict(zip(batches, differences(batches), strict=True))
        for step in self._steps:
            if any([value in dirty for value in step.inputs]):
                if any([value in needed for value in step.outputs]):
                    self._analysis.spread(step, dirty)
                if any([value in variants for value in step.inputs]):
                    _compute(variants, step)
                    for value in self._analysis.known.assumes_finite.get(step, ()):
                        variants.fail_unless_finite(value)
                if self.is_routed and not all([v.dtype.is_floating_point for v in (*step.inputs, *step.outputs)]):
                    for value in step.outputs:
                        variants.narrow(value)
            for value in step.outputs:
                if value in batches:
                    _change(variants, value, np.array(list(changes[value])), batches.pop(value), masks[value])
            for value in self._freed_after.get(step, ()):
                variants.pop(value, None)
        variants.read_checks()
        return variants


def differences(batches: dict[Value, Tensor]) -> list[Mask]:
    """Where each batch differs from its value. They reach the host in one read."""
    found = [other_bits(batch, value.tensor()) for value, batch in batches.items()]
    if len(found) > 1 and not found[0].is_cpu:
        parts = (
            torch.cat([each.flatten().to(found[0].device) for each in found]).cpu().split([f.numel() for f in found])
        )
        found = [part.view(each.shape) for part, each in zip(parts, found, strict=True)]
    return [compact(each.cpu().numpy()) for each in found]


def _change(variants: Variants, value: Value, numbers: Flat, batch: Tensor, found: Mask) -> None:
    """Replace the value in some variants. Others may have changed it further up."""
    if batch.is_floating_point():  # Rows that hold NaN or infinity would mostly be computed in vain.
        variants.fail_unless(
            numbers, (batch.isfinite() | ~other_bits(batch, value.tensor())).reshape(len(batch), -1).all(1)
        )
    old = variants.dirty.pop(value, np.zeros((variants.count, *[1] * value.ndim), bool))
    mask = np.broadcast_to(old, (variants.count, *np.broadcast_shapes(old.shape[1:], found.shape[1:]))).copy()
    mask[numbers] = found
    if not mask.any():
        variants.pop(value, None)
        return
    variants.dirty[value] = compact(mask)
    rows = variants.wanted(
        [value], {*variants.varying(value), *(variants[value].rows.dims if value in variants else ())}
    )
    which, places = rows.places()
    own = np.flatnonzero(np.isin(which, numbers))
    inner = RowSet.at(
        value.shape, np.searchsorted(numbers, which[own]), {dim: each[own] for dim, each in places.items()}
    )
    values = picked(table_of(batch, rows.dims), inner.flat)
    if len(own) < len(which):
        values = variants.take(value, rows).index_copy(0, beside(values, own), values)
    variants.pop(value, None)
    variants.put(value, rows, values)


def _compute(variants: Variants, step: Step) -> None:
    outs = [value for value in step.outputs if variants.is_wanted(value)]
    if step.has_dynamic_shape:
        whole(variants, step, outs)
    elif outs and (step.draws or any([value.strides is None for value in (*step.inputs, *step.outputs)])):
        variants.failed.update(*map(variants.variants, step.inputs))
    elif outs:
        rule = ROW_RULES.get(step.name) or (elementwise if rule_for(step) in ELEMENTWISE else by_rows)
        try:
            is_done = rule(variants, step, outs)
        except (RuntimeError, IndexError):  # One variant may be at fault, or the op may not take a batch.
            is_done = False
        if not is_done:
            whole(variants, step, outs)
