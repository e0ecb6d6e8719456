"""The pass that runs once what the graph computes several times."""

from collections.abc import Hashable

from graphsurgeon._graphs.kernels.facts import updates_statistics
from graphsurgeon._graphs.kernels.graph import ASSUMED, CHECK, OVERLAY, SUM, KernelGraph, Step, Value, values_in
from graphsurgeon._graphs.kernels.numbering import Numbering, kernel_key
from graphsurgeon._graphs.kernels.passes.simplify import fills_in


def merge_repeats(graph: KernelGraph) -> KernelGraph:
    """Steps that draw random numbers or check a value never merge."""
    numbers, fills = Numbering(), fills_in(graph)
    same: dict[Value, Value] = {}
    seen: dict[Hashable, Step] = {}
    steps = []
    for step in graph.steps:
        step = step.reading(same)
        if step.name == SUM and len(step.args) == 1:
            same[step.out] = step.args[0]
            continue
        if step.name == ASSUMED:
            claimed, other = step.args
            if claimed is not other:
                same.update({old: other for old, new in same.items() if new is claimed} | {claimed: other})
        elif not (step.draws or step.name == CHECK or (step.is_free and not step.inputs)):
            first = seen.setdefault(_key(step, numbers, fills), step)
            if first is not step and not _updates(step):
                same.update(zip(step.outputs, first.outputs, strict=True))
                continue
            if first is not step:  # It still has to update its statistics.
                same.update(zip(values_in(step.result), values_in(first.result), strict=True))
        steps.append(step)
    return graph.with_steps(steps, same)


def _updates(step: Step) -> bool:
    return step.facts is not None and updates_statistics(step.facts, step.args)


def _key(step: Step, numbers: Numbering, fills: dict[Value, float]) -> Hashable:
    if step.out in fills:
        return repr(fills[step.out]), step.out.kind
    args = list(step.args)
    if step.name == OVERLAY:
        args += [*step.args[1].placement, *step.out.placement]
    elif step.facts is not None and _updates(step):  # In training, a norm's result does not depend on its statistics.
        for position, _ in step.facts.statistics:
            args[position] = args[position] is None
    key = kernel_key(step.facts or step.name, step.name, args, step.kwargs, numbers.__getitem__)
    return key, *[value.kind for value in step.outputs]
