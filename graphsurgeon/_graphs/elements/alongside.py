"""The dimensions that an op treats apart, with the same function at every position, read off its element rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.analysis import everything, rule_for
from graphsurgeon._graphs.elements.relations import MIXED, Shape
from graphsurgeon._graphs.elements.rules.table import Known, dense
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.graph import Step, Value, outputs_of, values_in


class Alongside(NamedTuple):
    """How a kernel's operands line up with its results."""

    shapes: list[Shape]  # Of the results. It is () for one that the first operand does not reach.
    apart: list[int]  # The dimensions that it treats apart. They are the same in every other result.
    operands: list[dict[int, int]]  # For those of them that an operand runs along: its own dimension.


def alongside(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Alongside | None:
    """For a kernel on meta tensors. None if its rule or its shapes are unknown."""

    def valued(argument: Tree) -> Tree:
        if type(argument) in (list, tuple):
            return list(map(valued, argument))
        if not isinstance(argument, Tensor):
            return argument
        value = Value(argument)
        value.device = torch.device("cpu")
        return value

    try:
        results = outputs_of(facts.call(*args, **kwargs), ())
    except (RuntimeError, ValueError, IndexError):
        return None
    step = Step(facts.name, valued(args), [], None)
    step.facts, step.kwargs, step.outputs = facts, {k: valued(v) for k, v in kwargs.items()}, valued(results)
    step.inputs, step.result = values_in([*step.args, *step.kwargs.values()]), step.outputs
    if not results or not step.out.size or step.has_dynamic_shape or rule_for(step) is dense:
        return None
    if isinstance(step["indices"], list) and any(
        [v.dtype in (torch.bool, torch.uint8) for v in values_in(step["indices"])]
    ):
        return None  # Its rule reads the mask.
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
