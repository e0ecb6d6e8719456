"""A run as a graph of kernels. Its nodes are played back under a `Lowering`, so little is computed again."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.backends import without_vendor_kernels
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.analysis import Analysis
from graphsurgeon._graphs.elements.rules.table import Cuts
from graphsurgeon._graphs.kernels.fused import RECURRENT
from graphsurgeon._graphs.kernels.graph import KernelGraph, Value
from graphsurgeon._graphs.kernels.lowering import Lowering
from graphsurgeon._graphs.kernels.snapshots import Snapshot
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, GRAD, GUARD, LAYOUT_GUARD, OP, Node
from graphsurgeon._runs.capture.roles import Role, describe
from graphsurgeon._runs.replay.execution import Execution
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.replay import Replay

_MAX_ANALYSES = 8
_READS_SIZES = frozenset("shape size len numel nelement".split())
_READS_TO_CHECK = frozenset({"one_hot"})


@dataclass(eq=False)
class Lowered:
    """A run as a graph of kernels, with the value of each slot. The steps' origins are the tape's nodes."""

    graph: KernelGraph
    values: dict[int, Value]  # By slot, as the slot's node gave it.
    guards: list[tuple[Node, list[Value]]]  # Those that read values or sizes.
    shared: list[Snapshot]  # Whose memory the values hold, and which the user may write to.
    _analyses: dict[Any, Analysis] = field(default_factory=dict)

    def __del__(self) -> None:
        self.graph.release()
        for analysis in self._analyses.values():
            analysis.evaluators.clear()

    @property
    def is_intact(self) -> bool:
        return all([snapshot.is_intact for snapshot in self.shared])

    def analysis(
        self, free: frozenset[Value], fixed: frozenset[Value] = frozenset(), cuts: Cuts = Cuts.ALL
    ) -> Analysis:
        known = self._analyses
        if (free, fixed, cuts) not in known:
            if len(known) >= _MAX_ANALYSES:
                del known[next(iter(known))]
            known[free, fixed, cuts] = Analysis(self.graph, free, fixed, cuts)
        return known[free, fixed, cuts]


def lower(held: Held) -> Lowered:
    """Raises `Inexact` if the recording does not cover the call."""
    if held.lowered is None or not held.lowered.is_intact:
        held.lowered = _Lowerer(held).finish()
    return held.lowered


class _Leaks(TorchFunctionMode):
    """Notices a tensor's values leaving PyTorch inside Python code that is one node."""

    found = False

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        described = describe(func)
        self.found = self.found or described.role is Role.ESCAPE or described.name == "tolist"
        return func(*args, **(kwargs or {}))


