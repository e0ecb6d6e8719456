"""Where a cut goes: which nodes come before it, and which tensors cross it."""

from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Template
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._rewrite.emit import Emitter
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._rewrite.runtime.variant import Code, RewriteReport
from graphsurgeon._tape.grammar import Site
from graphsurgeon._tape.tape import BOUNDARY, GUARD, LAYOUT_GUARD, Node


class Cut:
    """A dry run's nodes, parted into those before some sites and those after, with the tensors that cross."""

    def __init__(self, dry: DryRun, at: Site) -> None:
        self._flow = flow = DryFlow(dry)
        tape = self._tape = dry.tape
        self._targets = dry.sites.all(at)
        if dry.effects is not None and dry.effects.arguments:
            raise GraphSurgeonError("gs.split cannot cut a call that fills its arguments, as it does a KV cache.")
        front = self._front_nodes()
        self._before = [node for node in flow.nodes if node.index in front]
        self.branches = [node for node in self._before if node.kind is GUARD]

        # What depends on no input is not stored with the features: `back` makes it again, at its own batch size.
        varies = set(flow.inputs)
        for node in self._before:
            if node.draws or flow.groups(node) or node.writes or any(flow.real[slot] in varies for slot in node.inputs):
                varies.update(node.outputs)
        after = [node for node in flow.nodes if node.index not in front]
        used = {*flow.outputs, *flow.assigned, *(flow.real[slot] for node in after for slot in node.inputs)}
        again = set()
        for node in reversed(self._before):
            if any(slot in used and slot not in varies for slot in node.outputs):
                again.add(node.index)
                used.update(flow.real[slot] for slot in node.inputs)
        self._after = [node for node in flow.nodes if node.index in again or node.index not in front]
        self.crossing = self._named(sorted(used & varies))
        self.shapes = {key: tuple(tape.metas[slot].shape or ()) for key, slot in self.crossing.items()}

    def _front_nodes(self) -> set[int]:
        """The sites' ancestors, and what must go with them to keep the order of writes and random draws."""
        flow, tape = self._flow, self._tape
        end = max(target.node.index for target in self._targets)
        front = {index for target in self._targets for index in flow.sources(target.slots, target.node.index + 1)}
        while True:
            front = flow.with_ancestors(front)
            count = len(front)
            last_draw = max((index for index in front if tape.nodes[index].draws), default=-1)
            last_write = {tape.storages[slot]: index for index in sorted(front) for slot in tape.nodes[index].writes}
            for node in flow.nodes:
                is_ready = flow.sources(node.inputs, node.index) <= front
                is_check = node.kind in (GUARD, LAYOUT_GUARD)
                if (
                    (node.draws and node.index < last_draw)
                    or any(last_write.get(tape.storages[slot], -1) > node.index for slot in node.inputs)
                    or (
                        node.index < end
                        and is_ready
                        and node.writes
                        and tape.storages[node.writes[0]] in tape.external_storages
                    )
                    or (node.index < end and is_check)
                ):
                    front.add(node.index)
            if len(front) == count:
                return front

    def _named(self, slots: list[int]) -> dict[str, int]:
        """Each by its site, or else as an input, as the outermost module that gave it, or by its module and op."""
        flow, tape = self._flow, self._tape
        names: dict[int, str] = {}
        for node in tape.nodes:
            if node.kind is BOUNDARY and node.name in ("output", "mark") and node.place is not None:
                owner = node.place.owner if node.name == "mark" else tape.names.path(node.place.owner)
                if owner and node.index <= self._targets[-1].node.index:
                    names.update(
                        self._leaves(node, node.result, owner + (f"#{node.place.call}" if node.place.call else ""))
                    )
        names.update({flow.inputs[ref]: name for ref, name in flow.dry.sites.argument_leaves.items()})
        for target in self._targets:
            names.update(self._leaves(target.node, target.template, target.label))
        crossing: dict[str, int] = {}
        for slot in slots:
            node = tape.nodes[tape.producers[slot]]
            layer = "" if node.module is None else tape.names.path(node.module)
            name = stem = names.get(slot) or f"{layer}:{node.name}".lstrip(":")
            while name in crossing:
                name = f"{stem}_{sum(key.startswith(stem) for key in crossing)}"
                stem = name if name in crossing else stem
            crossing[name] = slot
        return crossing

    def _leaves(self, node: Node, template: Template, label: str) -> dict[int, str]:
        leaves = reversed(list(tree.walk(template, label)))
        return {self._flow.real[node.outputs[ref]]: name for name, ref in leaves if type(ref) is tree.Ref}

    def front(self, report: RewriteReport) -> Code:
        emitter = Emitter(self._flow, self._flow.inputs)
        emitter.add(self._before)
        report.graphs.append(emitter.finish({key: emitter.get(slot) for key, slot in self.crossing.items()}))
        return Code(report.graphs[0], self._flow, self._before, applies_effects=False)

    def back(self, report: RewriteReport) -> Code:
        flow, tape = self._flow, self._tape
        slots = [self.crossing[key] for key in sorted(self.crossing)]
        emitter = Emitter(flow, slots)
        written = {tape.storages[slot] for node in self._after for slot in node.writes}
        for slot in slots:
            storage, value = tape.storages[slot], flow.values[slot]
            if storage in written:
                if sum(tape.storages[other] == storage for other in slots) > 1:
                    raise GraphSurgeonError(
                        "Two views of a tensor that is written later cross this cut. Cut elsewhere."
                    )
                emitter.put(slot, emitter.call(_own_copy, emitter.get(slot)))
            elif value is not None and not value.is_nested and value.is_contiguous():  # Stored features may not be.
                emitter.put(slot, emitter.call(_contiguous, emitter.get(slot)))
        emitter.add(self._after)
        report.graphs.append(emitter.finish(emitter.result()))
        return Code(report.graphs[0], flow, self._after, inputs=slots)

    def back_code(self) -> str:
        return self.back(RewriteReport()).run.code  # type: ignore[attr-defined]


def _own_copy(features: Tensor) -> Tensor:
    return features.clone()


def _contiguous(features: Tensor) -> Tensor:
    return features.contiguous()
