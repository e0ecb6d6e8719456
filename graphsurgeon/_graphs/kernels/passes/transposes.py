"""The pass that cancels transposes and factors of one, and computes on a broadcast gradient before it is expanded.

Every element keeps its bits. It waits for the cut, since it can make parallel backward passes look different.
"""

from collections.abc import Mapping

import torch

from graphsurgeon._graphs.kernels.graph import KernelGraph, Step, Value
from graphsurgeon._graphs.kernels.passes import PASSES, KernelStage
from graphsurgeon._graphs.kernels.sizes.shapes import broadcast
from graphsurgeon._graphs.kernels.sizes.symbols import packed_strides

aten = torch.ops.aten


@PASSES.add(KernelStage.HALVED)
def trim_views(graph: KernelGraph) -> KernelGraph:
    return graph.rewritten(_trimmed)


def _trimmed(step: Step, makers: Mapping[Value, Step]) -> Value | list[Step] | None:
    facts = step.facts
    if facts is None or len(step.outputs) != 1 or not step.inputs or step.draws or facts.writes:
        return None
    out, source = step.out, step.inputs[0]
    if any((value.dtype, value.device) != (out.dtype, out.device) for value in step.inputs):
        return None
    earlier = makers.get(source)
    if step.name == "t" and earlier is not None and earlier.name == "t":
        return earlier.inputs[0]
    is_by_one = step.name in ("mul", "div", "pow") and not step.kwargs and list(step.args) == [source, 1]
    if is_by_one and not out.dtype.is_complex:  # As in the slopes of `square` and of `softplus`.
        return source
    if not (step.is_gradient and facts.pointwise) or step.name == "clone":
        return None
    factors = [value for value in step.inputs if not _is_ones(value, makers)]
    if facts.op is aten.mul.Tensor and (len(step.inputs), len(factors)) == (2, 1) and not out.dtype.is_complex:
        return factors[0] if factors[0].shape == out.shape else [_expanded(step, factors[0])]
    narrow = {
        value: maker.inputs[0] for value in step.inputs if (maker := makers.get(value)) and maker.name == "expand"
    }
    if not narrow:
        return None
    smaller, small = step.reading(narrow), Value(out)
    small.shape = broadcast(value.shape for value in smaller.inputs)
    if small.shape == out.shape:
        return [smaller]
    small.strides, small.offset = packed_strides(small.shape), 0
    smaller.result, smaller.outputs = small, [small]
    return [smaller, _expanded(step, small)]


def _is_ones(value: Value, makers: Mapping[Value, Step]) -> bool:
    maker = makers.get(value)
    return maker is not None and maker.name == "full" and maker.args[1] == 1


def _expanded(step: Step, value: Value) -> Step:
    return step.replaced(aten.expand.default, value, list(step.out.shape))
