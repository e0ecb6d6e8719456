"""The pass that turns sums into additions, each as early as it can run, so that no term waits in memory."""

from collections import Counter, defaultdict

import torch

from graphsurgeon._graphs.kernels.graph import SUM, KernelGraph, Step, Value
from graphsurgeon._graphs.kernels.passes.simplify import fills_in

aten = torch.ops.aten
# A product, and the kernel that adds it to a total in the same pass over memory.
_ACCUMULATING = {aten.mm.default: aten.addmm.default, aten.mul.Tensor: aten.addcmul.default}


def expand_sums(graph: KernelGraph) -> KernelGraph:
    reads = Counter([*graph.outputs, *(value for step in graph.steps for value in step.inputs)])
    waiting: dict[Value, list[Step]] = defaultdict(list)  # By term, the sums that it is in.
    missing: dict[Step, int] = {}
    for step in graph.steps:
        if step.name == SUM:
            missing[step] = len(step.inputs)
            for value in step.inputs:
                waiting[value].append(step)
    totals: dict[Step, Value] = {}
    steps: list[Step] = []
    fills = fills_in(graph)

    def arrive(values: list[Value]) -> None:
        while values:
            term = values.pop()
            for step in waiting.pop(term, ()):
                missing[step] -= 1
                if step not in totals:
                    totals[step] = term
                    continue
                out = Value(step.out) if missing[step] else step.out
                if steps and reads[term] == 1 and (op := _accumulating(steps[-1], term, fills)):
                    product = steps.pop()
                    steps.append(product.replaced(op, totals[step], *product.args[-2:], out=out, **product.kwargs))
                else:
                    steps.append(step.replaced(aten.add.Tensor, totals[step], term, out=out))
                totals[step] = out
                values += [] if missing[step] else [out]

    made = graph.makers()
    arrive([value for value in waiting if value not in made])
    for step in graph.steps:
        if step.name != SUM:
            steps.append(step)
            arrive(list(step.outputs))
    return graph.with_steps(steps)


def _accumulating(step: Step, term: Value, fills: dict[Value, float]) -> object | None:
    if step.facts is None or step.outputs != [term]:
        return None
    is_scaled = step.facts.op is aten.addcmul.default and fills.get(step.args[0]) == 0  # A product times a number.
    if len(step.inputs) != 2 + is_scaled:
        return None
    is_plain = all((value.dtype, value.device) == (term.dtype, term.device) for value in step.inputs)
    return (step.facts.op if is_scaled else _ACCUMULATING.get(step.facts.op)) if is_plain else None
