"""A tape's data flow without its boundaries, which is what passes work on."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from torch import Tensor

from graphsurgeon._kernels.audit import Kernels
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._tape.aliases import Group
from graphsurgeon._tape.dynamic import has_dynamic_shape
from graphsurgeon._tape.tape import BOUNDARY, FUNCTION, GUARD, LAYOUT_GUARD, Node, Tape


class Flow:
    def __init__(self, tape: Tape, values: Sequence[Tensor | None], results: dict[int, Kernels]) -> None:
        """The inputs' shapes and strides are guarded, so guards on layouts that follow from them are left out."""
        self.tape, self.values, self.results = tape, values, results
        self.group_of = tape.aliases.group_of
        self.real = real = list(range(len(tape.producers)))  # By slot: the first slot that held its tensor.
        self.nodes: list[Node] = []
        self.fragile: set[int] = set()  # The nodes that may find that the recording does not hold for a call.
        self.varying: set[int] = set()  # The slots whose shapes may depend on values.
        varying = self.varying
        for node in tape.nodes[1:]:
            varies = any(real[slot] in varying for slot in node.inputs) or has_dynamic_shape(tape, node, results)
            if node.kind is BOUNDARY:
                for source, slot in zip(node.inputs, node.outputs, strict=True):
                    real[slot] = real[source]
            elif node.unpatchable and len(node.outputs) == 1 and not varies and (source := self._passed_on(node)) >= 0:
                real[node.outputs[0]] = real[source]  # It had nothing to do, as `contiguous` often has not.
            elif varies or node.kind is not LAYOUT_GUARD:
                self.nodes.append(node)
                if varies:
                    varying.update(node.outputs)
                if node.kind in (GUARD, LAYOUT_GUARD) or (varies and len(node.outputs) > 1):
                    self.fragile.add(node.index)
        self.inputs = list(tape.arguments.outputs)
        self.outputs = [real[slot] for slot in tape.result.outputs]
        self.assigned: list[int] = []  # Slots that the call stores in attributes and containers.

    def _passed_on(self, node: Node) -> int:
        values = self.values
        result = values[node.outputs[0]]
        return next((slot for slot in node.inputs if result is not None and values[slot] is result), -1)

    @cached_property
    def exposed(self) -> set[int]:
        """The slots that the caller gets and can differentiate by or hook, with the bases of those that are views.

        Each needs an autograd node of its own, with the very users that it has in the original.
        """
        values, storages = self.values, self.tape.storages
        given = {s for s in (*self.outputs, *self.assigned) if (v := values[s]) is not None and v.requires_grad}
        memory = {storages[slot] for slot in given}
        makers = (node for node in self.nodes if not self._aliases_input(node))
        return given.union(slot for node in makers for slot in node.outputs if storages[slot] in memory)

    def makes_exposed_view(self, node: Node) -> bool:
        """A copy cannot stand in for such a result, which shares memory with its base."""
        return not self.exposed.isdisjoint(node.outputs) and self._aliases_input(node)

    def _aliases_input(self, node: Node) -> bool:
        storages = self.tape.storages
        return not {storages[slot] for slot in node.inputs}.isdisjoint(storages[slot] for slot in node.outputs)

    def is_free(self, node: Node) -> bool:
        """Whether it only makes views or reads a layout."""
        recorded = self.results.get(node.index)
        return node.kind is LAYOUT_GUARD or (recorded is not None and all(k.facts.view for k in recorded.kernels))

    def sources(self, slots: Iterable[int], reader: int) -> set[int]:
        """The nodes that give `slots` the values that node `reader` sees."""
        found = set()
        for slot in slots:
            found.add(self.tape.producers[self.real[slot]])
            if (group := self.group_of.get(slot)) is not None:
                found.add(max((writer for writer in group.writers if writer < reader), default=-1))
        return found - {-1, 0}

    def with_ancestors(self, roots: Iterable[int]) -> set[int]:
        needed = set(roots)
        for node in reversed(self.nodes):
            if node.index in needed:
                needed |= self.sources(node.inputs, node.index)
        return needed

    def has_effects(self, node: Node) -> bool:
        """Whether it has to run even if nothing uses its result."""
        return bool(node.draws or node.writes) or node.kind in (GUARD, LAYOUT_GUARD, FUNCTION)

    def groups(self, node: Node) -> set[Group]:
        return {self.group_of[slot] for slot in (*node.inputs, *node.outputs) if slot in self.group_of}

    def name(self, node: Node) -> str:
        return f"{self.tape.node_names.get(node.index, node.name)} at {self.tape.locate(node)}"


class DryFlow(Flow):
    def __init__(self, dry: DryRun) -> None:
        super().__init__(dry.tape, dry.recording.values, dry.recording.results)
        self.dry = dry
        if dry.effects is not None:
            self.assigned = [self.real[slot] for slot in dry.effects.node.outputs]
