"""`trace` and `Run`: the public face of recording and rerunning."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError, bytes_of, require_call, require_tolerances
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.listing import Listing, SiteTable
from graphsurgeon._graphs.tape.sites import Sites, Target
from graphsurgeon._runs.capture.record import record
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.stale import BeforeCall
from graphsurgeon._runs.run.full_call import FirstCall
from graphsurgeon._runs.run.lineage import Lineage
from graphsurgeon._runs.run.outcome import Outcome
from graphsurgeon._runs.run.rerun import parse_changes, rerun
from graphsurgeon._runs.run.sweep import Sweep, Sweeper
from graphsurgeon._runs.run.weights import as_seen


@interruptible
def trace(
    fn: Callable[..., Tree],
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    keep: Site | None = None,
) -> "Run":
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
        before = BeforeCall(fn, args, kwargs)
        recording = record(fn, args, kwargs)
        try:
            lineage = Lineage(FirstCall(fn, recording.tape, recording.state), keep)
            return Run(Outcome.of(recording, lineage, before=before))
        except BaseException:
            recording.roll_back()
            raise


class Run:
    """One recorded call: its graph and its values. Made by `gs.trace` and by `rerun`.

    Attributes:
        report: What was computed, spliced and reused.

    Example:
        >>> run = gs.trace(lambda x, y: x.exp() + y, (torch.zeros(1), torch.ones(1)))
        >>> run.output, run[gs.op("exp")]
        (tensor([2.]), tensor([1.]))
    """

    def __init__(self, outcome: Outcome) -> None:
        self._live: Outcome | None = outcome
        self.report = outcome.report

    def _outcome(self, complete: bool = True) -> Outcome:
        """Without `complete`, the values of a partial rerun may be missing. Its output never is."""
        if self._live is None:
            raise GraphSurgeonError("This run was released, and holds no values. Call gs.trace again.")
        if complete:
            self._live.complete()
        return self._live

    @property
    def output(self) -> Tree:
        """What the call returned."""
        return self._outcome(complete=False).output

    @cached_property
    def graph(self) -> Graph:
        """The call as a graph, with this run's changes in it."""
        outcome = self._outcome()
        held = outcome.held
        return Graph(held.tape, outcome.sites, held.state.externals, held.metas, held.changes, self.report)

    def release(self) -> None:
        """Let go of all values now. Its reruns, and tensors that you took from it, stay valid."""
        self._live = None
        vars(self).pop("graph", None)

    def __reduce__(self) -> NoReturn:
        raise GraphSurgeonError(
            "A Run cannot be pickled or copied: it holds live tensors and their autograd graph. Save `run.output` or "
            "`run[site]`, or trace again where you need it."
        )

    def __repr__(self) -> str:
        return "Run(released)" if self._live is None else f"Run({self.report})"

    def __getitem__(self, site: Site | Target) -> Tree:
        """The value at one site, as it was at that point of the call, even if a later op overwrote it."""
        outcome = self._outcome()
        held, target = outcome.held, outcome.sites.one(site, weights=True)
        if target.node is held.tape.result and not target.path and outcome.holds(target.slots):
            return outcome.output
        if target.is_weight:
            outcome.check_fresh()
            return as_seen(held.state, target.slots[0])
        outcome.check_kept([target], "read")
        with outside_any_trace("reads another run"):
            return outcome.read(target)

    def sites(self, pattern: Site | None = None) -> SiteTable:
        """What can be named: a list with the `.site`, `.shape`, `.dtype` and `.source` of each tensor that matches.

        Example:
            >>> [row.site for row in gs.trace(torch.nn.Sequential(torch.nn.ReLU()), torch.ones(2)).sites("*")]
            ['0']
        """
        outcome = self._outcome()
        return Listing(outcome.sites).table(pattern, outcome.held.metas)

    def values(self, pattern: Site) -> dict[Site, Tree]:
        """The value at each site that matches, such as `"*.attn"`, a module class, `gs.op("relu")` or a list.

        Example:
            >>> gs.trace(torch.nn.Sequential(torch.nn.ReLU()), -torch.ones(1)).values(torch.nn.ReLU)
            {'0': tensor([0.])}
        """
        listing = Listing(sites := self._outcome().sites)
        return {listing.spell(target) or target.label: self[target] for target in sites.all(pattern)}

    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def rerun(
        self,
        changes: Mapping[Any, Tree],
        *,
        assume_equal: Site | None = (),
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

        Example:
            >>> run = gs.trace(lambda x, y: x.exp() + y, (torch.zeros(1), torch.ones(1)))
            >>> new = run.rerun({"y": torch.zeros(1)})
            >>> new.output, new.report.reused
            (tensor([1.]), ['exp'])
        """
        require_tolerances("run.rerun", rtol, atol)
        parent = self._outcome()
        return Run(rerun(parent, parse_changes(parent, changes), assume_equal, rtol, atol, verify, partial))

    def sweep(
        self,
        changes: Iterable[Mapping[Any, Tree]],
        *,
        of: Site = "output",
        metric: Callable[[Tree], Any] | None = None,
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
        outcome = self._outcome()
        outcome.check_fresh()
        with outside_any_trace("calls sweep"):
            return Sweeper(outcome, of, metric, limit, differentiable).sweep(changes, progress)


def require_run(caller: str, run: object, is_computed_with: bool = True) -> tuple[Held, Sites]:
    """What another feature needs of a run."""
    if not isinstance(run, Run):
        raise GraphSurgeonError(f"{caller} takes a Run, and got a {type(run).__name__}. Pass gs.trace(fn, args).")
    outcome = run._outcome()
    if is_computed_with:
        outcome.check_fresh()
    return outcome.held, outcome.sites
