"""Work in a run that this library could save, each with the call that would save it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.equality import default_tolerance, difference
from graphsurgeon._graphs.tape.grammar import InputOf, Site
from graphsurgeon._graphs.tape.sites import Sites, arguments_of
from graphsurgeon._graphs.tape.tape import BOUNDARY, HELPER, Node, Tape
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._show.measure.repeated_rows import LEAST_SHARE, repeated_rows
from graphsurgeon._show.measure.step_work import StepWork, step_work
from graphsurgeon._train.rewrite.claims import claims_of
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.passes.keys import node_key
from graphsurgeon._train.rewrite.passes.merging import merge_repeats
from graphsurgeon._train.rewrite.passes.splice import find_repeats
from graphsurgeon._train.rewrite.passes.unused import drop_dead

_MAX_CLAIMS = 8

Row = dict[str, Any]  # Of a profile: numbers and text by name, fit for JSON.
Finding = tuple[str, str, int, str]  # Its kind, a description, the FLOPs that it saves, and the call to make.


def find_savings(
    held: Held, sites: Sites, inputs: dict[int, list[Tensor]], flops: dict[int, int]
) -> tuple[list[Row], StepWork | None]:
    """`inputs` has the input tensors of each costly node. Also gives the whole step's work, if advice needed that."""
    found, step = [finding for finding in _independent_work(held.tape, sites, flops) if finding[2]], None
    total = sum(flops.values())
    if not (held.changes or held.weights):  # A rewrite is of the original call, and these values are of a changed one.
        flow, assumed = Flow(held.tape, held.values, held.results), list["Site"]()
        shared = [finding for finding in _shared_work(flow, sites, inputs, flops, assumed) if finding[2]]
        if (shared or held.tape.reads_history) and (step := step_work(flow)) is not None:
            shared = _for_training(
                shared, step, step_work(flow, claims_of(sites, assumed)) if assumed else None, assumed
            )
        found += shared
        if (rows := repeated_rows(held, total)) is not None:
            found.append(("rows", *rows, "gs.share(fn)"))
    return [
        {
            "kind": kind,
            "description": description,
            "flops": saved,
            "share": saved / (step.flops if step and kind == "step" else total),
            # Shared rows save as much of backward as of forward.
            "step_share": step and saved / (total if kind == "rows" else step.flops),
            "call": call,
        }
        for kind, description, saved, call in found
    ], step


def _for_training(
    shared: list[Finding], plain: StepWork, claimed: StepWork | None, assumed: list[Site]
) -> list[Finding]:
    """`gs.compile` comes first where it saves more than `gs.optimize`. No claim is advised that it does not need."""
    by_optimize = sum(saved for _, _, saved, _ in shared)
    needs_claims = claimed is not None and claimed.saved > plain.saved
    best, options = (claimed, _spelled(assumed)) if claimed and needs_claims else (plain, "")
    if best.saved <= max(by_optimize, LEAST_SHARE * best.flops):
        return shared
    advice = ("step", "Repeated within forward and backward", best.saved, f"gs.compile(fn{options})")
    return [advice, *(finding for finding in shared if needs_claims or finding[0] != "equal")]


def _spelled(assumed: list[Site]) -> str:
    return f", assume_equal={assumed!r}".replace("input_of(", "gs.input_of(")


def _independent_work(tape: Tape, sites: Sites, flops: dict[int, int]) -> Iterator[Finding]:
    arguments = {name: tree.refs(tree.template_at(tape.arguments.result, path)) for _, name, path in sites.arguments}
    arguments = {name: refs for name, refs in arguments.items() if refs}
    reach: dict[int, int] = defaultdict(int)  # By slot, one bit for each argument that it depends on.
    for bit, refs in enumerate(arguments.values()):
        for ref in refs:
            reach[tape.arguments.outputs[ref]] |= 1 << bit
    written: dict[int, int] = defaultdict(int)
    work: dict[int, int] = defaultdict(int)
    for node in tape.nodes[1:]:
        if node.kind is BOUNDARY:
            reach.update(zip(node.outputs, [reach[slot] for slot in node.inputs], strict=True))
            continue
        bits = 0
        for slot in node.inputs:
            bits |= reach[slot] | written[tape.storages[slot]]
        bits = -1 if node.draws else bits  # Each call draws anew.
        reach.update(dict.fromkeys(node.outputs, bits))
        written.update((tape.storages[slot], bits) for slot in node.writes if slot not in node.hidden_writes)
        work[bits] += flops.get(node.index, 0)
    for bit, name in enumerate(arguments):
        saved = sum(count for bits, count in work.items() if not bits >> bit & 1)
        bound = "".join(f", {other}={other}" for other in arguments if other != name)
        yield (
            "independent",
            f"Does not depend on `{name}`",
            saved,
            f"run.rerun({{{name!r}: new}}) or gs.partial(fn{bound})",
        )


