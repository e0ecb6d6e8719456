"""The pass that keeps the recorded values of nodes that depend on no input, weight or buffer."""

from graphsurgeon._graphs.tape.tape import OP
from graphsurgeon._train.rewrite.flow import KEPT, AnyFlow
from graphsurgeon._train.rewrite.passes import PASSES, TapeStage


@PASSES.add(TapeStage.SIMPLIFY)
def fold_constants(flow: AnyFlow) -> AnyFlow:
    flow = flow.fork()
    nodes, flow.nodes = flow.nodes, []
    for node in nodes:
        values = {slot: v for slot in node.outputs if (v := flow.values[slot]) is not None and not v.requires_grad}
        if (
            node.kind is OP
            and not (node.draws or node.writes or flow.groups(node))
            and all(flow.real[slot] in flow.constants for slot in node.inputs)
            and len(values) == len(node.outputs)
        ):
            flow.constants.update(values)
            flow.shared.update((flow.storages[slot], KEPT) for slot in values)
            flow.drop(node, f"folded {flow.name(node)} into a constant")
        else:
            flow.nodes.append(node)
    return flow
