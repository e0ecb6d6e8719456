"""`optimize`: merge common subexpressions, remove dead code, fold constants, and compute only what is indexed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._errors import require_callable
from graphsurgeon._rewrite.claims import Claim, claims_of, site_list
from graphsurgeon._rewrite.emit import KEPT, Emitter
from graphsurgeon._rewrite.flow import DryFlow, Flow
from graphsurgeon._rewrite.passes import splice
from graphsurgeon._rewrite.passes.narrow import Narrowing
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._rewrite.runtime.engine import Engine
from graphsurgeon._rewrite.runtime.module import Rewritten, signature_of
from graphsurgeon._rewrite.runtime.variant import Code, RewriteReport
from graphsurgeon._tape.tape import FUNCTION, GRAD, OP, Node


def optimize(fn: Any, *, assume_equal: Any = (), rtol: float | None = None, atol: float | None = None) -> nn.Module:
    """A module that computes what `fn` does, with shared subcomputations run once. It shares `fn`'s parameters.

    Args:
        fn: A module, or any callable.
        assume_equal: Sites that occur several times in a call, each time with the same value up to rounding. This is
            checked at every call. What follows a repeat keeps the first one's values, under its own autograd history.
        rtol: The relative tolerance of that check, as in `rerun`.
        atol: Its absolute tolerance.

    Example:
        >>> twice = gs.optimize(lambda x: x.exp() + x.exp())
        >>> twice(torch.zeros(1)), len(twice.gs_report.changed)
        (tensor([2.]), 1)
    """
    require_callable("gs.optimize", fn)
    return Rewritten(_Optimize(fn, site_list(assume_equal), rtol, atol), signature_of(fn))


class _Optimize(Engine):
    name = "gs.optimize"

    def __init__(self, fn: Any, assumed: list[Any], rtol: float | None, atol: float | None) -> None:
        super().__init__(fn)
        self._assumed, self._tolerance = assumed, (rtol, atol)

    def compile(self, dry: DryRun, report: RewriteReport) -> Code | None:
        flow = DryFlow(dry)
        claims = claims_of(dry.sites, self._assumed)
        nodes = remove_dead_code(flow, claims, report)
        folded = fold_constants(flow, nodes, report)
        merged = merge_repeats(flow, nodes, report)
        spliced = splice.find_repeats(flow, [node for node in nodes if node.index not in merged], claims, report)
        gone = {*folded, *merged}
        saved = [node for node in flow.nodes if node not in nodes or node.index in gone]
        narrowing = Narrowing(
            flow, [] if claims else [node for node in nodes if node.index not in folded], merged, report
        )
        if not (claims or narrowing.nodes) and all(map(flow.is_free, saved)):
            report.changed.clear()
            return None

        emitter = Emitter(flow, flow.inputs, shares_history=bool(merged))
        emitter.special = dict.fromkeys(folded, partial(_emit_constant, flow))
        emitter.special.update({index: partial(_emit_same_as, first) for index, first in merged.items()})
        emitter.special.update({node.index: narrowing.emit for node in narrowing.nodes})
        parties = (node for index, first in merged.items() for node in (flow.tape.nodes[index], first))
        emitter.apart = flow.exposed.intersection(slot for node in parties for slot in node.outputs)
        splice.emit(emitter, flow, spliced)
        steps = splice.add_checks(emitter, flow, list(nodes), claims, *self._tolerance)
        emitter.add(steps)
        storages = flow.tape.storages
        shared: dict[int, Any] = {storages[s]: KEPT for index in folded for s in flow.tape.nodes[index].outputs}
        for index, first in merged.items():
            for slot, other in zip(flow.tape.nodes[index].outputs, first.outputs, strict=True):
                if slot not in emitter.apart:
                    shared.setdefault(storages[slot], shared.get(storages[other], storages[other]))
        report.graphs.append(emitter.finish(emitter.result(shared.get)))
        return Code(report.graphs[0], flow, steps)


def remove_dead_code(flow: Flow, claims: Sequence[Claim], report: RewriteReport) -> dict[Node, None]:
    """The nodes that stay. Writes and random draws stay even if their results are unused."""
    wanted = [*flow.outputs, *flow.assigned, *(slot for claim in claims for slot in (claim.slot, claim.first))]
    roots = flow.sources(wanted, len(flow.tape.nodes)) | {node.index for node in flow.nodes if flow.has_effects(node)}
    live = flow.with_ancestors(roots)
    report.changed += [f"removed {flow.name(node)}: nothing uses it" for node in flow.nodes if node.index not in live]
    return dict.fromkeys(node for node in flow.nodes if node.index in live)


def fold_constants(flow: Flow, nodes: dict[Node, None], report: RewriteReport) -> list[int]:
    """The nodes that depend on no input, weight or buffer, whose recorded values serve every call."""
    values, folded = flow.values, []
    constant: set[int] = set()
    for node in nodes:
        outputs = [values[slot] for slot in node.outputs]
        if (
            node.kind is OP
            and not (node.draws or node.writes or flow.groups(node) or node.modes.region is not None)
            and all(flow.real[slot] in constant for slot in node.inputs)
            and all(value is not None and not value.requires_grad for value in outputs)
        ):
            constant.update(node.outputs)
            folded.append(node.index)
            report.changed.append(f"folded {flow.name(node)} into a constant")
    return folded


def merge_repeats(flow: Flow, nodes: dict[Node, None], report: RewriteReport) -> dict[int, Node]:
    """For each node that repeats an earlier one, that one."""
    same = {slot: slot for slot in flow.real}
    writes: dict[Any, int] = {}  # By group: its latest writer.
    differentiated = {flow.real[node.inputs[r]] for node in nodes if node.kind is GRAD for r in tree.refs(node.args[1])}
    seen: dict[Any, Node] = {}
    merged = {}
    for node in nodes:
        key = splice.node_key(node, [(same[flow.real[s]], writes.get(flow.group_of.get(s))) for s in node.inputs])
        writes.update(dict.fromkeys(flow.tape.aliases.written_by.get(node.index, ()), node.index))
        first = seen.setdefault(key, node)
        if first is node or not node.outputs:
            continue
        if (reason := _why_apart(flow, first, node, differentiated)) is not None:
            report.refused.append(f"kept {flow.name(node)} apart from {flow.name(first)}: {reason}")
            continue
        merged[node.index] = first
        for slot, other in zip(node.outputs, first.outputs, strict=True):
            if slot not in flow.exposed:  # An exposed slot gets a copy, so its users merge with no others.
                same[slot] = ~other if other in flow.exposed else other
        report.changed.append(f"merged {flow.name(node)} into {flow.name(first)}")
    return merged


def _why_apart(flow: Flow, first: Node, node: Node, differentiated: set[int]) -> str | None:
    outputs = (*first.outputs, *node.outputs)
    if node.draws:
        return "it draws random numbers"
    if node.writes:
        return "it updates state"
    if node.kind is FUNCTION:
        return "a custom backward need not be linear in its gradient"
    if node.modes.region is not None:
        return "it is checkpointed"
    if any(flow.tape.aliases.overwritten(slot, flow.tape.producers[slot]) for slot in outputs):
        return "its value is written later"
    if differentiated.intersection(outputs):
        return "an inner `autograd.grad` differentiates with respect to it"
    if flow.makes_exposed_view(first) or flow.makes_exposed_view(node):
        return "it is a view that the call returns"
    values = flow.values
    if any(
        value is not None and _torch.is_leaf(value) and value.requires_grad
        for value in (values[s] for s in node.outputs)
    ):
        return "it makes a leaf that gathers its own gradient"
    return None


def _emit_constant(flow: Flow, emitter: Emitter, node: Node) -> None:
    for slot in node.outputs:
        value = flow.values[slot]
        assert value is not None
        emitter.put(slot, emitter.constant(value))


def _emit_same_as(first: Node, emitter: Emitter, node: Node) -> None:
    for slot, other in zip(node.outputs, first.outputs, strict=True):
        emitter.put(slot, emitter.originals.get(other) or emitter.get(other))
