"""A rerun, by the quickest way that is exact: only some rows, a replay of some nodes, or the full call."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.equality import difference
from graphsurgeon._base.errors import GraphSurgeonError, Inexact, warn, warn_fallback
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.timeline import attach
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.changes import Change, Parsed, SiteChange, check_separable, touched_by, with_change
from graphsurgeon._graphs.tape.grammar import Site, covers_every_call, short
from graphsurgeon._graphs.tape.report import REUSED, RunReport
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._runs.replay.plan import Goal
from graphsurgeon._runs.replay.replay import Replay
from graphsurgeon._runs.rows.partial_rerun import partial_rerun
from graphsurgeon._runs.run.full_call import verify_output
from graphsurgeon._runs.run.lineage import Lineage, descend
from graphsurgeon._runs.run.outcome import Outcome
from graphsurgeon._runs.run.weights import new_weights


def parse_changes(parent: Outcome, changes: Mapping[Any, Tree], warns: bool = True) -> Parsed:
    """The user's dict from sites to changes, checked. With `warns`, a site that no output depends on is pointed out."""
    held, sites = parent.held, parent.sites
    if not isinstance(changes, Mapping):
        raise GraphSurgeonError(f"rerun takes a dict from sites to changes, and got a {type(changes).__name__}.")
    parsed = []
    for site, new in changes.items():
        targets = sites.all(site, weights=True) if callable(new) else [sites.one(site, weights=True)]
        spreads = callable(new) and covers_every_call(site)
        parsed += [SiteChange(target, Change(target, new, held.tape), spreads) for target in targets]
    parent.check_kept([each.target for each in parsed], "changed or assumed equal")
    slots = {slot for each in parsed for slot in each.target.slots}
    for site in changes if not slots <= held.tape.influential else ():
        own = [slot for target in sites.all(site, weights=True) for slot in target.slots]
        if own and held.tape.influential.isdisjoint(own) and warns and {*own}.isdisjoint(held.hidden_reads):
            warn(f"No output depends on `{short(site)}`, so changing it changes none. Check the site.")
    return parsed


def rerun(
    parent: Outcome,
    new: Parsed,
    assume_equal: Site | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    verify: bool = False,
    partial: bool | None = None,
    until: Target | None = None,
) -> Outcome:
    """As `Run.rerun`. With `until`, a replay stops there, and its outcome serves only to give that value as output."""
    tape = parent.held.tape
    assumed = parent.sites.optional(assume_equal)
    parent.check_kept(assumed, "changed or assumed equal")
    parent.check_fresh()
    lineage = descend(parent.lineage, new, tape, parent.sites)
    with outside_any_trace("calls rerun"):
        try:
            child = _replay(parent, new, lineage, assumed, rtol, atol, partial, until)
        except Inexact as reason:
            why = str(reason)
        else:
            if verify:
                verify_output(child.output, lineage.call.again(lineage.changes).output, tape, rtol, atol)
            return child
        return _fall_back(new, lineage, why)


def _replay(
    parent: Outcome,
    new: Parsed,
    lineage: Lineage,
    assumed: list[Target],
    rtol: float | None,
    atol: float | None,
    partial: bool | None,
    until: Target | None,
) -> Outcome:
    held, tape = parent.held, parent.held.tape
    tape.check_covers_call()
    changes = dict(held.changes)
    for target, change, _ in new:
        if not target.is_weight:
            check_separable(target, change)
            changes[target.node.index] = with_change(changes.get(target.node.index, ()), change)
    weights = new_weights(lineage.call.tape, lineage.call.state, held, lineage.changes, new)
    fresh = frozenset(slot for each in new for slot in each.target.slots).union(weights)
    end = until or Target.output_of(tape)
    claims = {slot: target for target in assumed for slot in target.slots}
    goal = Goal(tuple(end.slots), end.node.index, touched_by(tape, changes), fresh, frozenset(claims))
    plan = parent.plan(goal)
    for slot, module in tape.hooked.items():
        if plan.dirty[slot]:
            raise Inexact(f"a forward hook on {module} keeps a tensor, and has to see the new one")

    may_be_partial = partial is not False and not assumed and not weights
    if may_be_partial and (found := partial_rerun(held, plan, changes, new, parent.read, bool(partial))):
        child, leaves, report = found
        return Outcome(child, lineage, parent.sites, parent.kept, tree.build(tape.result.result, leaves), report)

    def check_claim(slot: int, value: Tensor) -> Tensor:
        target = claims[slot]
        recorded = tree.flatten(parent.read(target))[1][target.slots.index(slot)]
        if (problem := difference(value, recorded, rtol, atol, tape.precision)) is not None:
            raise GraphSurgeonError(
                f"`{target.label}` ({target.node.source}) is not equal to its recorded value: {problem}. "
                "Take it out of `assume_equal=`, or widen `rtol=` and `atol=` if this is only rounding."
            )
        return recorded

    replay = Replay(held, plan, changes, check_claim)
    if weights:
        replay.replace_weights(weights)
    # Values without history are handed out as copies, so that a write to one run's output spares the others.
    leaves = [
        value if value.requires_grad or tape.storages[slot] in tape.external_storages else exact_copy(value)
        for slot, value in zip(goal.wanted, replay.run(), strict=True)
    ]
    given = [slot for each in new if each.change.function is not None for slot in each.target.slots]
    if given := given + [slot for slot, leaf in zip(goal.wanted, leaves, strict=True) if leaf.requires_grad]:
        replay.held.hand_out(given)
    attach((*lineage.timelines, replay.timeline), leaves)
    report = RunReport(tape, replay.statuses, REUSED, replay.spent, replay.held.costs)
    return Outcome(replay.held, lineage, parent.sites, parent.kept, end.build(leaves), report)


def _fall_back(new: Parsed, lineage: Lineage, reason: str) -> Outcome:
    try:
        recording = lineage.call.again(lineage.changes)
    except RuntimeError as error:
        reshapes = [each.change.reshapes for each in new if each.change.reshapes]
        if isinstance(error, GraphSurgeonError) or not reshapes:
            raise
        raise GraphSurgeonError(f"{reshapes[0]}, which the rest of the call rejects: {error}") from error
    warn_fallback(f"rerun made a full call: {reason}.")
    return Outcome.of(recording, lineage, reason)
