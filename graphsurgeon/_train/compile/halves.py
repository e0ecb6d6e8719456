"""A joint graph as a forward half, and a backward half for each set of gradients that comes in and goes out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from graphsurgeon._graphs.kernels.buffers import Buffers
from graphsurgeon._graphs.kernels.graph import KernelGraph, Step, Value
from graphsurgeon._graphs.kernels.passes import PASSES, KernelStage
from graphsurgeon._graphs.kernels.passes.dead import drop_dead
from graphsurgeon._graphs.kernels.passes.linear import merge_linear
from graphsurgeon._graphs.kernels.passes.repeats import merge_repeats
from graphsurgeon._graphs.kernels.passes.scaled import reuse_scaled
from graphsurgeon._graphs.kernels.passes.simplify import fills_in
from graphsurgeon._train.compile.account import DEAD, LINEAR, REPEATS, SCALED, Account
from graphsurgeon._train.compile.joint import Joint


class Backward(NamedTuple):
    """The kernels that compute one set of gradients, and the saved values that they need."""

    graph: KernelGraph  # From some saved values and then the results' gradients, to the gradients of `targets`.
    reads: list[int]  # Those saved values.
    targets: list[int]
    eager_reads: set[int]  # The inputs, and then the results, whose memory eager PyTorch reads for these gradients.


class Halves:
    """A step's kernels after the passes, cut into one forward graph and the backward graphs that are asked for."""

    def __init__(self, joint: Joint) -> None:
        self.joint, count = joint, len(joint.forward.outputs)
        self.account = account = Account([*joint.forward.steps, *joint.backward.steps])
        every = _values(joint.forward)
        numbered = merge_repeats(KernelGraph(joint.forward.steps, joint.forward.inputs, joint.forward.outputs + every))
        self._canonical = numbered.outputs[count:]
        fills = fills_in(numbered)
        # Backward makes these again, so that it knows what they are, and only whole buffers are saved.
        self._remade = [s for s in numbered.steps if (s.facts and s.facts.view) or (s.outputs and s.out in fills)]
        self._known = set(_values(numbered)) - {value for step in self._remade for value in step.outputs}

        whole = merge_repeats(self._attached(joint))
        account.note(REPEATS, [*numbered.steps, *whole.steps])
        given, read = numbered.outputs[:count], self._read_by(whole)
        forward = drop_dead(KernelGraph(numbered.steps, numbered.inputs, given + read))
        account.note(DEAD, [*forward.steps, *whole.steps])
        self._earlier, self._merged = forward.steps, merge_linear(whole)
        scaled = drop_dead(reuse_scaled(self._merged, self._earlier, self._known))
        self.saved = self._saved_among([*read, *self._read_by(scaled)])
        forward = drop_dead(merge_linear(KernelGraph(forward.steps, forward.inputs, given + self.saved)))
        account.note(LINEAR, [*forward.steps, *self._merged.steps])
        account.note(SCALED, [*forward.steps, *scaled.steps])
        for each in PASSES.at(KernelStage.HALVED):
            forward, scaled = drop_dead(each.run(forward)), drop_dead(each.run(scaled))
            account.note(each.says, [*forward.steps, *scaled.steps])
        self.forward = _separated(forward, joint.memories)
        self.whole = self._finished(scaled, joint, joint.targets)
        assert self.whole is not None
        account.note(None, [*self.forward.steps, *self.whole.graph.steps])
        self.needs = [self._needed_for(whole, cotangent) for cotangent in whole.inputs]

    def _attached(self, joint: Joint) -> KernelGraph:
        """A recording's backward, reading the values of our forward half."""
        same = dict(zip(_values(joint.forward), self._canonical, strict=True))
        steps = [*self._remade, *(step.reading(same) for step in joint.backward.steps)]
        return drop_dead(joint.backward.with_steps(steps, same))

    def _read_by(self, graph: KernelGraph) -> list[Value]:
        return self._saved_among([*(value for step in graph.steps for value in step.inputs), *graph.outputs])

    def _saved_among(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in dict.fromkeys(values) if value in self._known]

    def backward(self, joint: Joint, wanted: Iterable[int]) -> Backward | None:
        """None if this recording's forward was another, or its backward reads what the forward half does not save."""
        if joint is not self.joint and str(joint.forward) != str(self.joint.forward):
            return None
        graph, wanted = self._merged if joint is self.joint else self._attached(joint), set(wanted)
        chosen = {i: value for i, value in zip(joint.targets, graph.outputs, strict=True) if i in wanted}
        graph = merge_linear(merge_repeats(drop_dead(KernelGraph(graph.steps, graph.inputs, list(chosen.values())))))
        graph = reuse_scaled(graph, self._earlier, set(self.saved))
        for each in PASSES.at(KernelStage.HALVED):
            graph = drop_dead(each.run(graph))
        return self._finished(graph, joint, list(chosen))

    def _finished(self, graph: KernelGraph, joint: Joint, targets: list[int]) -> Backward | None:
        places, reads = {value: i for i, value in enumerate(self.saved)}, self._read_by(graph)
        if not places.keys() >= set(reads):
            return None
        graph = KernelGraph(graph.steps, [*reads, *graph.inputs], graph.outputs)
        graph = _separated(graph, range(len(targets)))
        return Backward(graph, [places[value] for value in reads], targets, _eager_reads(joint, targets))

    def _needed_for(self, graph: KernelGraph, cotangent: Value) -> set[int]:
        """The saved values that the backward pass from one result reads."""
        sources: dict[Value, set[bool]] = {value: {value is cotangent} for value in graph.inputs}
        for step in graph.steps:
            found = {source for value in step.inputs for source in sources.get(value, ())}
            sources.update(dict.fromkeys(step.outputs, found))
        read: set[Value] = set()
        for step in reversed(graph.steps):
            found = {source for value in step.inputs for source in sources.get(value, ())}
            if True in found or not (found or read.isdisjoint(step.outputs)):
                read.update(step.inputs)
        return {i for i, value in enumerate(self.saved) if value in read}

    def owners(self) -> list[list[int]]:
        """For each saved value, the inputs and then the results that it shares memory with, by position."""
        buffers, graph = Buffers(self.forward), self.forward
        visible: dict[Value, list[int]] = {}
        for i, value in enumerate([*graph.inputs, *graph.outputs[: len(self.joint.memories)]]):
            visible.setdefault(buffers.root(value), []).append(i)
        return [visible.get(buffers.root(value), []) for value in graph.outputs[len(self.joint.forward.outputs) :]]


