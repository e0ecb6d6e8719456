"""The pass that keeps the recorded values of nodes that depend on no input, weight or buffer."""

from collections.abc import Iterator

from graphsurgeon._graphs.tape.tape import OP, Node
from graphsurgeon._train.rewrite.flow import KEPT, Flow
from graphsurgeon._train.rewrite.passes import TapeStage, tape_pass


@tape_pass(TapeStage.SIMPLIFY)
def fold_constants(flow: Flow) -> Iterator[Node]:
    for node in flow.nodes:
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
            yield node
