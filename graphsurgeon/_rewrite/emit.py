"""Generate a `GraphModule` from some of a flow's nodes."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._rewrite.flow import KEPT, DryFlow, Helper, tracked_copy
from graphsurgeon._tape import fx_runtime
from graphsurgeon._tape.fx_view import FxBuilder
from graphsurgeon._tape.report import COMPUTED, Report
from graphsurgeon._tape.tape import GRAD, GUARD, LAYOUT_GUARD, Node


class Emitter(FxBuilder):
    """Builds a `GraphModule` that runs the nodes of a flow that are added to it."""

    def __init__(self, flow: DryFlow, inputs: Sequence[int]) -> None:
        """The module takes the tensors of `inputs`."""
        tape = flow.tape
        super().__init__(tape, flow.dry.recording.state.externals, flow.metas, Report(tape, {}, COMPUTED, (), {}))
        self._flow, self._storages = flow, flow.storages
        names = flow.dry.sites.argument_leaves
        for slot in inputs:
            name = self._names.create_name(names.get(slot - tape.arguments.outputs.start, "value"), None)
            self._nodes[slot] = self.graph.placeholder(name)
            self._describe(self._nodes[slot], "input", None, [slot])
            self._nodes[slot].meta["name"] = names.get(slot - tape.arguments.outputs.start, name)

    def _slot(self, slot: int) -> fx.Node:
        slot = self._flow.real[slot]
        if slot in self._flow.constants and slot not in self._nodes:
            self._nodes[slot] = self._attribute(f"folded{len(self._attributes)}", self._flow.constants[slot])
        return super()._slot(slot)

    def get(self, slot: int) -> fx.Node:
        return self._slot(slot)

    def put(self, slot: int, made: fx.Node) -> None:
        self._nodes[self._flow.real[slot]] = made

    def call(self, function: Callable[..., Tree], *args: Any) -> fx.Node:
        return self._helper(function, *args)

    def copy(self, made: fx.Node) -> fx.Node:
        return self._helper(tracked_copy, made)

    def _add_node(self, node: Node) -> None:
        if isinstance(node, Helper):
            self._add_helper(node)
        elif node.kind in (GUARD, LAYOUT_GUARD):
            self._add_guard(node)
        else:
            self._add_op(node)

    def _add_helper(self, node: Helper) -> None:
        made = self._helper(node.func, *(self._value(arg, node.inputs) for arg in node.args))
        if node.beside is not None:
            made.meta.update(spliced=True, beside=self.get(node.beside))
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

    def add(self, nodes: Sequence[Node]) -> None:
        for region, run in itertools.groupby(nodes, lambda node: node.modes.region):
            if region is not None:
                self._add_checkpointed(list(run))
                continue
            for node in run:
                self._add_node(node)

    def _add_checkpointed(self, nodes: list[Node]) -> None:
        flow = self._flow
        made = [slot for node in nodes for slot in node.outputs]
        taken = list(dict.fromkeys(flow.real[slot] for node in nodes for slot in node.inputs).keys() - made)
        later = (node.inputs for node in self._tape.nodes[nodes[-1].index + 1 :])
        given = sorted({flow.real[slot] for slots in later for slot in slots}.intersection(made))
        inner = Emitter(flow, taken)
        for node in nodes:
            inner._add_node(node)
        block = inner.finish(tuple(map(inner.get, given))).forward
        written = {flow.storages[slot] for node in flow.nodes for slot in node.writes}
        is_state = [flow.storages[slot] in written for slot in taken]

        def run(*tensors: Tensor) -> Tree:
            # `checkpoint` saves its arguments, and would object to state that the block itself updates.
            saved = [tensor for tensor, skip in zip(tensors, is_state, strict=True) if not skip]
            return checkpoint(lambda *_: block(*tensors), *saved, use_reentrant=False)

        results = self._helper(fx_runtime.named("checkpointed", run), *map(self.get, taken))
        for position, slot in enumerate(given):
            self._nodes[slot] = self._helper(operator.getitem, results, position)

    def result(self) -> Tree:
        """The call's result, with the tensors that it assigns if there are any.

        What was distinct and now shares memory gets a copy.
        """
        flow, storages = self._flow, self._storages
        self._writers([*flow.outputs, *flow.assigned])
        owners: dict[Any, int] = {}
        given = {}
        for slot in dict.fromkeys((*flow.outputs, *flow.assigned)):
            now = storages[slot]
            while now in flow.shared:
                now = flow.shared[now]
            is_shared = now is KEPT or owners.setdefault(now, storages[slot]) != storages[slot]
            given[slot] = self.copy(self.get(slot)) if is_shared else self.get(slot)
        output = self.value(self._tape.result.result, [given[slot] for slot in flow.outputs])
        return output if flow.dry.effects is None else (output, tuple(given[slot] for slot in flow.assigned))

    def value(self, template: Template, leaves: Sequence[fx.Node]) -> Tree:
        """An fx argument for a template over nodes that stand for no slot."""
        first = len(self._flow.real)
        self._flow.real += range(first, first + len(leaves))
        self._nodes.update(enumerate(leaves, first))
        return self._value(template, range(first, first + len(leaves)))

    def finish(self, output: Tree) -> fx.GraphModule:
        self.graph.output(output).meta.update(op="output")
        module = self.module()
        module.meta["paths"] = self.paths
        return module
