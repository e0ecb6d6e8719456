"""The pass that drops what no output depends on."""

from graphsurgeon._graphs.kernels.graph import CHECK, KernelGraph, Step, Value, places_of

# Their `output_mask` says which of their results to compute.
_MASKED = frozenset(
    "convolution_backward native_layer_norm_backward native_batch_norm_backward native_group_norm_backward".split()
)


def drop_dead(graph: KernelGraph) -> KernelGraph:
    """Checks and random draws stay, even if nothing reads them."""
    live = set(graph.outputs)
    steps = []
    for step in reversed(graph.steps):
        if step.draws or step.name == CHECK or not live.isdisjoint(step.outputs):
            if step.name in _MASKED and not live.issuperset(step.outputs):
                step = _trimmed(step, live)
            live.update(step.inputs)
            steps.append(step)
    return graph.with_steps(steps[::-1])


def _trimmed(step: Step, live: set[Value]) -> Step:
    assert step.facts is not None
    args = list(step.args)
    args[places_of(step.facts)["output_mask"][0]] = [value in live for value in step.result]
    return step.giving([value if value in live else None for value in step.result], args)