def _shared_work(
    flow: Flow, sites: Sites, inputs: dict[int, list[Tensor]], flops: dict[int, int], assumed: list[Site]
) -> Iterator[Finding]:
    """The sites that have to be assumed equal go into `assumed`."""

    def describe(indices: Iterable[int], what: str) -> tuple[str, int]:
        costly = [flow.tape.nodes[index] for index in indices if flops.get(index)]
        more = f" and {len(costly) - 1} more" if len(costly) > 1 else ""
        return f"{what}: {flow.name(costly[0]) if costly else ''}{more}", sum(flops[node.index] for node in costly)

    for kind, what, each in (("unused", "Never used", drop_dead), ("duplicate", "Computed twice", merge_repeats)):
        before, flow = flow, each(flow)
        gone = {node.index for node in before.nodes} - {node.index for node in flow.nodes if node.kind is not HELPER}
        yield kind, *describe(sorted(gone), what), "gs.optimize(fn)"

    nodes = [flow.tape.nodes[node.index] for node in flow.nodes if node.kind is not HELPER]
    spliced: list[int] = []
    for first, node in _near_repeats(flow, nodes, inputs):
        if node.index in spliced or len(assumed) >= _MAX_CLAIMS:
            continue
        pairs = [(a, b) for a, b in zip(first.inputs, node.inputs, strict=True) if flow.real[a] != flow.real[b]]
        named = [site for a, b in pairs if (site := _site_for(flow.tape, sites, a, b)) is not None]
        if named and len(named) == len(pairs):
            flow.claims = claims_of(sites, [*assumed, *named])
            now = [repeat.index for repeat in find_repeats(flow)]
            if node.index in now:
                assumed[:], spliced = [*assumed, *named], now
    call = f"gs.optimize(fn{_spelled(assumed)})"
    yield "equal", *describe(spliced, "Repeated on values equal up to rounding"), call


def _near_repeats(flow: Flow, nodes: list[Node], inputs: dict[int, list[Tensor]]) -> Iterator[tuple[Node, Node]]:
    """Pairs of costly nodes that do the same to nearly the same values. Sorting by size spares comparing all pairs."""
    tape = flow.tape
    buckets: dict[Hashable, list[tuple[float, int]]] = defaultdict(list)
    for node in nodes:
        tensors = inputs.get(node.index)
        if tensors is None or node.draws or not all(_torch.is_dense(t) and not t.is_meta for t in tensors):
            continue
        weights = [flow.real[slot] if flow.real[slot] in tape.labels else None for slot in node.inputs]
        varying = [position for position, weight in enumerate(weights) if weight is None]
        bucket = buckets[node_key(node, [(w, t.shape, t.dtype) for w, t in zip(weights, tensors, strict=True)])]
        size = sum(float(_magnitudes(tensors[position]).nan_to_num(0, 0, 0).sum()) for position in varying)
        slack = 2 * size * max(default_tolerance(tape.precision or tensor.dtype) for tensor in tensors)
        low, high = bisect.bisect(bucket, (size - slack, -1)), bisect.bisect(bucket, (size + slack, len(tape.nodes)))
        for index in sorted(index for _, index in bucket[low:high])[:4]:
            if all(difference(tensors[p], inputs[index][p], None, None, tape.precision) is None for p in varying):
                yield tape.nodes[index], node
                break
        else:
            bisect.insort(bucket, (size, node.index))


def _magnitudes(tensor: Tensor) -> Tensor:
    return (tensor.abs() if tensor.is_complex() else tensor).detach().float().abs()


def _site_for(tape: Tape, sites: Sites, first: int, second: int) -> Site | None:
    """What to put in `assume_equal` to equate two slots: a module's input if there is one, or else two fx names."""
    chains = [list(_names_of(tape, slot)) for slot in (first, second)]
    for (owner, arg, call), (other, other_arg, other_call) in reversed(list(zip(*chains, strict=False))):
        if owner is not None and owner is other and arg == other_arg and (path := tape.names.path(owner)):
            if len(sites.all(owner)) == 2:
                return InputOf(path, arg)
            return [InputOf(f"{path}#{number}", arg) for number in (call, other_call)]
    names = [arg for chain in chains for owner, arg, _ in chain[-1:] if owner is None]
    return names if len(set(names)) == 2 else None


def _names_of(tape: Tape, slot: int) -> Iterator[tuple[nn.Module | None, int | str, int | None]]:
    """Going back from a slot: each module that receives it with the argument and call, then the op that made it."""
    while (index := tape.producers[slot]) >= 0:
        node = tape.nodes[index]
        ref = slot - node.outputs.start
        if node.kind is not BOUNDARY:
            yield None, f"%{tape.node_names[index]}" + ("" if node.result is tree.FIRST else f"[{ref}]"), None
            return
        if node.place is not None and node.place.role == "input":
            for position, name, path in arguments_of(node, node.place.owner):
                if (part := tree.template_at(node.result, path)) == ref and type(part) is tree.Ref:
                    yield node.place.owner, name if position is None else position, node.place.call
        slot = node.inputs[ref]
