"""Generate a `GraphModule` from a flow."""

from collections.abc import Callable
from typing import Any

from torch import fx

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.fx_view import FxBuilder
from graphsurgeon._graphs.tape.report import COMPUTED, RunReport
from graphsurgeon._graphs.tape.tape import GRAD, Node
from graphsurgeon._train.rewrite.flow import KEPT, Flow, Helper, tracked_copy


def graph_of(flow: Flow, pack: Callable[[list[fx.Node]], Tree] = list) -> fx.GraphModule:
    """It takes the flow's inputs, and gives what `pack` makes of a list of its outputs."""
    emitter = _Emitter(flow)
    emitter.graph.output(pack(emitter.results())).meta.update(op="output")
    return emitter.module()


class _Emitter(FxBuilder):
    """Writes a flow's nodes into a graph."""

    def __init__(self, flow: Flow) -> None:
        tape = flow.tape
        super().__init__(tape, flow.externals, flow.metas, RunReport(tape, {}, COMPUTED, (), {}))
        self._flow, self._storages = flow, flow.storages
        for slot in flow.inputs:
            name = flow.arguments.get(slot) or tape.labels.get(slot) or "value"
            made = self._nodes[slot] = self.graph.placeholder(self._names.create_name(name, None))
            self._describe(made, "parameter" if slot in tape.labels else "input", None, [slot])
            made.meta["name"] = name
        for node in flow.nodes:
            if isinstance(node, Helper):
                self._add_helper(node)
            else:
                self._add_op(node)

    def _slot(self, slot: int) -> fx.Node:
        slot = self._flow.real[slot]
        if slot in self._flow.constants and slot not in self._nodes:
            self._nodes[slot] = self._attribute(f"folded{len(self._attributes)}", self._flow.constants[slot])
        return super()._slot(slot)

    def _add_helper(self, node: Helper) -> None:
        made = self._helper(node.func, *(self._value(arg, node.inputs) for arg in node.args))
        if node.beside is not None:
            made.meta.update(spliced=True, beside=self._slot(node.beside))
        if node.stands_for is None:
            self._nodes.update(dict.fromkeys(node.outputs, made))
        else:
            self._describe(made, node.stands_for.name, node.stands_for, node.outputs)
            self._unpack(made, node.stands_for.result, node, made.name)

    def _call(self, node: Node, name: str) -> fx.Node:
        made = super()._call(node, name)
        if node.kind is GRAD and self._flow.shares_history:
            made.update_kwarg("retain_graph", True)
        return made

    def results(self) -> list[fx.Node]:
        """What was distinct and now shares memory gets a copy."""
        flow, storages = self._flow, self._storages
        self._writers(flow.outputs)
        owners: dict[Any, int] = {}
        given = {}
        for slot in dict.fromkeys(flow.outputs):
            now = storages[slot]
            while now in flow.shared:
                now = flow.shared[now]
            is_shared = now is KEPT or owners.setdefault(now, storages[slot]) != storages[slot]
            given[slot] = self._helper(tracked_copy, self._slot(slot)) if is_shared else self._slot(slot)
        return [given[slot] for slot in flow.outputs]
