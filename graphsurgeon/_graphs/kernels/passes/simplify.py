"""The pass that says each thing in one way, so that the other passes see what is alike."""

from typing import Any

import torch

from graphsurgeon._base import _torch
from graphsurgeon._graphs.kernels.facts import FILLS
from graphsurgeon._graphs.kernels.graph import OVERLAY, RENAME, RESHAPES, SUM, KernelGraph, Step, Value
from graphsurgeon._graphs.kernels.passes import PASSES, KernelStage
from graphsurgeon._graphs.kernels.sizes.symbols import SYMBOLIC
from graphsurgeon._graphs.kernels.strides import overlaps

aten = torch.ops.aten
_SHAPE_SAYS_ALL = RESHAPES | {"expand", "slice"}
_FILL_ARGUMENTS = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "scalar_tensor": 0}


@PASSES.add(KernelStage.RECORDED)
def simplify(graph: KernelGraph) -> KernelGraph:
    """Renamings go, `ones_like` and its kin stop reading their argument, and gradients that are added become sums."""
    return graph.rewritten(lambda step, _: step.inputs[-1] if _passes_on(step) else [_simplified(step)])


def _passes_on(step: Step) -> bool:
    if step.name == OVERLAY:
        return step.args[1].lies_as(step.out)
    return step.name == RENAME or (step.name in _SHAPE_SAYS_ALL and step.inputs[0].kind == step.out.kind)


def _simplified(step: Step) -> Step:
    facts = step.facts
    if facts is None or len(step.outputs) != 1:
        return step
    out = step.out
    if facts.reshapes:
        return step.replaced(getattr(getattr(aten, facts.name), _overload(facts.op)), *step.args, **step.kwargs)
    if facts.free and not facts.view:
        return step.replaced(aten.empty_strided.default, list(out.shape), list(out.strides or ()), **_like(out))
    fill = step.args[_FILL_ARGUMENTS[step.name]] if step.name in _FILL_ARGUMENTS else FILLS.get(step.name)
    if fill is not None and type(fill) is not Value and not overlaps(out.shape, out.strides or ()):
        return step.replaced(aten.full.default, list(out.shape), fill, **_like(out))
    is_sum = step.is_gradient and step.name == "add" and not step.kwargs and len(step.inputs) == len(step.args)
    if is_sum and out.dtype.is_floating_point and all(value.kind == out.kind for value in step.inputs):
        return step.replaced(SUM, *step.args)
    is_plain = all(value.dtype == out.dtype for value in step.inputs) and not (step.draws or step.kwargs)
    if facts.writes == [(0, "self")] and is_plain and facts.pointwise:
        op = getattr(getattr(aten, facts.name, None), _overload(facts.op), None)  # As `mul` for `mul_`.
        if op is not None and _torch.signature(op) == _torch.signature(facts.op):
            return step.replaced(op, *step.args)
    return step


def _overload(op: _torch.OpOverload) -> str:
    return "int" if op is aten.transpose_.default else op.name().partition(".")[2] or "default"


def _like(value: Value) -> dict[str, Any]:
    return {"dtype": value.dtype, "device": value.device}


def fills_in(graph: KernelGraph) -> dict[Value, float]:
    """The real values whose elements are all one known number."""
    fills: dict[Value, float] = {}
    for step in graph.steps:
        if len(step.outputs) != 1 or step.facts is None or step.out.dtype.is_complex:
            continue
        if step.facts.op is aten.full.default and type(step.args[1]) not in SYMBOLIC:
            fills[step.out] = step.args[1]
        elif step.facts.view and (source := step.inputs[0]) in fills and source.dtype == step.out.dtype:
            fills[step.out] = fills[source]
    return fills
