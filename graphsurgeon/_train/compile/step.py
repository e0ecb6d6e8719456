"""A compiled step: what runs at each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.modes import plain_kernels
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.seals import Seal
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.graph import KernelGraph
from graphsurgeon._graphs.kernels.sizes.symbols import Values, formula
from graphsurgeon._graphs.kernels.strides import laid_out
from graphsurgeon._train.compile.cuda_graphs import Captures, Lease
from graphsurgeon._train.compile.halves import Backward, Halves
from graphsurgeon._train.compile.joint import Joint, Pattern, lower_step
from graphsurgeon._train.compile.limits import check_written, check_wrt
from graphsurgeon._train.compile.node import StepCall
from graphsurgeon._train.compile.runners import Runner
from graphsurgeon._train.compile.script import Declined, Script
from graphsurgeon._train.compile.sized_step import VaryingSizes
from graphsurgeon._train.follow.custom_functions import Settings, have_changed
from graphsurgeon._train.rewrite.claims import Check, Unverified
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport

_MAX_BACKWARDS = 32
_MAX_REBUILDS = 8  # In a row. After that the step is evidently one whose flat backward never serves.


class Failed(Exception):
    """A kernel raised, before anything was changed. The user's code may catch that error, or raise it at its line."""


class RunsOriginal(Exception):
    """The original is the quicker way to make this call."""


