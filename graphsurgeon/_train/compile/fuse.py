"""Run a kernel graph with its kernels fused by Inductor.

Checks and random draws stay as they are, between fused parts, so that a step draws the very numbers that eager does.
"""

from collections import defaultdict
from functools import cached_property

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.inductor import Compiled, inductor, lacks_compiler
from graphsurgeon._base.errors import GraphSurgeonError, warn_fallback
from graphsurgeon._base.modes import plain_kernels
from graphsurgeon._graphs.kernels.graph import CHECK, KernelGraph, Step, Value
from graphsurgeon._graphs.kernels.sizes.symbols import Size, Values
from graphsurgeon._graphs.kernels.to_fx import to_fx
from graphsurgeon._train.compile.runners import Runner

_MAX_VERSIONS = 4


class Fused(Runner):
    """Runs a graph in parts: Inductor takes those that it may fuse, and the other kernels stay as they are."""

    @cached_property
    def _parts(self) -> list[tuple[Runner, set[Value]]]:
        """Each with the values that no later part reads."""
        parts, later = [], set(self.graph.outputs)
        for steps in reversed(_stages(self.graph)):
            made = [value for step in steps for value in step.outputs]
            own = set(made)
            read = (value for step in steps for value in step.inputs if value not in own and value.held is None)
            inputs = list(dict.fromkeys(read))
            part = KernelGraph(steps, inputs, [value for value in made if value in later])
            is_fused = not any(map(_stays, steps)) and not all(step.is_free for step in steps)
            parts.append(((_Inductor if is_fused else Runner)(part), set(inputs) - later))
            later.update(inputs)
        return parts[::-1]

    def __call__(self, tensors: list[Tensor], sizes: Values = ()) -> list[Tensor]:
        values = dict(zip(self.graph.inputs, tensors, strict=True))
        tensors.clear()
        for part, done in self._parts:
            given = [values.pop(value) if value in done else values[value] for value in part.graph.inputs]
            values.update(zip(part.graph.outputs, part(given, sizes), strict=True))
        return [values[value] if value in values else value.tensor() for value in self.graph.outputs]


def _stays(step: Step) -> bool:
    """Inductor cannot hold these, or would change what they give. An RNN's workspace has no size that it knows."""
    if step.facts is None:
        return step.name == CHECK
    if step.facts.secret_write:  # It would drop the copy that this kernel is given to write to.
        return True
    return step.draws or step.has_dynamic_shape or step.facts.custom or "rnn" in step.name


def _stages(graph: KernelGraph) -> list[list[Step]]:
    """Steps that stay, in even stages, go as early as their order allows. Nothing passes a check that is before it."""
    stages: dict[int, list[Step]] = defaultdict(list)
    ready: dict[Value, int] = {}
    floor = latest = 0
    for step in graph.steps:
        stage = max([floor, *(ready.get(value, 0) for value in step.inputs)])
        if _stays(step) or (step.is_free and not step.inputs):
            stage = latest = max(latest, stage + stage % 2)
            floor = stage if step.name == CHECK else floor
        else:
            stage += 1 - stage % 2
        stages[stage].append(step)
        ready.update(dict.fromkeys(step.outputs, stage))
    return [stages[stage] for stage in sorted(stages)]


class _Inductor(Runner):
    """Runs one part as code that Inductor compiles at the first call."""

    def __init__(self, graph: KernelGraph) -> None:
        super().__init__(graph)
        self._versions: list[Compiled] = []  # Inductor has guards of its own, as on what fits an index of 32 bits.

    def __call__(self, tensors: list[Tensor], sizes: Values = ()) -> list[Tensor]:
        with plain_kernels():
            for admits, run in self._versions:
                if admits(tensors, sizes):
                    return run(tensors, sizes)
            self._versions.append(self._compile([tensor.detach() for tensor in tensors], sizes))
            return self._versions[-1].run(tensors, sizes)

    def _compile(self, examples: list[Tensor], sizes: Values) -> Compiled:
        unfused = Compiled(lambda *_: True, super().__call__)
        if len(self._versions) == _MAX_VERSIONS:
            warn_fallback("gs.compile runs part of this step unfused at new sizes, as Inductor's code fits too few.")
            return unfused
        varying = [[type(size) is Size for size in value.shape] for value in self.graph.inputs]
        try:
            with _torch.without_modes(), torch.inference_mode(False), torch.no_grad():
                return inductor(to_fx(self.graph, symbols=len(sizes)), examples, varying, sizes)
        except Exception as error:
            if lacks_compiler(error):
                raise GraphSurgeonError(
                    "gs.compile(fuse=True) needs a compiler, and Inductor found none. For a CPU install a C++ "
                    "compiler, such as `g++` or `clang++`, or name it in the environment variable CXX. For a GPU "
                    "run `pip install triton`. Or leave out `fuse=True`."
                ) from error
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            warn_fallback(f"gs.compile runs part of this step unfused, as Inductor failed on it with `{cause}`.")
        return unfused
