"""`Graph`: a recorded call for people and for other tools."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from graphsurgeon._graphs.tape.changes import NodeChanges
from graphsurgeon._graphs.tape.fx_view import FxBuilder
from graphsurgeon._graphs.tape.report import RunReport
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Meta, Tape

if TYPE_CHECKING:
    import networkx
    import torch.fx


class Graph:
    """The structure of a run. It refers to the model's weights, and holds no activations."""

    def __init__(
        self,
        tape: Tape,
        sites: Sites,
        externals: dict[int, Tensor],
        metas: list[Meta],
        changes: NodeChanges,
        report: RunReport,
    ) -> None:
        self._tape = tape
        self._builder = lambda: FxBuilder(tape, externals, metas, report).add_whole_call(sites, changes)

    @cached_property
    def fx(self) -> torch.fx.GraphModule:
        """The call as a `GraphModule` that takes the same arguments and shares the model's weights and buffers.

        It raises if its inputs break a guard, such as a branch or a shape that the recording relied on.
        """
        return self._builder().module()

    def to_networkx(self) -> networkx.DiGraph:
        """A new graph with the nodes of `fx` that carry tensors, and an edge from each to its users.

        Every node has `op`, `module`, `source`, `shape`, `dtype`, `flops`, `bytes` and `status`.
        """
        import networkx

        graph = networkx.DiGraph()
        origins: dict[torch.fx.Node, list[str]] = {}  # Helper nodes are left out, and pass their inputs on.
        for node in self._builder().graph.nodes:
            inputs = [name for source in node.all_input_nodes for name in origins[source]]
            if "op" not in node.meta:
                origins[node] = list(dict.fromkeys(inputs))
                continue
            origins[node] = [node.name]
            graph.add_node(node.name, **{key: node.meta[key] for key in _ATTRIBUTES})
            writers = [writer.name for writer in node.meta.get("after", ())]
            graph.add_edges_from((name, node.name) for name in (*inputs, *writers))
        return graph

    def __repr__(self) -> str:
        return f"Graph({len(self._tape.node_names)} ops)"


_ATTRIBUTES = ("op", "module", "source", "shape", "dtype", "flops", "bytes", "status")
