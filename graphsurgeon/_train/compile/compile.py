"""`compile`: speed up a whole training step."""

import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base.errors import Inexact, require_callable
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.sizes.symbols import Sizes
from graphsurgeon._graphs.tape.fx_runtime import named
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._train.compile.cuda_graphs import POOLS, Captures
from graphsurgeon._train.compile.direction import cheaper_mode
from graphsurgeon._train.compile.fuse import Fused
from graphsurgeon._train.compile.halves import Halves
from graphsurgeon._train.compile.limits import ambient_problem, check_tape
from graphsurgeon._train.compile.runners import Runner
from graphsurgeon._train.compile.script import Declined, Script
from graphsurgeon._train.compile.sized_step import VaryingSizes
from graphsurgeon._train.compile.step import Failed, RunsOriginal, TrainingStep
from graphsurgeon._train.follow.endings import Ending
from graphsurgeon._train.follow.paths import needs_values
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.assuming import Assuming
from graphsurgeon._train.rewrite.claims import Tolerance
from graphsurgeon._train.rewrite.flow import Flow, Helper
from graphsurgeon._train.rewrite.passes.narrow import narrow_reads
from graphsurgeon._train.rewrite.passes.unused import drop_dead
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport
from graphsurgeon._train.rewrite.runtime.module import Rewritten
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import Call

_WORTH_NARROWING = 0.2  # Of the step's time. Its program then holds for these sizes alone.


def compile(
    fn: Callable[..., Tree],
    *,
    assume_equal: Site = (),
    rtol: float | None = None,
    atol: float | None = None,
    fuse: bool = False,
    cuda_graphs: bool | None = None,
) -> Rewritten:
    """A module that computes what `fn` does, with less work in forward and backward. It shares `fn`'s parameters.

    Forward, any `autograd.grad` inside it, and backward become one graph of kernels. Repeats run once, and parallel
    backward passes become one. The results have an ordinary history, so the training loop stays as it is.

    Args:
        fn: A module, or any callable. Usually it returns a loss.
        assume_equal: Sites that occur several times in a call, each time with the same value up to rounding. This is
            checked at every call.
        rtol: The relative tolerance of that check, as in `rerun`.
        atol: Its absolute tolerance.
        fuse: Also fuse the kernels with Inductor. That needs a C++ compiler, or Triton on a GPU.
        cuda_graphs: Replay each half as a CUDA graph. None means off.

    Example:
        >>> def slopes(x):
        ...     return [torch.autograd.grad(x.exp().sum(), x, create_graph=True)[0] for _ in range(2)]
        >>> step = gs.compile(slopes)
        >>> step(torch.zeros(1, requires_grad=True))[1].item(), bool(step.gs_report.changed)
        (1.0, True)
    """
    require_callable("gs.compile", fn)
    return Rewritten.like_original(CompileEngine(fn, assume_equal, (rtol, atol), fuse, bool(cuda_graphs)))