def _values(graph: KernelGraph) -> list[Value]:
    return [*graph.inputs, *(value for step in graph.steps for value in step.outputs)]


def _eager_reads(joint: Joint, targets: list[int]) -> set[int]:
    outputs = [value for i, value in zip(joint.targets, joint.backward.outputs, strict=True) if i in targets]
    steps = drop_dead(KernelGraph(joint.backward.steps, joint.backward.inputs, outputs)).steps
    read = {value.memory for step in steps for value in step.inputs}
    return {i for i, each in enumerate([*(v.memory for v in joint.forward.inputs), *joint.memories]) if each in read}


def _separated(graph: KernelGraph, memories: Iterable[Any]) -> KernelGraph:
    """The first outputs, one for each of `memories`, share memory only where those are equal."""
    buffers, made = Buffers(graph), graph.makers()
    owners: dict[Value, Any] = {value: value.memory for value in graph.inputs}
    steps, outputs = list(graph.steps), list(graph.outputs)
    copies: dict[Any, Value] = {}
    for i, memory in enumerate(memories):
        value, root = outputs[i], buffers.root(outputs[i])
        if owners.setdefault(root, memory if root in made else None) != memory:
            if (value, memory) not in copies:
                model = made.get(value) or Step("", (), [], steps[-1].origin if steps else None)
                steps.append(model.replaced(torch.ops.aten.clone.default, value, out=Value(value)))
                copies[value, memory] = steps[-1].out
            outputs[i] = copies[value, memory]
    return KernelGraph(steps, graph.inputs, outputs)
