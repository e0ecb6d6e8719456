"""`compile`: speed up a whole training step."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._compile.cuda_graphs import Captures
from graphsurgeon._compile.followed import Follower
from graphsurgeon._compile.fuse import Fused
from graphsurgeon._compile.limits import ambient_problem, check_tape
from graphsurgeon._compile.modes import cheaper_mode
from graphsurgeon._compile.runners import Runner
from graphsurgeon._compile.script import Declined, Script
from graphsurgeon._compile.step import Failed, RunsOriginal, TrainingStep
from graphsurgeon._errors import require_callable
from graphsurgeon._rewrite.claims import claims_of, site_list
from graphsurgeon._rewrite.flow import DryFlow, Flow
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._rewrite.runtime.engine import Engine
from graphsurgeon._rewrite.runtime.module import Rewritten
from graphsurgeon._rewrite.runtime.variant import Code, Key, RewriteReport, Variant
from graphsurgeon._tape.grammar import Site

_MAX_STATES = 5  # Recordings that differ only in Python's values, and have each served one call.


def compile(
    fn: Callable[..., Tree],
    *,
    assume_equal: Site = (),
    rtol: float | None = None,
    atol: float | None = None,
    fuse: bool = False,
    cuda_graphs: bool | None = None,
) -> nn.Module:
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
    return Rewritten.like_original(_Compile(fn, site_list(assume_equal), (rtol, atol), fuse, bool(cuda_graphs)))


class _Compile(Engine):
    """The engine of `gs.compile`: it makes a `TrainingStep` of each dry run."""

    name = "gs.compile"
    repayment = 0.002  # Getting ready costs as much as hundreds of calls save.

    def __init__(
        self,
        fn: Callable[..., Tree],
        assumed: list[Site],
        tolerance: tuple[float | None, float | None],
        fuse: bool,
        cuda_graphs: bool,
    ) -> None:
        super().__init__(fn)
        self._assumed, self._tolerance, self._fuse, self._cuda_graphs = assumed, tolerance, fuse, cuda_graphs

    def _start(self) -> None:
        super()._start()
        self._follower: Follower | None = None  # Once recordings have failed to stand for the user's code.
        self._pools: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if local.recorder is None and (problem := ambient_problem()) is not None:
            return self._fall_back(problem, args, kwargs)
        if self._follower is None or local.recorder or local.editors or local.sharing or local.following:
            return super().__call__(args, kwargs)
        return self._follow(self._follower, args, kwargs)

    def _follow(self, follower: Follower, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        result, self.report = follower(self.fn, args, kwargs), follower.report
        if self.report.fallback is not None:
            self._note_fallback(self.report.fallback)
        return result

    def _without_recording(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """Sites are found in a recording of the user's code, so `assume_equal` needs one."""
        if self._assumed:
            return super()._without_recording(reason, args, kwargs)
        self._follower = Follower(self._step, reason)
        return self._follow(self._follower, args, kwargs)

    def _is_restless(self, key: Key) -> bool:
        alike = [variant for known, variant in self._variants if known[0][1:] == key[0][1:] and not variant.calls]
        return len(alike) >= _MAX_STATES and not self._assumed

    def compile(self, dry: DryRun, report: RewriteReport) -> Code | None:
        flow = DryFlow(dry)
        script = Script(flow, claims_of(dry.sites, self._assumed, *self._tolerance))
        tensors = [*dry.arguments, *(dry.recording.state.externals[slot] for slot in script.externals)]
        step = self._step(flow, script, tensors, report, dry=dry)
        return None if step is None else Code(step, flow, (), externals=script.externals)

    def _step(
        self,
        flow: Flow,
        script: Script,
        tensors: list[Tensor],
        report: RewriteReport,
        overhead: float = 0,
        dry: DryRun | None = None,
    ) -> TrainingStep | None:
        tracked = [tensor.requires_grad for tensor in tensors]
        try:
            settings = check_tape(flow)
            if dry is not None:
                dry.recording.drop_values()
            flow.values.clear()
            script, halves = cheaper_mode(script, tensors, tracked)
        except Declined as reason:
            report.fallback = str(reason)
            return None
        if dry is not None:
            for spot, _ in settings:
                dry.state.add_spot(*spot)
            dry.state.accept()
        report._account = halves.account
        report.refused += halves.account.refused
        if not (halves.account.pays(overhead) or self._fuse or self._cuda_graphs or script.claims):
            report.refused.append("calls the original: no work is repeated, and no backward passes run in parallel")
            return None
        report.changed += halves.account.lines
        checks = [claim.check for claim in script.claims]
        given, results = len(halves.joint.forward.outputs), len(halves.joint.memories)
        captures = Captures(halves.forward, given, results, self._pools, report.refused) if self._cuda_graphs else None
        runner, has_effects = Fused if self._fuse else Runner, dry is not None and dry.effects is not None
        return TrainingStep(script, halves, tracked, settings, checks, runner, captures, report, has_effects)

    def _run(
        self, key: Key, variant: Variant, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tree:
        try:
            return super()._run(key, variant, tensors, args, kwargs)
        except Declined as reason:
            problem = str(reason)
        except RunsOriginal:
            problem = None
        except Failed as failure:
            problem, output = f"the compiled code failed with `{failure}`", self.plain(*args, **kwargs)
            self._note_fallback(problem)
            return output
        return self.plain(*args, **kwargs) if problem is None else self._fall_back(problem, args, kwargs)