class CompileEngine(Assuming):
    """The engine of `gs.compile`: it makes a `TrainingStep` of each stretch."""

    name = "gs.compile"
    stored = (*Assuming.stored, "_fuse", "_cuda_graphs")

    def __init__(
        self, fn: Callable[..., Tree], assume_equal: Site, tolerance: Tolerance, fuse: bool, cuda_graphs: bool
    ) -> None:
        super().__init__(fn, assume_equal, tolerance)
        self._fuse, self._cuda_graphs = fuse, cuda_graphs

    def _start(self) -> None:
        super()._start()
        self._pools: weakref.WeakSet[Any] = weakref.WeakSet()

    def ambient_problem(self) -> str | None:
        return ambient_problem()

    def serves(self, stretch: Stretch, ending: Ending) -> bool:
        """Its results get one autograd node. A first eager run shows whether the code after them needs more."""
        leaves = [path for slot, path in stretch.leaves.items() if stretch.tensor_in(slot) is not None]
        for path in leaves:  # It has to gather its own gradient, so from now on it is an input.
            path.gives_out_leaf = True
        is_known = ending.is_final or stretch.at.ends > 1
        return is_known and not (leaves or ending.needs_nodes or stretch.at.needs_history)

    def builds_general(self, stretch: Stretch) -> bool:
        """A captured graph has fixed sizes."""
        return not (self._cuda_graphs and any([tensor.device.type in POOLS for tensor in stretch.inputs]))

    def build_general(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program:
        sizes = Sizes(stretch.sizes or ())
        with stretch.marked():
            program = self.build(
                stretch, held, call, VaryingSizes(sizes, [x for form in stretch.family for x in form.inputs])
            )
        if program.report.fallback is None and not sizes.count_free():
            return Program(None, RewriteReport(fallback="its backward takes a size as a plain number"))
        if program.report.fallback is None:
            program.admits, program.priced_at = sizes.admits, tuple(sizes.values)
        return program

    def build(
        self, stretch: Stretch, held: tuple[int, ...], call: Call, varying: VaryingSizes | None = None
    ) -> Program:
        flow: Flow
        flow, report = self.flow_of(stretch, held, call)
        flow.claims = self.claims_of(flow, call)
        flow, whole = _narrowed(flow), flow
        if varying is not None and flow is not whole:
            return Program(None, RewriteReport(fallback="it computes only the positions that are read"))
        script = Script(flow, flow.claims, needs_values(stretch.ops, stretch.inputs))
        tracked = [tensor.requires_grad for tensor in stretch.inputs]
        try:
            settings = check_tape(flow)
            flow.values.clear()
            flow.results.clear()
            script, halves = cheaper_mode(script, stretch.inputs, tracked, varying)
        except Declined as reason:
            report.fallback = str(reason)
            return Program(None, report)
        account = report._account = halves.account
        report.refused += account.refused
        is_asked_for = self._fuse or self._cuda_graphs or script.claims
        if not (account.pays() or flow.saves or is_asked_for):
            report.refused.append("calls the original: no work is repeated, and no backward passes run in parallel")
            return Program(None, report)
        report.changed += [*flow.changed, *account.lines]
        report.plain_flops, report.flops = int(account.eager.flops), int(account.compiled.flops)
        checks = [claim.check for claim in script.claims]
        given, results = len(halves.joint.forward.outputs), len(halves.joint.memories)
        captures = Captures(halves.forward, given, results, self._pools, report.refused) if self._cuda_graphs else None
        runner = Fused if self._fuse else Runner
        step = TrainingStep(script, halves, tracked, settings, checks, runner, captures, report, varying)
        saves = flow.saves + account.saves
        return _Compiled(step, report, float("inf") if is_asked_for else saves, parents=_parents(halves, held))

    def run(self, program: Program, stretch: Stretch, ending: Ending, **options: Any) -> list[Tensor] | None:
        if isinstance(program, _Compiled) and ending.hooked in program.parents:
            return None
        try:
            return super().run(program, stretch, ending, heirs=list(stretch.held().values()))
        except Declined as reason:
            raise Inexact(str(reason)) from None
        except RunsOriginal:
            program.report.served_by = "original"
        except Failed as failure:
            if not any([op.may_fail for op in stretch.ops]):  # Else the eager ops will raise it, from the user's line.
                raise Inexact(f"the compiled code failed with `{failure}`") from None
        return None


@dataclass(eq=False)
class _Compiled(Program):
    """The gradient at one of its `parents` is never formed, since another result is computed from that slot."""

    parents: Collection[int] = ()


def _parents(halves: Halves, held: tuple[int, ...]) -> set[int]:
    joint, count = halves.joint, len(halves.joint.forward.inputs)
    results = {count + joint.differentiable[i] for parents in joint.parents for i in parents}
    return {slot for slot, place in zip(held, joint.returned, strict=True) if place in results}


def _narrowed(flow: Flow) -> Flow:
    """No kernel pass can compute only what is indexed. The positions that it takes become ops of the flow."""
    if not any([node.name == "getitem" for node in flow.nodes]):
        return flow
    alive = drop_dead(flow)
    narrowed = narrow_reads(alive)
    if narrowed.saves - alive.saves <= _WORTH_NARROWING * sum(map(flow.seconds, flow.nodes)):
        return flow
    for slot, positions in narrowed.constants.items():
        make = functools.partial(torch.tensor, positions.tolist(), device=positions.device)
        narrowed.nodes.insert(0, Helper(narrowed.nodes[0], named("positions", make), ()).giving(slot))
    return narrowed
