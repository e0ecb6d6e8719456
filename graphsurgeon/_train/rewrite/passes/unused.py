"""The pass that drops what nothing uses."""

from collections.abc import Iterator

from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.passes import TapeStage, tape_pass


@tape_pass(TapeStage.DROP)
def drop_dead(flow: Flow) -> Iterator[Node]:
    live = flow.live()
    for node in flow.nodes:
        if node.index in live:
            yield node
        else:
            flow.drop(node, f"removed {flow.name(node)}: nothing uses it")