class _Lowerer(Execution):
    """Plays a run back node by node, and writes down the kernels as one graph."""

    def __init__(self, held: Held) -> None:
        super().__init__(held)
        self.held.results = held.results.copy()
        self._lowering = Lowering()
        self._first: dict[int, Value] = {}
        self._latest: dict[int, Value] = {}
        self._guards: list[tuple[Node, list[Value]]] = []
        self._passed = 0  # The nodes before this one are lowered.

    def finish(self) -> Lowered:
        self.run()
        self._pass_to(len(self.tape.nodes))
        graph = self._lowering.graph
        graph.inputs = [self._first[slot] for slot in self.tape.arguments.inputs]
        graph.outputs = [self._now(slot) for slot in self.tape.result.outputs]
        return Lowered(graph, self._first, self._guards, self.held.shared_snapshots())

    def _now(self, slot: int) -> Value:
        if slot not in self._latest:
            self._name(slot, self._lowering.source(self._values[slot]))
        self._latest[slot] = self._lowering.refreshed(self._latest[slot])
        return self._latest[slot]

    def _name(self, slot: int, value: Value) -> None:
        self._first[slot] = self._latest[slot] = value

    def _pass_to(self, index: int) -> None:
        """Catch up with the nodes that a replay does not call."""
        for node in self.tape.nodes[self._passed : index]:
            self._lowering.origin = node
            if node.kind is BOUNDARY:
                for source, slot in zip(node.inputs, node.outputs, strict=True):
                    is_same = slot in node.unpatchable and node.index > 0  # Its users go on reading the old name.
                    self._name(slot, self._now(source) if is_same else self._lowering.renamed(self._now(source)))
            elif node.kind is GUARD or (node.kind is LAYOUT_GUARD and node.name in _READS_SIZES):
                self._guards.append((node, [self._now(slot) for slot in node.inputs]))
        self._passed = max(self._passed, index)

    def _call(self, node: Node, tensors: list[Tensor], level: int) -> Tree:
        self._pass_to(node.index)
        self._passed = node.index + 1
        if len(set(map(id, tensors))) < len(set(node.inputs)):
            # One tensor under two names, of which a change may reach only one.
            names: dict[int, int] = {}
            pairs = zip(tensors, node.inputs, strict=True)
            tensors = [t if names.setdefault(id(t), s) == s or not _torch.is_dense(t) else t[...] for t, s in pairs]
            self.held.results.pop(node.index, None)
        if node.modes.autocast:
            torch.clear_autocast_cache()  # A cached cast would seem to come from nowhere.
        if node.name not in RECURRENT:
            return Replay._call(self, node, tensors, level)
        self.held.results.pop(node.index, None)
        with without_vendor_kernels():
            return Replay._call(self, node, tensors, level)

    def _protected(self, node: Node, tensors: list[Tensor]) -> Tree:
        call = super()._protected
        inputs = [self._now(slot) for slot in node.inputs]
        result, outputs = self._lowered(node, tensors, inputs, lambda: call(node, tensors), node.kind is FUNCTION)
        for slot, value in zip(node.outputs, outputs, strict=False):
            self._name(slot, value)
        return result

    def _change(self, node: Node, leaves: list[Tensor], refs: Sequence[int], level: int) -> None:
        self._pass_to(node.index + 1)
        change, slots, lowering = super()._change, [node.outputs[ref] for ref in refs], self._lowering
        known = [(leaf, self._now(slot)) for leaf, slot in zip(leaves, node.outputs, strict=True) if leaf is not None]

        def call() -> list[Tensor]:
            change(node, leaves, refs, level)
            return [self._values[slot] for slot in slots]

        for each in self.held.changes[node.index]:
            for tensor in each.tensors:
                lowering.graph.weights.append(lowering.source(tensor))
        is_python = any(each.function is not None for each in self.held.changes[node.index])
        tensors, outputs = self._lowered(node, [t for t, _ in known], [v for _, v in known], call, is_python)
        made = dict(zip(map(id, tree.flatten(tensors)[1]), outputs, strict=True))
        for slot, tensor in zip(slots, tensors, strict=True):
            self._name(slot, lowering.renamed(made[id(tensor)]))

    def _lowered(
        self, node: Node, tensors: list[Tensor], inputs: list[Value], call: Callable[[], Tree], is_python: bool
    ) -> tuple[Tree, list[Value]]:
        """Make a call, and give the values of its results."""
        lowering, leaks = self._lowering, _Leaks()
        lowering.origin, lowering.may_draw = node, bool(node.draws) or node.kind is BOUNDARY
        lowering.reads, lowering.strangers = [], []
        for tensor, value in zip(tensors, inputs, strict=True):
            lowering.bind(tensor, value)
        first = len(lowering.graph.steps)
        with nullcontext() if node.kind is GRAD else lowering, leaks if is_python else nullcontext():
            result = call()
        with _torch.no_dispatch_modes(), torch.no_grad():
            outputs = [lowering.value_of(tensor) for tensor in tree.flatten(result)[1]]
            # A result that no kernel made is the work of a C++ extension, as is one that differs from its kernel's.
            is_foreign = leaks.found or any(value in lowering.strangers for value in outputs)
            if node.kind is GRAD or (is_python and (is_foreign or lowering.was_written_unseen(first))):
                reads = inputs
            else:
                unseen = lowering.read_unseen(node.name, inputs, first) if node.kind is OP else []
                reads = [*(() if node.name in _READS_TO_CHECK else lowering.reads), *unseen]
            # A change to a result must reach neither the node's inputs nor its other results.
            last = lowering.graph.steps[-1] if len(lowering.graph.steps) > first else ()
            outputs = [value if value.step is last else lowering.renamed(value) for value in outputs]
            if reads:
                for value in inputs:
                    if value.seen < len(value.memory.writes):
                        lowering.hide(lowering.refreshed(value), reads, inputs, is_written=True)
                outputs = [lowering.hide(lowering.refreshed(v), reads, inputs, is_written=False) for v in outputs]
        return result, outputs
