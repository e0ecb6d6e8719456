"""Generate a `GraphModule` from some of a flow's nodes."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from graphsurgeon import _torch
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._tape import fx_runtime
from graphsurgeon._tape.fx_view import FxBuilder
from graphsurgeon._tape.report import COMPUTED, Report
from graphsurgeon._tape.tape import GRAD, GUARD, LAYOUT_GUARD, Node

Special = Callable[["Emitter", Node], None]


class Emitter(FxBuilder):
    def __init__(self, flow: DryFlow, inputs: Sequence[int], shares_history: bool = False) -> None:
        """The module takes the tensors of `inputs`. With `shares_history`, an inner `autograd.grad` frees nothing."""
        tape = flow.tape
        super().__init__(tape, flow.dry.recording.state.externals, tape.metas, Report(tape, {}, COMPUTED, (), {}))
        self._flow, self._shares_history = flow, shares_history
        self.special: dict[int, Special] = {}  # By index: what to emit in place of a node.
        self.apart: set[int] = set()  # The slots that get a copy of their node's result.
        self.originals: dict[int, fx.Node] = {}  # By those slots: the result itself.
        names = flow.dry.sites.argument_leaves
        for slot in inputs:
            name = self._names.create_name(names.get(slot - tape.arguments.outputs.start, "value"), None)
            self._nodes[slot] = self.graph.placeholder(name)
            self._describe(self._nodes[slot], "input", None, [slot])
            self._nodes[slot].meta["name"] = names.get(slot - tape.arguments.outputs.start, name)

    def _slot(self, slot: int) -> fx.Node:
        return super()._slot(self._flow.real[slot])

    def get(self, slot: int) -> fx.Node:
        return self._slot(slot)

    def put(self, slot: int, made: fx.Node) -> None:
        self._nodes[self._flow.real[slot]] = made

    def call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self._helper(function, *args)

    def constant(self, value: Tensor) -> fx.Node:
        return self._attribute(f"folded{len(self._attributes)}", value)

    def copy(self, made: fx.Node) -> fx.Node:
        return self._helper(lazy_copy, made)

    def add_plain(self, node: Node) -> None:
        if node.kind in (GUARD, LAYOUT_GUARD):
            self._add_guard(node)
        else:
            self._add_op(node)

    def _call(self, node: Node, name: str) -> fx.Node:
        made = super()._call(node, name)
        if node.kind is GRAD and self._shares_history:
            made.update_kwarg("retain_graph", True)
        return made

    def add(self, nodes: Sequence[Node]) -> None:
        for region, run in itertools.groupby(nodes, lambda node: node.modes.region):
            if region is not None:
                self._add_checkpointed(list(run))
                continue
            for node in run:
                self.special.get(node.index, Emitter.add_plain)(self, node)
                for slot in sorted(self.apart.intersection(node.outputs)):
                    self.originals[slot] = self.get(slot)
                    self.put(slot, self.copy(self.get(slot)))

    def _add_checkpointed(self, nodes: list[Node]) -> None:
        flow = self._flow
        made = [slot for node in nodes for slot in node.outputs]
        taken = list(dict.fromkeys(flow.real[slot] for node in nodes for slot in node.inputs).keys() - made)
        later = (node.inputs for node in self._tape.nodes[nodes[-1].index + 1 :])
        given = sorted({flow.real[slot] for slots in later for slot in slots}.intersection(made))
        inner = Emitter(flow, taken, self._shares_history)
        for node in nodes:
            inner.add_plain(node)
        block = inner.finish(tuple(map(inner.get, given))).forward
        written = {self._tape.storages[slot] for node in flow.nodes for slot in node.writes}
        is_state = [self._tape.storages[slot] in written for slot in taken]

        def run(*tensors: Tensor) -> Any:
            # `checkpoint` saves its arguments, and would object to state that the block itself updates.
            saved = [tensor for tensor, skip in zip(tensors, is_state, strict=True) if not skip]
            return checkpoint(lambda *_: block(*tensors), *saved, use_reentrant=False)

        results = self._helper(fx_runtime.named("checkpointed", run), *map(self.get, taken))
        for position, slot in enumerate(given):
            self._nodes[slot] = self._helper(operator.getitem, results, position)

    def result(self, shared: Callable[[int], Any] = lambda storage: None) -> Any:
        """The call's result, with the tensors that it assigns if there are any.

        `shared` gives, for a recorded storage, the one that now stands for it: None if it is its own and this call's,
        or `KEPT` if it outlives the call. What was distinct and is now shared gets a copy.
        """
        flow, storages = self._flow, self._tape.storages
        self._writers([*flow.outputs, *flow.assigned])
        owners: dict[Any, int] = {}
        for slot in dict.fromkeys((*flow.outputs, *flow.assigned)):
            now = shared(storages[slot]) or storages[slot]
            if now is KEPT or owners.setdefault(now, storages[slot]) != storages[slot]:
                self._nodes[slot] = self.copy(self.get(slot))
        output = self._value(self._tape.result.result, self._tape.result.outputs)
        return output if flow.dry.effects is None else (output, tuple(map(self.get, flow.assigned)))

    def value(self, template: Any, leaves: Sequence[fx.Node]) -> Any:
        """An fx argument for a template over nodes that stand for no slot."""
        first = len(self._flow.real)
        self._flow.real += range(first, first + len(leaves))
        self._nodes.update(enumerate(leaves, first))
        return self._value(template, range(first, first + len(leaves)))

    def finish(self, output: Any) -> fx.GraphModule:
        self.graph.output(output).meta.update(op="output")
        module = self.module()
        module.meta["paths"] = self.paths
        return module

    def unpack(self, made: fx.Node, node: Node) -> None:
        self._describe(made, node.name, node, node.outputs)
        self._unpack(made, node.result, node, made.name)


KEPT = object()


def lazy_copy(tensor: Tensor) -> Tensor:
    """It keeps the history and the kind of a tensor that was made under other modes than the call's."""
    if torch.is_grad_enabled():
        return _torch.lazy_clone(tensor)
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        return _torch.lazy_clone(tensor)
