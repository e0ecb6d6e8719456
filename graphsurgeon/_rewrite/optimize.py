"""`optimize`: merge common subexpressions, remove dead code, fold constants, and compute only what is indexed."""

from collections.abc import Callable

from torch import nn

from graphsurgeon._base.tree import Tree
from graphsurgeon._errors import require_callable
from graphsurgeon._rewrite.claims import claims_of, site_list
from graphsurgeon._rewrite.emit import Emitter
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._rewrite.passes import PASSES, TapeStage
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._rewrite.runtime.engine import Engine
from graphsurgeon._rewrite.runtime.module import Rewritten
from graphsurgeon._rewrite.runtime.variant import Code, RewriteReport
from graphsurgeon._tape.grammar import Site


def optimize(
    fn: Callable[..., Tree], *, assume_equal: Site = (), rtol: float | None = None, atol: float | None = None
) -> nn.Module:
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
    return Rewritten.like_original(_Optimize(fn, site_list(assume_equal), rtol, atol))


class _Optimize(Engine):
    """The engine of `gs.optimize`: it runs the tape passes on each dry run, and generates code from the last."""

    name = "gs.optimize"

    def __init__(self, fn: Callable[..., Tree], assumed: list[Site], rtol: float | None, atol: float | None) -> None:
        super().__init__(fn)
        self._assumed, self._tolerance = assumed, (rtol, atol)

    def compile(self, dry: DryRun, report: RewriteReport) -> Code | None:
        flow = DryFlow(dry)
        flow.claims = claims_of(dry.sites, self._assumed, *self._tolerance)
        for each in PASSES.at(*TapeStage):
            flow = each.run(flow)
        report.refused += flow.refused
        if not (flow.saves or flow.claims):
            return None
        report.changed += flow.changed
        emitter = Emitter(flow, flow.inputs)
        emitter.add(flow.nodes)
        report.graphs.append(emitter.finish(emitter.result()))
        return Code(report.graphs[0], flow, flow.nodes)