class TrainingStep:
    """The code of one variant of `gs.compile`: it runs the forward half, and gives the results their history."""

    def __init__(
        self,
        script: Script,
        halves: Halves,
        tracked: list[bool],
        settings: Settings,
        checks: list[Check],
        runner: Callable[[KernelGraph], Runner],
        captures: Captures | None,
        report: RewriteReport,
        varying: VaryingSizes | None = None,
    ) -> None:
        self.script, self.halves, self.tracked = script, halves, tracked
        self.varying, self._layouts = varying, formula(halves.joint.layouts)
        self.has_rebuilt, self._rebuilds = False, 0
        self._settings, self._checks, self._runner, self._captures = settings, checks, runner, captures
        self._report = report
        self._owners = halves.owners()
        self._forward = runner(halves.forward)
        self._joints: dict[Pattern, Joint | None] = {halves.joint.pattern: halves.joint}
        self._backwards: dict[Any, _Ready | None] = {}
        report.graphs.append(self._forward.module)
        if halves.whole is not None and halves.whole.targets:
            self._backwards[halves.joint.pattern, tuple(halves.joint.reached)] = self._ready(halves.whole)

    def __call__(self, *given: Tensor, sizes: Values = (), heirs: Sequence[Tensor] = ()) -> Tree:
        """`sizes` are the values of the symbols, which `varying` has to admit. `heirs` will become the outputs."""
        tensors, joint = list(given), self.halves.joint
        self._before(tensors)
        random = self.script.random_state()
        # Before the half makes views of them, which a seal cannot tell from other aliases.
        seal = Seal().add(t for i, t in enumerate(tensors) if i not in joint.written) if joint.differentiable else None
        try:
            outputs, lease = self._run(tensors, sizes)
            count, states = len(joint.memories), len(joint.memories) + len(joint.written)
            if self._checks:  # A GPU waits for this. Any later, a wrong loss would be out and statistics updated.
                with plain_kernels():
                    Unverified(self._checks, outputs[states : len(joint.forward.outputs)])()
            results = [laid_out(t.detach(), strides) for t, strides in zip(outputs, self._layouts(sizes), strict=False)]
        except BaseException:
            self.script.set_random_state(random)
            raise
        found = self._write_back(tensors, outputs[count:states])
        for position in joint.flagged:
            tensors[position].requires_grad_()
        if seal is not None:
            call = StepCall(self, found, results, random, seal)
            call.saved, call.lease, call.sizes = outputs[len(joint.forward.outputs) :], lease, sizes
            with torch.enable_grad():
                tracked = call.attach([results[i] for i in joint.differentiable], [tensors[i] for i in joint.reached])
            for i, result in zip(joint.differentiable, tracked, strict=True):
                results[i] = result
            objects = dict(zip(joint.returned, heirs, strict=False))
            call.watch([objects.get(len(tensors) + i, results[i]) for i in joint.differentiable], tracked)
        tensors += results
        return [tensors[i] for i in joint.returned]

    def admits(self, sizes: Values) -> bool:
        """Each new backward half may add guards."""
        return self.varying is None or self.varying.sizes.admits(sizes)

    def _before(self, tensors: list[Tensor]) -> None:
        joint = self.halves.joint
        if self._rebuilds < _MAX_REBUILDS:
            self._rebuilds, self.has_rebuilt = (self._rebuilds + 1) * self.has_rebuilt, False
            if self._rebuilds == _MAX_REBUILDS:
                self._report.changed.clear()
                self._report.refused.append(
                    "calls the original: each backward needed eager's history, as it does under `create_graph=True` or "
                    "`vmap`, or once an input's `.data` has been replaced. Take such gradients inside the compiled "
                    "function"
                )
        if self._rebuilds == _MAX_REBUILDS:
            raise RunsOriginal
        if joint.wrt:
            check_wrt(tensors, joint.wrt)
        if joint.written:
            check_written(tensors, joint.written)

    def _run(self, tensors: list[Tensor], sizes: Values) -> tuple[list[Tensor], Any]:
        try:
            captured = None if self._captures is None else self._captures.forward(self._forward, tensors)
            return captured or (self._forward(list(tensors), sizes), None)
        except GraphSurgeonError:
            raise
        except (RuntimeError, IndexError) as error:
            raise Failed(str(error).splitlines()[0]) from error

    def _write_back(self, tensors: list[Tensor], states: list[Tensor]) -> list[Tensor]:
        """Returns the inputs as they were."""
        joint, found = self.halves.joint, list(tensors)
        for position, state in zip(joint.written, states, strict=True):
            tensor = tensors[position]
            if joint.differentiable:
                found[position] = tensor.clone()
            (tensor.data if position in joint.statistics else tensor).copy_(state.detach())
        return found

    def backward_for(self, pattern: Pattern, wanted: tuple[int, ...], call: StepCall) -> "_Ready | None":
        if have_changed(self._settings) or not self.admits(call.sizes):
            return None
        if (pattern, wanted) not in self._backwards and len(self._backwards) < _MAX_BACKWARDS:
            with collector_paused():
                half = self._backward_half(pattern, wanted, call)
                self._backwards[pattern, wanted] = None if half is None else self._ready(half)
        ready = self._backwards.get((pattern, wanted))
        if ready is not None:
            self._report.graphs[1:] = [ready.runner.module]
        return ready

    def _backward_half(self, pattern: Pattern, wanted: tuple[int, ...], call: StepCall) -> Backward | None:
        if self.varying is not None:
            self.varying.sizes.move_to(call.sizes)
        if pattern not in self._joints:
            try:
                with self.script.drawing_from(call.random):
                    self._joints[pattern] = lower_step(self.script, call.inputs, self.tracked, pattern, self.varying)
            except Declined:
                self._joints[pattern] = None
        joint = self._joints[pattern]
        return None if joint is None else self.halves.backward(joint, wanted)

    def _ready(self, half: Backward) -> "_Ready":
        return _Ready(half, self._runner(half.graph), {i for read in half.reads for i in self._owners[read]})


class _Ready:
    """A backward half with the runner that executes it."""

    def __init__(self, half: Backward, runner: Runner, watched: set[int]) -> None:
        self.reads, self.targets, self.runner, self.watched = half.reads, half.targets, runner, watched
        self.eager_reads = half.eager_reads
        self._cotangents = formula([value.strides for value in half.graph.inputs[len(half.reads) :]])

    def run(self, tensors: list[Tensor], lease: Lease | None, sizes: Values) -> list[Tensor]:
        for i, strides in enumerate(self._cotangents(sizes), len(self.reads)):
            tensors[i] = laid_out(tensors[i].resolve_conj().resolve_neg(), strides)
        found = self.runner(tensors, sizes) if lease is None else lease.backward(self.runner, tensors, len(self.reads))
        return [gradient.contiguous() if 0 in gradient.stride() else gradient.detach() for gradient in found]
