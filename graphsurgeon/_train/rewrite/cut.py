"""Where a cut goes: which nodes come before it, and which tensors cross it."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._train.rewrite.emit import graph_of
from graphsurgeon._train.rewrite.flow import Flow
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
        self.needs = needs
        self.checked: dict[Hashable, Any] = {}  # The kinds of call that `back` is known to go on with alike.
        slots = flow.slots | {-1 - i: slot for i, slot in enumerate(flow.inputs)}
        front = _front_nodes(flow, [slots[slot] for slot in targets])
        before = [node for node in flow.nodes if node.index in front]

        # What depends on no argument is not stored with the features: `back` makes it again, at its own batch size.
        varies = {slots[slot] for slot in arguments if slot < 0}
        for node in before:
            if node.draws or flow.groups(node) or node.writes or flow.read_by([node]) & varies:
                varies.update(node.outputs)
        needed = flow.live() - front
        after = [node for node in flow.nodes if node.index in needed]
        used = flow.read_by(after) | set(flow.outputs)
        for node in reversed(before):
            if any(slot in used and slot not in varies for slot in node.outputs):
                after.append(node)
                used |= flow.read_by([node])
        after.sort(key=lambda node: node.index)
        names = {slots[slot]: name for slot, name in (needs.names | arguments | targets).items()}
        crossing = _named(flow, sorted(used & varies), names)
        self.shapes = {key: tuple(flow.metas[slot].shape or ()) for key, slot in crossing.items()}
        self.keys = {own: key for key, slot in crossing.items() for own in flow.slots if flow.slots[own] == slot}
        self.shared_inputs = [i for i, slot in enumerate(flow.inputs) if slot in used - varies]

        features = list(crossing.values())
        first = flow.part(flow.inputs, before, features)
        self.front = graph_of(first, lambda made: dict(zip(crossing, made, strict=True)))
        written = [*(slots[slot] for slot in needs.written), *(slot for node in after for slot in node.writes)]
        taken = [*features, *(flow.inputs[i] for i in self.shared_inputs)]
        self.back = graph_of(flow.part(taken, [*_taking_in(flow, features, written), *after], flow.outputs))
        changed = [f"`{key}` crosses the cut" for key in crossing]
        self.front_report = RewriteReport(changed, graphs=[self.front], served_by="graph")
        self.back_report = RewriteReport(graphs=[self.back], served_by="graph", _skipped=self.front.graph)


def _front_nodes(flow: Flow, targets: list[int]) -> set[int]:
    """The sites' ancestors, and what must go with them to keep the order of writes and random draws."""
    tape = flow.tape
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


def _named(flow: Flow, slots: list[int], names: dict[int, str]) -> dict[str, int]:
    """Each by its site, or else as an input, as the outermost module that gave it, or by its module and op."""
    tape, crossing = flow.tape, dict[str, int]()
    for slot in slots:
        node = tape.nodes[tape.producers[slot]]
        layer = "" if node.module is None else tape.names.path(node.module)
        name = stem = names.get(slot) or f"{layer}:{node.name}".lstrip(":")
        while name in crossing:
            name = f"{stem}_{sum(key.startswith(stem) for key in crossing)}"
            stem = name if name in crossing else stem
        crossing[name] = slot
    return crossing


def _taking_in(flow: Flow, features: list[int], written: list[int]) -> Iterator[Node]:
    """The first nodes of `back`. It must not write to stored features, and those may lie in any way."""
    storages = [flow.storages[slot] for slot in features]
    for slot, storage in zip(features, storages, strict=True):
        if any([flow.storages[each] == storage for each in written]):
            if storages.count(storage) > 1:
                raise GraphSurgeonError("Two views of a tensor that is written later cross this cut. Cut elsewhere.")
            yield flow.on_entry(_own_copy, slot)
        elif (value := flow.values[slot]) is not None and value.is_contiguous():
            yield flow.on_entry(_contiguous, slot)


def _own_copy(features: Tensor) -> Tensor:
    return features.clone()


def _contiguous(features: Tensor) -> Tensor:
    return features.contiguous()
