"""The dimensions that an op treats apart, with the same function at every position, read off its element rule."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.analysis import everything, rule_for
from graphsurgeon._graphs.elements.relations import MIXED, Shape
from graphsurgeon._graphs.elements.rules.table import Known, dense
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.graph import Step, Value, outputs_of, substituted, values_in


class Alongside(NamedTuple):
    """How a kernel's operands line up with its results."""

    shapes: list[Shape]  # Of the results. It is () for one that the first operand does not reach.
    apart: list[int]  # The dimensions that it treats apart. They are the same in every other result.
    operands: list[dict[int, int]]  # For those of them that an operand runs along: its own dimension.


class _Like(NamedTuple):
    """All that matters of an operand."""

    shape: Shape
    dtype: torch.dtype


def alongside(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Alongside | None:
    """Anything with a shape and a dtype may stand for a tensor. None if the kernel's rule or its shapes are unknown."""
    return _alongside(facts, frozen(args), frozen(list(kwargs.items())))


def frozen(argument: Tree) -> Any:
    """A kernel's argument as a key, which holds no tensor."""
    if type(argument) in (list, tuple):
        return tuple(map(frozen, argument))
    return _Like(tuple(argument.shape), argument.dtype) if hasattr(argument, "shape") else argument


def _valued(argument: Any) -> Tree:
    if type(argument) is not _Like:
        return list(map(_valued, argument)) if type(argument) is tuple else argument
    value = Value(meta := torch.empty(argument.shape, dtype=argument.dtype, device="meta"))
    value.held = meta
    return value


@functools.lru_cache(maxsize=4096)
def _alongside(facts: Facts, args: Any, kwargs: Any) -> Alongside | None:
    with _torch.no_dispatch_modes(), _torch.bare_kernels():
        step = Step(facts.name, [], [], None).with_args(_valued(args), dict(_valued(kwargs)))
        named = {name: substituted(argument, Value.tensor) for name, argument in step.kwargs.items()}
        try:
            results = outputs_of(facts.call(*substituted(step.args, Value.tensor), **named), ())
        except (RuntimeError, ValueError, IndexError):
            return None
        step.facts, step.outputs = facts, list(map(Value, results))
        step.result = step.outputs
        return _of_step(step) if results and step.out.size else None


def _of_step(step: Step) -> Alongside | None:
    has_mask = any([index.dtype in (torch.bool, torch.uint8) for index in values_in([step["indices"]])])
    if step.has_dynamic_shape or has_mask or rule_for(step) is dense:  # The rule would read the mask.
        return None
    apart = lined_up(step)
    operands = [{dim: own[value] for dim, own in apart.items() if value in own} for value in step.inputs]
    return Alongside([value.shape if value in step.outputs else () for value in step.result], list(apart), operands)


def lined_up(step: Step) -> dict[int, dict[Value, int]]:
    """For each dimension that it treats apart, the inputs that run along it. It trims the step's `outputs`."""
    known = Known()
    known.free.update({value: everything(value) for value in step.inputs})
    links = [link for link in rule_for(step)(step, known) if type(link[0]) is Value and link[0].size and link[1].size]
    reached = {step.out, *(target for source, target, *_ in links if source is step.inputs[0])}
    step.outputs = [out for out in step.outputs if out in reached]
    links = [link for link in links if link[1] in step.outputs]
    found = {dim: _along(step, links, dim, step in known.bounds) for dim in range(step.out.ndim)}
    return {dim: sources for dim, sources in found.items() if sources}


def _along(step: Step, links: list[Any], dim: int, is_loose: bool) -> dict[Value, int]:
    """The inputs that run along a dimension of the results, each with its own. Empty if the op mixes along it."""
    found: dict[Value, int | None] = {}
    size = step.out.shape[dim]
    if any([out.shape[dim : dim + 1] != (size,) for out in step.outputs]):
        return {}
    for source, _, *relations in links:
        own: int | None = dim
        for relation in reversed(relations):
            own = own if own is None or own == MIXED or relation is None else relation.source_of(own)
        is_wrong = own == MIXED or (is_loose if own is None else source.shape[own : own + 1] != (size,))
        if is_wrong or found.setdefault(source, own) != own:
            return {}
    return {source: own for source, own in found.items() if own is not None}
