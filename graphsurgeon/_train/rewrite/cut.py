"""Where a cut goes: which nodes come before it, and which tensors cross it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, fx

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._train.rewrite.emit import Emitter
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport
from graphsurgeon._train.rewrite.staging import StretchFlow

Shapes = dict[str, tuple[int, ...]]


class Needs(NamedTuple):
    """What the code after a cut does with the slots of the stretch before it."""

    used: list[int]
    written: set[int]
    names: dict[int, str]  # Of those that a module or a mark gave.


class SplitPoint:
    """The ops up to the last site, parted into the sites' ancestors and the rest, with the tensors that cross."""

    course: Hashable = None

    def __init__(self, flow: StretchFlow, targets: dict[int, str], arguments: dict[int, str], needs: Needs) -> None:
        """`targets` and `arguments` name slots of the stretch. The flow's outputs are those that are used later."""
        self._flow, self.needs = flow, needs
        self.checked: dict[Hashable, Any] = {}  # The kinds of call that `back` is known to go on with alike.
        slots = flow.slots | {-1 - i: slot for i, slot in enumerate(flow.inputs)}
        front = self._front_nodes([slots[slot] for slot in targets])
        before = [node for node in flow.nodes if node.index in front]

        # What depends on no argument is not stored with the features: `back` makes it again, at its own batch size.
        varies = {slots[slot] for slot in arguments if slot < 0}
        for node in before:
            if node.draws or flow.groups(node) or node.writes or any(flow.real[slot] in varies for slot in node.inputs):
                varies.update(node.outputs)
        effects = {node.index for node in flow.nodes if flow.has_effects(node)}
        needed = flow.with_ancestors(flow.sources(flow.outputs, len(flow.tape.nodes)) | effects) - front
        after = [node for node in flow.nodes if node.index in needed]
        used = {*flow.outputs, *(flow.real[slot] for node in after for slot in node.inputs)}
        for node in reversed(before):
            if any(slot in used and slot not in varies for slot in node.outputs):
                after.append(node)
                used.update(flow.real[slot] for slot in node.inputs)
        after.sort(key=lambda node: node.index)
        names = {slots[slot]: name for slot, name in (needs.names | arguments | targets).items()}
        crossing = self._named(sorted(used & varies), names)
        self.shapes = {key: tuple(flow.metas[slot].shape or ()) for key, slot in crossing.items()}
        self.keys = {own: key for key, slot in crossing.items() for own in flow.slots if flow.slots[own] == slot}
        self.shared_inputs = [i for i, slot in enumerate(flow.inputs) if slot in used - varies]

        emitter = Emitter(flow, flow.inputs)
        emitter.add(before)
        self.front = emitter.finish({key: emitter.get(slot) for key, slot in crossing.items()})
        self.back = self._back(list(crossing.values()), after, [slots[slot] for slot in needs.written])
        changed = [f"`{key}` crosses the cut" for key in crossing]
        self.front_report = RewriteReport(changed, graphs=[self.front], served_by="graph")
        self.back_report = RewriteReport(graphs=[self.back], served_by="graph", _skipped=self.front.graph)
        del self._flow

    def _front_nodes(self, targets: list[int]) -> set[int]:
        """The sites' ancestors, and what must go with them to keep the order of writes and random draws."""
        flow, tape = self._flow, self._flow.tape
        front = flow.sources(targets, len(tape.nodes))
        while True:
            front = flow.with_ancestors(front)
            count = len(front)
            last_draw = max((index for index in front if tape.nodes[index].draws), default=-1)
            last_write = {tape.storages[slot]: index for index in sorted(front) for slot in tape.nodes[index].writes}
            for node in flow.nodes:
                is_ready = flow.sources(node.inputs, node.index) <= front
                if (
                    (node.draws and node.index < last_draw)
                    or any(last_write.get(tape.storages[slot], -1) > node.index for slot in node.inputs)
                    or (is_ready and node.writes and tape.storages[node.writes[0]] in tape.external_storages)
                ):
                    front.add(node.index)
            if len(front) == count:
                return front

    def _named(self, slots: list[int], names: dict[int, str]) -> dict[str, int]:
        """Each by its site, or else as an input, as the outermost module that gave it, or by its module and op."""
        tape, crossing = self._flow.tape, dict[str, int]()
        for slot in slots:
            node = tape.nodes[tape.producers[slot]]
            layer = "" if node.module is None else tape.names.path(node.module)
            name = stem = names.get(slot) or f"{layer}:{node.name}".lstrip(":")
            while name in crossing:
                name = f"{stem}_{sum(key.startswith(stem) for key in crossing)}"
                stem = name if name in crossing else stem
            crossing[name] = slot
        return crossing

    def _back(self, slots: list[int], nodes: list[Any], written_later: list[int]) -> fx.GraphModule:
        flow, storages = self._flow, self._flow.storages
        emitter = Emitter(flow, [*slots, *(flow.inputs[i] for i in self.shared_inputs)])
        written = {storages[slot] for slot in (*written_later, *(slot for node in nodes for slot in node.writes))}
        for slot in slots:
            if storages[slot] in written:
                if sum(storages[other] == storages[slot] for other in slots) > 1:
                    raise GraphSurgeonError(
                        "Two views of a tensor that is written later cross this cut. Cut elsewhere."
                    )
                emitter.put(slot, emitter.call(_own_copy, emitter.get(slot)))
            elif (value := flow.values[slot]) is not None and value.is_contiguous():  # Stored features may not be.
                emitter.put(slot, emitter.call(_contiguous, emitter.get(slot)))
        emitter.add(nodes)
        return emitter.finish(emitter.results())


def _own_copy(features: Tensor) -> Tensor:
    return features.clone()


def _contiguous(features: Tensor) -> Tensor:
    return features.contiguous()
