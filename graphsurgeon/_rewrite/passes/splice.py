"""`assume_equal` in a rewritten module: repeats that have an earlier node's value, but need their own history."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from graphsurgeon._base import tree
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._kernels.audit import Audit, Kernels
from graphsurgeon._replay.playback import Playback
from graphsurgeon._rewrite.claims import Claim
from graphsurgeon._rewrite.emit import Emitter
from graphsurgeon._rewrite.flow import Flow
from graphsurgeon._rewrite.runtime.variant import RewriteReport
from graphsurgeon._tape.fx_runtime import named
from graphsurgeon._tape.tape import GRAD, Node


def node_key(node: Node, inputs: Sequence[Any]) -> Any:
    """Equal for nodes that do the same to equal `inputs`."""
    args = tuple(tree.frozen(arg, inputs.__getitem__) for arg in node.args)
    kwargs = frozenset((name, tree.frozen(value, inputs.__getitem__)) for name, value in node.kwargs.items())
    return node.func, args, kwargs, node.modes


def find_repeats(flow: Flow, nodes: list[Node], assumed: list[Claim], report: RewriteReport) -> dict[int, Node]:
    """For each node whose value the claims make equal to an earlier node's, that node."""
    if not assumed:
        return {}
    numbers: dict[Any, int] = {}  # Equal numbers stand for equal values.
    of_slot: dict[int, int] = {}
    contents: dict[Any, int] = {}  # By group: the number of its latest write.
    at_target: dict[tuple[int, int], int] = {}
    seen: dict[int, Node] = {}
    repeats, present = {}, set(nodes)

    def number(key: Any) -> int:
        return numbers.setdefault(key, len(numbers))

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
            if node in present and node.outputs and not node.writes and node.modes.region is None:
                first = seen.setdefault(own, node)
                if first is not node and not flow.is_free(node):
                    repeats[node.index] = first
                    report.changed.append(f"spliced {flow.name(node)} from {flow.name(first)}")
        for claim in assumed:
            if claim.first_target.node is node:
                first_values[claim] = value(claim.first)
            if claim.target.node is node:
                of_slot[claim.slot] = name = number((claim, "assumed"))
                at_target[name, contents.get(flow.group_of.get(claim.slot))] = first_values[claim]  # type: ignore[index]
    return repeats


def emit(emitter: Emitter, flow: Flow, repeats: dict[int, Node]) -> None:
    """Have the first of each set of repeats record its kernels, and the others play them back."""
    recorded: dict[int, fx.Node] = {}

    def emit_first(emitter: Emitter, node: Node) -> None:
        both = emitter.call(named(f"{node.name}_recorded", partial(_record, node)), *map(emitter.get, node.inputs))
        recorded[node.index] = emitter.call(operator.getitem, both, 1)
        emitter.unpack(emitter.call(operator.getitem, both, 0), node)

    def emit_repeat(emitter: Emitter, node: Node) -> None:
        play = named(f"{node.name}_spliced", partial(_play, node))
        made = emitter.call(play, recorded[repeats[node.index].index], *map(emitter.get, node.inputs))
        made.meta.update(spliced=True, beside=recorded[repeats[node.index].index])
        emitter.unpack(made, node)

    folded = set(emitter.special)  # A constant has no kernels to record, and its repeats are constants too.
    for index, first in repeats.items():
        if folded.isdisjoint((index, first.index)):
            emitter.special.update({first.index: emit_first, index: emit_repeat})


def _record(node: Node, *tensors: Tensor) -> tuple[Any, Kernels]:
    audit = Audit()
    audit.kernels = []
    with node.modes.entered(), audit:
        return node.call(tensors), Kernels(tensors, audit.kernels)


def _play(node: Node, kernels: Kernels, *tensors: Tensor) -> Any:
    playback = Playback([])
    playback.load(node, kernels, tensors, runs_updates=True)
    with node.modes.entered(), playback:
        return node.call(tensors)


def add_checks(
    emitter: Emitter, flow: Flow, nodes: list[Node], assumed: list[Claim], rtol: float | None, atol: float | None
) -> list[Node]:
    """`nodes`, with a check of each claim where its target is."""
    kept: dict[Claim, fx.Node] = {}
    steps = {target.node for claim in assumed for target in (claim.first_target, claim.target)}

    def emit_step(inner: Any, emitter: Emitter, node: Node) -> None:
        if inner is not None:
            inner(emitter, node)
        for claim in assumed:
            if claim.first_target.node is node:
                value = emitter.get(claim.first)
                kept[claim] = emitter.copy(value) if claim.first in flow.group_of else value
            if claim.target.node is node:
                check = claim.check(rtol, atol, flow.tape.precision)
                emitter.call(named("assume_equal", check), emitter.get(claim.slot), kept[claim])

    for node in steps:
        if node.modes.region is not None:
            raise GraphSurgeonError(f"`assume_equal` cannot check a value in the checkpointed block at {node.source}.")
        inner = None if node.func is None else emitter.special.get(node.index, Emitter.add_plain)
        emitter.special[node.index] = partial(emit_step, inner)
        flow.fragile.add(node.index)
    return sorted({*nodes, *steps}, key=lambda node: node.index)
