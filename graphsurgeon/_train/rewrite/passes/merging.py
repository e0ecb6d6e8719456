"""The pass that runs once what a call computes several times."""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.kernels.numbering import Numbering
from graphsurgeon._graphs.tape.tape import FUNCTION, OP, Node
from graphsurgeon._train.rewrite.flow import KEPT, Flow, Helper, changed, tracked_copy
from graphsurgeon._train.rewrite.passes import TapeStage, tape_pass
from graphsurgeon._train.rewrite.passes.keys import kernels_key, node_key


@tape_pass(TapeStage.MERGE)
def merge_repeats(flow: Flow) -> Iterator[Node]:
    """A value without a history also merges with its twin that has one. The twin then runs where the first was."""
    repeats = _Repeats(flow)
    flow.shares_history = flow.shares_history or bool(repeats.firsts)
    parties = set(repeats.firsts.values())
    given: dict[Node, list[int]] = {}  # By a first node: the slots that what runs in its place gives.
    same: dict[int, int] = {}
    for node in flow.nodes:
        first = repeats.firsts.get(node, node)
        if first not in parties:
            yield node
            continue
        runs = repeats.tracked.get(first, first)
        if node is first:
            given[node] = [flow.new_slot(slot) for slot in runs.outputs]
            yield changed(runs, index=node.index, source=node.source, outputs=given[node])
        for slot, made in zip(node.outputs, given[first], strict=True):
            if slot in flow.exposed:  # The caller may hook it or write to it, so it gets a copy.
                yield Helper(node, tracked_copy, [made]).giving(slot)
            elif _is_tracked(flow, made) and not _is_tracked(flow, slot):
                yield Helper(node, untracked, [made]).giving(slot)
                if flow.storages[slot] not in {flow.storages[each] for each in node.inputs}:
                    flow.shared[flow.storages[slot]] = KEPT  # Backward may read it.
            else:
                same[slot] = made
    flow.redirect(same)


def untracked(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _is_tracked(flow: Flow, slot: int) -> bool:
    """In doubt it is."""
    return (value := flow.values[slot]) is None or value.requires_grad


class _Repeats:
    """Each slot has two numbers: one for its elements, and one for those together with its history."""

    def __init__(self, flow: Flow) -> None:
        self.firsts: dict[Node, Node] = {}  # For each repeat, the earliest node like it.
        self.tracked: dict[Node, Node] = {}  # For a first without a history, the repeat that runs in its place.
        self._flow, self._numbers = flow, Numbering()
        self._elements: dict[int, int] = {}
        self._whole: dict[int, int] = {}
        self._ready: dict[int, int] = {}  # By slot, the index from which on it has its value.
        self._writers: dict[Any, int] = {}  # By group, the latest.
        self._by_elements: dict[Hashable, Node] = {}
        self._by_whole: dict[Hashable, Node] = {}
        self._differentiated = flow.differentiated()
        for node in flow.nodes:
            self._visit(node)
            self._writers.update(dict.fromkeys(flow.tape.aliases.written_by.get(node.index, ()), node.index))

    def _inputs(self, node: Node, table: dict[int, int]) -> list[int]:
        flow, numbers = self._flow, self._numbers
        return [
            numbers[table.get(flow.real[slot], ~flow.real[slot]), self._writers.get(flow.group_of.get(slot))]
            for slot in node.inputs
        ]

    def _key(self, node: Node, table: dict[int, int]) -> Hashable:
        inputs = self._inputs(node, table)
        return kernels_key(self._flow, node, inputs, self._numbers) or node_key(node, inputs)[:-1]

    def _visit(self, node: Node) -> None:
        flow, numbers = self._flow, self._numbers
        if not node.outputs:
            return
        is_tracked = [_is_tracked(flow, slot) for slot in node.outputs]
        elements = self._key(node, self._elements), node.modes._replace(grad=False)
        whole = self._key(node, self._whole), node.modes, *is_tracked
        first = self._by_whole.setdefault(whole, node)
        twin = self._by_elements.setdefault(elements, node) if node.kind is OP else node
        if first is node and twin is not node and (not any(is_tracked) or self._can_replace(twin, node)):
            first = twin
        if first is not node and (reason := self._why_apart(first, node)) is not None:
            flow.refused.append(f"kept {flow.name(node)} apart from {flow.name(first)}: {reason}")
            first = node
        alike = node if first is twin and self._by_whole[whole] is node and any(is_tracked) else first
        if first is not node:
            first = self.firsts[node] = self.firsts.get(first, first)
            flow.drop(node, f"merged {flow.name(node)} into {flow.name(first)}")
            if alike is node:
                self.tracked[first] = node
        for i, slot in enumerate(node.outputs):
            is_copy = slot in flow.exposed  # Its users merge with no others.
            self._whole[slot] = numbers[(slot,) if is_copy else (alike, i, is_tracked[i])]
            self._elements[slot] = numbers[first, i]
            self._ready[slot] = node.index if is_copy else first.index
        if node.name == "detach" and node.kind is OP and not flow.groups(node):
            source = flow.real[node.inputs[0]]
            self._elements[node.outputs[0]] = self._elements.get(source, ~source)

    def _can_replace(self, twin: Node, node: Node) -> bool:
        """Whether `node`, which records a history, can run where its twin without one does."""
        flow = self._flow
        return (
            twin not in self.tracked
            and not any(_is_tracked(flow, slot) for slot in twin.outputs)
            and not flow.groups(node)
            and all(self._ready.get(flow.real[slot], -1) < twin.index for slot in node.inputs)
        )

    def _why_apart(self, first: Node, node: Node) -> str | None:
        flow, outputs = self._flow, (*first.outputs, *node.outputs)
        if node.draws:
            return "it draws random numbers"
        if node.writes:
            return "it updates state"
        if node.kind is FUNCTION:
            return "a custom backward need not be linear in its gradient"
        if any(flow.tape.aliases.overwritten(slot, flow.tape.producers[slot]) for slot in outputs):
            return "its value is written later"
        if self._differentiated.intersection(outputs):
            return "an inner `autograd.grad` differentiates with respect to it"
        if flow.makes_exposed_view(first) or flow.makes_exposed_view(node):
            return "it is a view that the call returns"
        values = (flow.values[slot] for slot in node.outputs)
        if any(value is not None and _torch.is_leaf(value) and value.requires_grad for value in values):
            return "it makes a leaf that gathers its own gradient"
        return None
