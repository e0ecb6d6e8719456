"""What one run consists of, and reading its values. `Run` is its public face, and reruns and sweeps start from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphsurgeon._base.errors import GraphSurgeonError, Inexact, warn_fallback
from graphsurgeon._base.seals import storage_keys, verify
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.timeline import attach
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.changes import Change, touched_by, with_added
from graphsurgeon._graphs.tape.report import COMPUTED, RunReport
from graphsurgeon._graphs.tape.sites import Sites, Target
from graphsurgeon._runs.capture.record import Recording
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.plan import Goal, Plan, make_plan
from graphsurgeon._runs.replay.replay import Replay
from graphsurgeon._runs.replay.stale import BeforeCall, Watch, watch_externals
from graphsurgeon._runs.run.keep import Kept
from graphsurgeon._runs.run.lineage import Lineage

_MAX_PLANS = 256


@dataclass(eq=False)
class Outcome:
    """What a trace or a rerun left: its values and output, where it came from, and the work that it took."""

    held: Held
    lineage: Lineage
    sites: Sites
    kept: Kept | None
    output: Tree
    report: RunReport
    _plans: dict[Goal, Plan] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.kept is not None:
            self.held.complete()
            self.kept.prune(self.held)

    @classmethod
    def of(
        cls, recording: Recording, lineage: Lineage, fallback: str | None = None, before: BeforeCall | None = None
    ) -> "Outcome":
        """That of a whole call. `fallback` says why a rerun had to make one."""
        tape, held = recording.tape, Held.of(recording)
        sites = Sites(tape, lineage.call.fn)
        kept = None if lineage.keep is None else Kept(held, sites, lineage.keep, strict=fallback is None)
        lineage = replace(lineage, watches=(*lineage.watches[:1], (watch_externals(recording, before), sites)))
        lineage.timelines = (recording.timeline,)
        attach(lineage.timelines, [v for slot in tape.result.outputs if (v := recording.values[slot]) is not None])
        report = RunReport(tape, {}, COMPUTED, [cost for node in tape.nodes for cost in node.costs], {}, fallback)
        return cls(held, lineage, sites, kept, recording.output, report)

    def check_kept(self, targets: list[Target], action: str) -> None:
        if self.kept is not None:
            self.kept.require(targets, action)

    def _watches(self) -> list[tuple[Watch, Sites]]:
        given = (*self.lineage.change_watches.values(), *self.held.weights.values())
        return [*self.lineage.watches, *[(watch, self.sites) for watch in given]]

    def _notice_writes(self, watches: list[tuple[Watch, Sites]], slots: Sequence[int] | None = None) -> None:
        """Verify the seals on the values in `slots`, or on everything that the run relies on."""
        held = self.held
        if seals := [seal for seal in (held.seal, *[watch.seal for watch, _ in watches]) if seal.is_suspect]:
            values = held.values if slots is None else [held.values[slot] for slot in slots]
            only = storage_keys(value for value in values if value is not None)
            verify([(seal, None if slots is None and seal is not held.seal else only) for seal in seals])
            if held.seal.is_broken:
                held.count_writes([watch for watch, _ in watches])

    def problem(self) -> str | None:
        """What has changed since, of all that the run relied on."""
        self._notice_writes(watches := self._watches())
        for watch, owner in watches:
            if (problem := watch.problem(is_verified=True)) is not None:
                label, what = problem
                name = owner.describe_external(label) if isinstance(label, int) else f"`{label}`"
                return f"{'the traced call' if label is None else name} was {what}"
        return None

    def check_fresh(self) -> None:
        if (problem := self.problem()) is not None:
            raise GraphSurgeonError(f"This run is stale: {problem} since. Call gs.trace again.")

    def complete(self) -> None:
        """A partial rerun fills in its values from its parent's. Where those are spoilt, it leaves them missing."""
        if self.held.pending is not None and self.problem() is not None:
            self.held.pending = None
        self.held.complete()

    def holds(self, slots: Sequence[int]) -> bool:
        """Whether these values are here, and nothing has written to them since."""
        held, watches = self.held, self._watches()
        self._notice_writes(watches, slots)
        values: list[Any] = [held.values[slot] for slot in slots]
        broken = [watch.seal for watch, _ in watches if watch.seal.is_broken]
        return all(map(held.has, slots)) and not any(seal.happened_to(value) for seal in broken for value in values)

    def plan(self, goal: Goal) -> Plan:
        """A loop of reruns tends to have the same goal again, so plans are kept while they hold."""
        plan = self._plans.get(goal)
        if plan is None or not plan.still_holds(self.held):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[goal] = make_plan(self.held, goal)
        return plan

    def read(self, target: Target) -> Tree:
        """The target's value as its node gave it. One that is no longer held is made again."""
        held, node, slots = self.held, target.node, target.slots
        if self.holds(slots) and not any(held.tape.aliases.overwritten(slot, node.index) for slot in slots):
            held.hand_out(slots)
            values: list[Any] = [held.values[slot] for slot in slots]
        else:
            self.check_fresh()
            try:
                held.tape.check_covers_call()
                goal = Goal(tuple(slots), node.index, touched_by(held.tape, held.changes), is_rerun=False)
                values = Replay(held, make_plan(held, goal), held.changes).run()
                held.seal.add_new(values)  # They may be views of values that it holds.
            except Inexact as reason:
                seen: list[Tree] = []
                tap = Change(target, seen.append, held.tape)
                self.lineage.call.again(with_added(self.lineage.changes, held.tape.place(node), tap))
                warn_fallback(f"Reading `{target.label}` took a full call: {reason}.")
                return seen[0]
        # Nothing would tell us of a write to an inference tensor, so never hand out our own.
        return target.build([exact_copy(value) if value.is_inference() else value for value in values])
