"""The pass that drops what nothing uses."""

from graphsurgeon._train.rewrite.flow import AnyFlow
from graphsurgeon._train.rewrite.passes import PASSES, TapeStage


@PASSES.add(TapeStage.DROP)
def drop_dead(flow: AnyFlow) -> AnyFlow:
    """Writes to older memory, and random draws, stay even if their results are unused."""
    wanted = [*flow.outputs, *(slot for claim in flow.claims for slot in (claim.slot, claim.first))]
    roots = flow.sources(wanted, len(flow.tape.nodes)) | {node.index for node in flow.nodes if flow.has_effects(node)}
    live, flow = flow.with_ancestors(roots), flow.fork()
    for node in flow.nodes:
        if node.index not in live:
            flow.drop(node, f"removed {flow.name(node)}: nothing uses it")
    flow.nodes = [node for node in flow.nodes if node.index in live]
    return flow
