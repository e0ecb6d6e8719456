"""A tape's data flow without its boundaries, which is what passes work on."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Kernels
from graphsurgeon._graphs.kernels.cost import count_flops, rough_seconds
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.aliases import AliasGroup
from graphsurgeon._graphs.tape.dynamic import has_dynamic_shape
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, GRAD, GUARD, HELPER, LAYOUT_GUARD, Node, Tape
from graphsurgeon._train.rewrite.claims import Claim

KEPT = object()  # In `Flow.shared`: memory that outlives the call.


class Helper(Node):
    """A call of one of our functions, which a pass puts where `place` was."""

    stands_for: Node | None = None  # The node whose result it gives. Otherwise it gives one tensor, or nothing.
    beside: int | None = None  # An input that holds recorded kernels, which it plays back.

    def __init__(self, place: Node, func: Callable[..., Tree], inputs: Sequence[int], *constants: object) -> None:
        super().__init__(
            HELPER, func.__name__, place.modes._replace(region=None), place.module, place.scope, place.source
        )
        self.index, self.func, self.inputs = place.index, func, inputs
        self.args = [*map(tree.Ref, range(len(inputs))), *constants]

    def giving(self, *slots: int) -> Self:
        self.outputs = slots
        return self


def changed(node: Node, **fields: object) -> Node:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


class Flow:
    """Nodes from some inputs to some outputs. A pass gives a `fork` of it other nodes."""

    def __init__(self, tape: Tape, values: Sequence[Tensor | None], results: dict[int, Kernels]) -> None:
        """It holds for inputs of these shapes and strides, so guards on layouts that follow from them are left out."""
        self.tape, self.results = tape, results
        self.values, self.metas, self.storages = list(values), list(tape.metas), list(tape.storages)
        self.group_of = tape.aliases.group_of
        self.claims: Sequence[Claim] = ()
        self.constants: dict[int, Tensor] = {}  # By slot, for those that no node gives any more.
        self.shared: dict[int, Any] = {}  # By recorded storage: the one that now stands for it, or `KEPT`.
        self.shares_history = False  # If so, an inner `autograd.grad` must free nothing.
        self.saves = 0.0  # Roughly how many seconds less it takes than the tape.
        self.changed: list[str] = []  # For the report, like the next.
        self.refused: list[str] = []
        self.real = real = list(range(len(tape.producers)))  # By slot: the first slot that held its tensor.
        self.nodes: list[Node] = []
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
        self.inputs = list(tape.arguments.outputs)
        self.outputs = [real[slot] for slot in tape.result.outputs]
        self.arguments: dict[int, str] = {}  # The names of those inputs that the call was given.
        self.externals: dict[int, Tensor] = {}

    def fork(self) -> Self:
        """A copy that can be changed. The tape and the nodes themselves are shared."""
        fork = copy.copy(self)
        fork.exposed = self.exposed  # As the original call has them.
        vars(fork).update(
            {k: v.copy() for k, v in vars(fork).items() if type(v) in (list, dict, set) and k != "results"}
        )
        return fork

    def part(self, inputs: Iterable[int], nodes: Iterable[Node], outputs: Iterable[int]) -> Self:
        part = self.fork()
        part.inputs, part.nodes, part.outputs = list(inputs), list(nodes), list(outputs)
        return part

    def on_entry(self, func: Callable[[Tensor], Tensor], slot: int) -> Node:
        """A first node for a part, which then works on what `func` makes of this input."""
        return Helper(self.tape.arguments, func, [slot]).giving(slot)

    def new_slot(self, like: int) -> int:
        slot = len(self.real)
        self.real.append(slot)
        self.values.append(self.values[like])
        self.metas.append(self.metas[like])
        self.storages.append(self.storages[like])
        if like in self.group_of:
            self.group_of[slot] = self.group_of[like]
        if self.real[like] in self.varying:
            self.varying.add(slot)
        return slot

    def redirect(self, others: Mapping[int, int]) -> None:
        """The readers of these slots read others from now on.

        It checks nothing. Beware of slots that are written, `exposed` or `differentiated`, or made under other modes.
        """
        for slot, other in others.items():
            if self.storages[slot] != self.storages[other]:
                self.shared.setdefault(self.storages[slot], self.storages[other])
        self.real = [others.get(slot, slot) for slot in self.real]

    def drop(self, node: Node, note: str, share: float = 1) -> None:
        """Tell the report that `node`, or a share of its work, no longer runs."""
        self.saves += share * self.seconds(node)
        self.changed.append(note)

    def seconds(self, node: Node) -> float:
        """Roughly, with its backward."""
        metas = [self.metas[slot] for slot in (*node.inputs, *node.outputs)]
        size = sum([math.prod(meta.shape or ()) * meta.dtype.itemsize for meta in metas])
        passes = 3 if any([(v := self.values[slot]) is not None and v.requires_grad for slot in node.outputs]) else 1
        return 0 if self.is_free(node) else passes * rough_seconds(size, count_flops(node.costs))

    def __str__(self) -> str:
        def spelled(slots: Iterable[int]) -> str:
            return ", ".join(self.tape.labels.get(self.real[slot], f"v{self.real[slot]}") for slot in slots)

        lines = [f"{spelled(n.outputs) or '_'} = {n.name}({spelled(n.inputs)})  # {n.source}" for n in self.nodes]
        return "\n    ".join([f"flow({spelled(self.inputs)}):", *lines, f"return {spelled(self.outputs)}"])

    def _passed_on(self, node: Node) -> int:
        values = self.values
        result = values[node.outputs[0]]
        return next((slot for slot in node.inputs if result is not None and values[slot] is result), -1)

    @cached_property
    def exposed(self) -> set[int]:
        """The slots that the caller gets and can differentiate by or hook, with the bases of those that are views.

        Each needs an autograd node of its own, with the very users that it has in the original.
        """
        values, storages = self.values, self.storages
        given = {s for s in self.outputs if (v := values[s]) is not None and v.requires_grad}
        memory = {storages[slot] for slot in given}
        makers = (node for node in self.nodes if not self._aliases_input(node))
        return given.union(slot for node in makers for slot in node.outputs if storages[slot] in memory)

    def differentiated(self) -> set[int]:
        """The slots that an inner `autograd.grad` differentiates by. Each must keep the very users that it has."""
        grads = (node for node in self.nodes if node.kind is GRAD)
        return {self.real[node.inputs[ref]] for node in grads for ref in tree.refs(node.args[1])}

    def makes_exposed_view(self, node: Node) -> bool:
        """A copy cannot stand in for such a result, which shares memory with its base."""
        return not self.exposed.isdisjoint(node.outputs) and self._aliases_input(node)

    def _aliases_input(self, node: Node) -> bool:
        storages = self.storages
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

    def live(self) -> set[int]:
        """The nodes that the outputs, the claims and the effects need."""
        wanted = [*self.outputs, *(slot for claim in self.claims for slot in (claim.slot, claim.first))]
        effects = {node.index for node in self.nodes if self.has_effects(node)}
        return self.with_ancestors(self.sources(wanted, len(self.tape.nodes)) | effects)

    def read_by(self, nodes: Iterable[Node]) -> set[int]:
        return {self.real[slot] for node in nodes for slot in node.inputs}

    def has_effects(self, node: Node) -> bool:
        """Whether it has to run even if nothing uses its result, as a draw or a write to older memory has."""
        is_seen = any([self.storages[slot] in self.tape.external_storages for slot in node.writes])
        return bool(node.draws) or is_seen or node.kind in (GUARD, LAYOUT_GUARD, FUNCTION)

    def groups(self, node: Node) -> set[AliasGroup]:
        """The groups of aliases that its tensors belong to. There are none unless something writes to one of them."""
        return {self.group_of[slot] for slot in (*node.inputs, *node.outputs) if slot in self.group_of}

    def name(self, node: Node) -> str:
        return f"{self.tape.node_names.get(node.index, node.name)} at {self.tape.locate(node)}"


def tracked_copy(tensor: Tensor) -> Tensor:
    """It keeps the history and the kind of a tensor that was made under other modes than the call's."""
    if torch.is_grad_enabled():
        return exact_copy(tensor)
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        return exact_copy(tensor)
