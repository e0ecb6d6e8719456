"""`assume_equal` in a rewritten module: repeats that have an earlier node's value, but need their own history."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Audit, Kernels
from graphsurgeon._graphs.kernels.numbering import Numbering
from graphsurgeon._graphs.tape.fx_runtime import named
from graphsurgeon._graphs.tape.tape import FUNCTION, GRAD, HELPER, Node
from graphsurgeon._runs.replay.playback import Playback
from graphsurgeon._train.rewrite.claims import Claim, Unverified
from graphsurgeon._train.rewrite.flow import Flow, Helper, tracked_copy
from graphsurgeon._train.rewrite.passes import TapeStage, tape_pass
from graphsurgeon._train.rewrite.passes.keys import node_key


@tape_pass(TapeStage.ASSUME)
def splice_claims(flow: Flow) -> Iterator[Node]:
    """The first of each set of repeats records its kernels, and the others play them back."""
    repeats = find_repeats(flow)
    firsts, recorded = set(repeats.values()), {}
    given = {flow.storages[slot] for slot in flow.outputs}
    unsafe = [n for n in (*repeats, *firsts) if any(s in flow.group_of or flow.storages[s] in given for s in n.outputs)]
    copied = {repeats.get(node, node) for node in unsafe}
    for node in flow.nodes:
        if node in firsts:
            both, recorded[node] = flow.new_slot(node.outputs[0]), flow.new_slot(node.outputs[0])
            record = partial(_record, node, node in copied or node.kind is FUNCTION)
            yield Helper(node, named(f"{node.name}_recorded", record), node.inputs).giving(both)
            yield Helper(node, operator.getitem, [both], 1).giving(recorded[node])
            helper = Helper(node, operator.getitem, [both], 0)
        elif node in repeats:
            kernels = recorded[repeats[node]]
            helper = Helper(node, named(f"{node.name}_spliced", partial(_play, node)), [kernels, *node.inputs])
            helper.beside = kernels
            flow.drop(node, f"spliced {flow.name(node)} from {flow.name(repeats[node])}")
        else:
            yield node
            continue
        helper.stands_for = node
        yield helper.giving(*node.outputs)


def find_repeats(flow: Flow) -> dict[Node, Node]:
    """For each node whose value the claims make equal to an earlier node's, that node."""
    if not (assumed := flow.claims):
        return {}
    number = Numbering().__getitem__
    of_slot: dict[int, int] = {}
    contents: dict[Any, int] = {}  # By group: the number of its latest write.
    at_target: dict[tuple[int, int], int] = {}
    seen: dict[int, Node] = {}
    repeats, present = {}, {node.index: node for node in flow.nodes if node.kind is not HELPER}

    def value(slot: int) -> int:
        # An assumed value keeps its number until its memory is written again.
        state = contents.get(flow.group_of.get(slot))
        name = of_slot.get(slot, -1 - slot)
        return at_target.get((name, state), number((name, state)))  # type: ignore[arg-type]

    first_values: dict[Claim, int] = {}
    for node in flow.tape.nodes:
        if node.func is None:
            for source, slot in zip(node.inputs, node.outputs, strict=True):
                of_slot[slot] = of_slot.get(source, -1 - source)
        else:
            inputs = [None if slot in node.hidden_writes else value(slot) for slot in node.inputs]
            is_unique = bool(node.draws) or node.kind is GRAD
            own = number(node if is_unique else node_key(node, inputs))
            of_slot.update((slot, number((own, "output", i))) for i, slot in enumerate(node.outputs))
            for group in flow.tape.aliases.written_by.get(node.index, ()):
                contents[group] = own
            if node.index in present and node.outputs and not node.writes:
                first = seen.setdefault(own, present[node.index])
                if first.index != node.index and not flow.is_free(node):
                    repeats[present[node.index]] = first
        for claim in assumed:
            if claim.first_target.node is node:
                first_values[claim] = value(claim.first)
            if claim.target.node is node:
                of_slot[claim.slot] = name = number((claim, "assumed"))
                at_target[name, contents.get(flow.group_of.get(claim.slot))] = first_values[claim]  # type: ignore[index]
    return repeats


def _record(node: Node, copies: bool, *tensors: Tensor) -> tuple[Any, Kernels]:
    audit = Audit()
    audit.kernels, audit.copies = [], copies
    with node.modes.entered(), audit:
        return node.call(tensors), Kernels(tensors, audit.kernels)


def _play(node: Node, kernels: Kernels, *tensors: Tensor) -> Tree:
    playback = Playback([])
    playback.load(node, kernels, tensors, runs_updates=True)
    with node.modes.entered(), playback:
        return node.call(tensors)


@tape_pass(TapeStage.ASSUME)
def check_claims(flow: Flow) -> Iterator[Node]:
    """All claims are checked where the last one's target is, so that they take one read of the device."""
    nodes, slots = list(flow.nodes), []
    for claim in flow.claims:
        for node, slot in ((claim.target.node, claim.slot), (claim.first_target.node, claim.first)):
            slots.append(flow.new_slot(slot) if slot in flow.group_of else slot)
            if slot in flow.group_of:  # It may be written before the check.
                nodes.append(Helper(node, tracked_copy, [slot]).giving(slots[-1]))
    if flow.claims:
        last = max((claim.target.node for claim in flow.claims), key=lambda node: node.index)
        checks = [claim.check for claim in flow.claims]
        nodes.append(Helper(last, named("assume_equal", lambda *tensors: Unverified(checks, tensors)()), slots))
    yield from sorted(nodes, key=lambda node: node.index)
