"""`optimize`: merge common subexpressions, remove dead code, fold constants, and compute only what is indexed."""

from collections.abc import Callable

from graphsurgeon._base.errors import require_callable
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.assuming import Assuming
from graphsurgeon._train.rewrite.emit import graph_of
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.passes import PASSES, TapeStage
from graphsurgeon._train.rewrite.runtime.module import Rewritten
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import Call


def optimize(
    fn: Callable[..., Tree], *, assume_equal: Site = (), rtol: float | None = None, atol: float | None = None
) -> Rewritten:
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
    return Rewritten.like_original(OptimizeEngine(fn, assume_equal, (rtol, atol)))


class OptimizeEngine(Assuming):
    """The engine of `gs.optimize`: it runs the tape passes on each stretch, and generates code from the last."""

    name = "gs.optimize"
    yields_to_dynamo = True

    def build(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program:
        flow: Flow
        flow, report = self.flow_of(stretch, held, call)
        flow.claims = self.claims_of(flow, call)
        for each in PASSES.at(*TapeStage):
            flow = each.run(flow)
        report.refused += flow.refused
        if not (flow.saves or flow.claims):
            return Program(None, report)
        report.changed += flow.changed
        report.graphs.append(graph_of(flow))
        return Program(report.graphs[0].forward, report, flow.saves)
