"""`trace` and `Run`: the public face of recording and rerunning."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from graphsurgeon._autograd.timeline import attach
from graphsurgeon._base import tree
from graphsurgeon._base.compare import difference
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._capture.record import Recording, record
from graphsurgeon._errors import GraphSurgeonError, Inexact, bytes_of, require_call, warn, warn_fallback
from graphsurgeon._kernels.strides import exact_copy
from graphsurgeon._replay.held import Held
from graphsurgeon._replay.plan import Goal, Plan, make_plan, touched_by
from graphsurgeon._replay.replay import Replay
from graphsurgeon._replay.stale import watch_externals
from graphsurgeon._rows.partial_rerun import partial_rerun
from graphsurgeon._run.full_call import FirstCall, verify_output
from graphsurgeon._run.keep import Kept
from graphsurgeon._run.lineage import Lineage, descend, with_added
from graphsurgeon._run.sweep import Sweep, Sweeper
from graphsurgeon._run.weights import as_seen, new_weights
from graphsurgeon._tape.changes import Change, Parsed, check_separable, with_change
from graphsurgeon._tape.grammar import covers_every_call, short
from graphsurgeon._tape.graph import Graph
from graphsurgeon._tape.listing import Listing, SiteTable
from graphsurgeon._tape.report import COMPUTED, REUSED, Report
from graphsurgeon._tape.sites import Sites, Target

_MAX_PLANS = 256


@interruptible
def trace(fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None = None, *, keep: Any = None) -> "Run":
    """Call `fn(*args, **kwargs)` once, for real, and record it.

    The call has its usual effects on buffers, caches and random state. If it raises, those on buffers and random
    state are undone.

    Args:
        fn: A module, or any callable.
        args: A tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        keep: The only sites that will be changed or read. The run then holds only what they need.

    Example:
        >>> run = gs.trace(lambda a, b: a.exp() + b, (torch.zeros(2), torch.ones(2)))
        >>> run.rerun({"b": torch.full((2,), 5.0)}).report.reused
        ['exp']
    """
    args, kwargs = require_call("gs.trace", fn, args, kwargs)
    with outside_any_trace("calls gs.trace"), collector_paused():
        recording = record(fn, args, kwargs)
        try:
            return Run._of(recording, Lineage(FirstCall(fn, recording.tape, recording.state), keep))
        except BaseException:
            recording.roll_back()
            raise


class Run:
    """One recorded call: its graph and its values. Made by `gs.trace` and by `rerun`.

    Attributes:
        report: What was computed, spliced and reused.
    """

    __module__ = "graphsurgeon"

    def __init__(
        self, held: Held, lineage: Lineage, sites: Sites, kept: Kept | None, output: Any, report: Report
    ) -> None:
        self._live: tuple[Held, Lineage, Sites, Any] | None = (held, lineage, sites, output)
        self._kept = kept
        self._plans: dict[Goal, Plan] = {}
        self.report = report
        if kept is not None:
            kept.prune(self._parts()[0])

    @classmethod
    def _of(cls, recording: Recording, lineage: Lineage, fallback: str | None = None) -> "Run":
        tape, held = recording.tape, Held.of(recording)
        sites = Sites(tape, lineage.call.fn)
        kept = None if lineage.keep is None else Kept(held, sites, lineage.keep, strict=fallback is None)
        lineage = replace(lineage, watches=(*lineage.watches[:1], (watch_externals(recording), sites)))
        lineage.timelines = (recording.timeline,)
        attach(lineage.timelines, [v for slot in tape.result.outputs if (v := recording.values[slot]) is not None])
        report = Report(tape, {}, COMPUTED, [cost for node in tape.nodes for cost in node.costs], {}, fallback)
        return cls(held, lineage, sites, kept, recording.output, report)

    def _parts(self, complete: bool = True) -> tuple[Held, Lineage, Sites, Any]:
        if self._live is None:
            raise GraphSurgeonError("This run was released, and holds no values. Call gs.trace again.")
        if complete and (pending := self._live[0].pending) is not None:
            self._live[0].pending = None
            pending(self._live[0])
        return self._live

    @property
    def output(self) -> Any:
        """What the call returned."""
        return self._parts(complete=False)[3]

    @cached_property
    def graph(self) -> Graph:
        """The call as a graph, with this run's changes in it."""
        held, _, sites, _ = self._parts()
        return Graph(held.tape, sites, held.state.externals, held.metas, held.changes, self.report)

    def release(self) -> None:
        """Let go of all values now. Its reruns, and tensors that you took from it, stay valid."""
        self._live = None
        self._plans.clear()
        vars(self).pop("graph", None)

    def __reduce__(self) -> Any:
        raise GraphSurgeonError(
            "A Run cannot be pickled or copied: it holds live tensors and their autograd graph. Save `run.output` or "
            "`run[site]`, or trace again where you need it."
        )

    def __repr__(self) -> str:
        return "Run(released)" if self._live is None else f"Run({self.report})"

    def __getitem__(self, site: Any) -> Any:
        """The value at one site, as it was at that point of the call, even if a later op overwrote it."""
        held, _, sites, output = self._parts()
        target = sites.one(site, weights=True)
        if target.node is held.tape.result and not target.path and all(map(held.has, target.slots)):
            return output
        if target.is_weight:
            self._check_fresh()
            return as_seen(held.state, target.slots[0])
        self._check_kept([target], "read")
        with outside_any_trace("reads another run"):
            return self._read(target)

    def sites(self, pattern: Any = None) -> SiteTable:
        """What can be named: a list with the `.site`, `.shape`, `.dtype` and `.source` of each tensor that matches."""
        held, _, sites, _ = self._parts()
        return Listing(sites).table(pattern, held.metas)

    def values(self, pattern: Any) -> dict[Any, Any]:
        """The value at each site that matches, such as `"*.attn"`, a module class, `gs.op("relu")` or a list."""
        listing = Listing(sites := self._parts()[2])
        return {listing.spell(target) or target.label: self[target] for target in sites.all(pattern)}

    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def _read(self, target: Target) -> Any:
        held, lineage, _, _ = self._parts()
        node, slots = target.node, target.slots
        if all(held.has(slot) and not held.tape.aliases.overwritten(slot, node.index) for slot in slots):
            values: list[Any] = [held.values[slot] for slot in slots]
        else:
            self._check_fresh()
            try:
                if held.tape.escape is not None:
                    raise Inexact(held.tape.escape)
                goal = Goal(tuple(slots), node.index, touched_by(held.tape, held.changes), is_rerun=False)
                values = Replay(held, make_plan(held, goal), held.changes).run()
            except Inexact as reason:
                seen: list[Any] = []
                lineage.call.again(
                    with_added(lineage.changes, held.tape.place(node), Change(target, seen.append, held.tape))
                )
                warn_fallback(f"Reading `{target.label}` took a full call: {reason}.")
                return seen[0]
        # Nothing would tell us of a write to an inference tensor, so never hand out our own.
        return target.build([exact_copy(value) if value.is_inference() else value for value in values])

    def rerun(
        self,
        changes: Mapping[Any, Any],
        *,
        assume_equal: Any = (),
        rtol: float | None = None,
        atol: float | None = None,
        verify: bool = False,
        partial: bool | None = None,
    ) -> "Run":
        """What the recorded call would have returned with `changes`, doing only the work that they make necessary.

        It keeps the call's random draws and grad mode, and writes no buffer and no tensor of yours. It shares reused
        tensors and their autograd nodes with this run, so sum the two losses or pass `retain_graph=True`.

        Args:
            changes: For each site a new value, or a function from the site's value to a new one. Either acts as a
                forward hook would. A function may match several values, and may write to what it is given.
            assume_equal: Sites whose values stay the same up to rounding. This is checked. What follows them keeps
                its recorded values and gets the new autograd history.
            rtol: The relative tolerance of `assume_equal` and `verify`. The default suits the dtype.
            atol: Their absolute tolerance. The default follows the size of the values.
            verify: Also make the full call, and raise if its output differs.
            partial: Whether to compute only the elements that the changes touch, which is exact to rounding. That is
                possible when no gradient is being recorded, and by default is done where it is quicker.
        """
        return self._rerun(self._parse(changes), assume_equal, rtol, atol, verify, partial)

    def sweep(
        self,
        changes: Iterable[Mapping[Any, Any]],
        *,
        of: Any = "output",
        metric: Callable[[Any], Any] | None = None,
        memory_limit: int | str | None = None,
        progress: bool | None = None,
        differentiable: bool = False,
    ) -> Sweep:
        """A list of `metric(run.rerun(change)[of])` for each change, exact to rounding, and without history.

        The changes are computed together, and of each only the elements that it touches and that the output needs.
        So let the traced function return as little as it can.

        Args:
            changes: Dicts as for `rerun`. It may be a generator.
            of: The site to read. Nothing past it is computed.
            metric: Applied to each output, so that the whole of it need not be kept.
            memory_limit: About how much a chunk of changes may take, in bytes or as in "1GB". By default 256 MiB, or
                2 GiB on a GPU.
            progress: Whether to show a progress bar. By default it shows in a terminal or a notebook.
            differentiable: Keep the results' autograd history. Each change then takes a rerun of its own.

        Example:
            >>> run = gs.trace(lambda x: x.cumsum(0)[-1], torch.zeros(3))
            >>> run.sweep(({"x": row} for row in torch.eye(3) * 2), metric=float)
            [2.0, 2.0, 2.0]
        """
        if (
            isinstance(changes, Mapping)
            or not isinstance(changes, Iterable)
            or not (metric is None or callable(metric))
        ):
            raise GraphSurgeonError("Write run.sweep([{site: value}, ...], metric=function_of_the_output).")
        limit = None if memory_limit is None else bytes_of("memory_limit", memory_limit)
        self._check_fresh()
        with outside_any_trace("calls sweep"):
            return Sweeper(self, of, metric, limit, differentiable).sweep(changes, progress)

    def _rerun(
        self,
        new: Parsed,
        assume_equal: Any = (),
        rtol: float | None = None,
        atol: float | None = None,
        verify: bool = False,
        partial: bool | None = None,
        until: Target | None = None,
    ) -> "Run":
        """With `until`, a replay stops there, and its run serves only to give that value as its output."""
        held, lineage, sites, _ = self._parts()
        is_empty = isinstance(assume_equal, (list, tuple, set, frozenset)) and not assume_equal
        assumed = [] if is_empty or assume_equal is None else sites.all(assume_equal)
        self._check_kept(assumed, "changed or assumed equal")
        self._check_fresh()
        lineage = descend(lineage, new, held.tape, sites)
        with outside_any_trace("calls rerun"):
            try:
                run = self._replay(new, lineage, assumed, rtol, atol, partial, until)
            except Inexact as reason:
                why = str(reason)
            else:
                if verify:
                    verify_output(run.output, lineage.call.again(lineage.changes).output, held.tape, rtol, atol)
                return run
            return self._fall_back(new, lineage, why)

    def _parse(self, changes: Mapping[Any, Any], warns: bool = True) -> Parsed:
        held, _, sites, _ = self._parts()
        if not isinstance(changes, Mapping):
            raise GraphSurgeonError(f"rerun takes a dict from sites to changes, and got a {type(changes).__name__}.")
        parsed = []
        for site, new in changes.items():
            targets = sites.all(site, weights=True) if callable(new) else [sites.one(site, weights=True)]
            spreads = callable(new) and covers_every_call(site)
            parsed += [(target, Change(target, new, held.tape), spreads) for target in targets]
        self._check_kept([target for target, _, _ in parsed], "changed or assumed equal")
        slots = {slot for target, _, _ in parsed for slot in target.slots}
        for site in changes if not slots <= held.tape.influential else ():
            own = [slot for target in sites.all(site, weights=True) for slot in target.slots]
            if own and held.tape.influential.isdisjoint(own) and warns and {*own}.isdisjoint(held.hidden_reads):
                warn(f"No output depends on `{short(site)}`, so changing it changes none. Check the site.")
        return parsed

    def _check_kept(self, targets: list[Target], action: str) -> None:
        if self._kept is not None:
            self._kept.require(targets, action)

    def _check_fresh(self) -> None:
        held, lineage, sites, _ = self._parts()
        given = (*lineage.change_watches.values(), *held.weights.values())
        for watch, owner in (*lineage.watches, *((watch, sites) for watch in given)):
            if (problem := watch.problem()) is not None:
                label, what = problem
                name = owner.describe_external(label) if isinstance(label, int) else f"`{label}`"
                raise GraphSurgeonError(f"This run is stale: {name} was {what} since. Call gs.trace again.")

    def _replay(
        self,
        new: Parsed,
        lineage: Lineage,
        assumed: list[Target],
        rtol: float | None,
        atol: float | None,
        partial: bool | None,
        until: Target | None,
    ) -> "Run":
        held, _, sites, _ = self._parts()
        tape = held.tape
        if tape.escape is not None:
            raise Inexact(tape.escape)
        changes = dict(held.changes)
        for target, change, _ in new:
            if not target.is_weight:
                check_separable(target, change)
                changes[target.node.index] = with_change(changes.get(target.node.index, ()), change)
        weights = new_weights(lineage.call.tape, lineage.call.state, held, lineage.changes, new)
        fresh = frozenset(slot for target, _, _ in new for slot in target.slots).union(weights)
        end = until or Target(tape.result, (), "output")
        claims = {slot: target for target in assumed for slot in target.slots}
        goal = Goal(tuple(end.slots), end.node.index, touched_by(tape, changes), fresh, frozenset(claims))
        plan = self._plan(held, goal)
        for slot, module in tape.hooked.items():
            if plan.dirty[slot]:
                raise Inexact(f"a forward hook on {module} keeps a tensor, and has to see the new one")

        may_be_partial = partial is not False and not assumed and not weights
        if may_be_partial and (found := partial_rerun(held, plan, changes, new, self._read, bool(partial))):
            return Run(found[0], lineage, sites, self._kept, tree.build(tape.result.result, found[1]), found[2])

        def check_claim(slot: int, value: Tensor) -> Tensor:
            target = claims[slot]
            recorded = tree.flatten(self._read(target))[1][target.slots.index(slot)]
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
        attach((*lineage.timelines, replay.timeline), leaves)
        report = Report(tape, replay.statuses, REUSED, replay.spent, replay.held.costs)
        return Run(replay.held, lineage, sites, self._kept, end.build(leaves), report)

    def _plan(self, held: Held, goal: Goal) -> Plan:
        plan = self._plans.get(goal)
        if plan is None or not plan.still_holds(held):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[goal] = make_plan(held, goal)
        return plan

    def _fall_back(self, new: Parsed, lineage: Lineage, reason: str) -> "Run":
        try:
            recording = lineage.call.again(lineage.changes)
        except RuntimeError as error:
            reshapes = [change.reshapes for _, change, _ in new if change.reshapes]
            if isinstance(error, GraphSurgeonError) or not reshapes:
                raise
            raise GraphSurgeonError(f"{reshapes[0]}, which the rest of the call rejects: {error}") from error
        warn_fallback(f"rerun made a full call: {reason}.")
        return Run._of(recording, lineage, reason)


def require_run(caller: str, run: Any, is_computed_with: bool = True) -> tuple[Held, Sites]:
    """What another feature needs of a run."""
    if not isinstance(run, Run):
        raise GraphSurgeonError(f"{caller} takes a Run, and got a {type(run).__name__}. Pass gs.trace(fn, args).")
    if is_computed_with:
        run._check_fresh()
    held, _, sites, _ = run._parts()
    return held, sites
