"""Replay each half of a step as a CUDA graph, which launches all its kernels at once.

A graph reads and writes fixed addresses. So inputs are copied in and results out, weights are guarded by their
addresses, and a call whose backward is pending holds a lease on the saved tensors.
"""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import address_of
from graphsurgeon._base.seals import Seal
from graphsurgeon._graphs.kernels.buffers import Buffers
from graphsurgeon._graphs.kernels.graph import CHECK, KernelGraph
from graphsurgeon._graphs.kernels.strides import exact_copy, unexpanded
from graphsurgeon._graphs.kernels.waiting import waits_for_device
from graphsurgeon._train.compile.cuda_pool import CudaPool, Launches
from graphsurgeon._train.compile.runners import Runner

MAX_POOLS = 4  # For each module.
_CALLS_BEFORE = 2  # Only a shape that comes back is worth a pool.


class Pool(Protocol):
    """The memory of some graphs, of which one runs at a time."""

    def capture(self, work: Launches) -> tuple[Callable[[], None], list[Tensor]]:
        """A function that does `work` again, and the tensors that it then fills. Generators are left as they were."""


POOLS: dict[str, Callable[[torch.device], Pool]] = {"cuda": CudaPool}  # By the type of device.


def why_not(graph: KernelGraph, results: int, device: torch.device) -> str | None:
    """What keeps a half from being captured. Its first `results` outputs go to the caller."""
    if device.type not in POOLS:
        return f"the step runs on `{device}`"
    if any(value.device != device for value in graph.inputs):
        return f"not all of the step's tensors are on `{device}`"
    for step in graph.steps:
        away = [value for value in step.inputs if value.device != device]
        is_copy = step.name in ("_to_copy", "copy") and len({v.device for v in (*step.inputs, *step.outputs)}) > 1
        if step.name == CHECK:
            what = "reads a value on the host, or has a shape that depends on values"
        elif is_copy or any(value.ndim for value in away) or (step.draws and step.out.device != device):
            what = "uses another device"
        elif step.draws and any(value.device != device for value in step.outputs):
            # Efficient attention leaves it on the device if captured, and its backward looks there only if captured.
            # That cannot even be warmed up, so neither half is captured.
            what = "keeps the seed of its dropout on the host"
        elif waits_for_device(step, device):
            what = f"runs `{step.name}`, which waits for the device"
        elif any(isinstance(value, torch.Generator) for value in (*step.args, *step.kwargs.values())):
            what = "draws from a generator of its own"
        else:
            continue
        return f"{step.origin.node.source} {what}"
    roots = list(map(Buffers(graph).root, set(graph.outputs[:results])))
    if len(set(roots)) < len(roots) or not set(roots).isdisjoint(graph.inputs):
        return "a result shares memory with an input or another result"
    return None


class _Captured:
    """One half, on tensors of which those at `copied` are new at each call."""

    def __init__(self, pool: Pool, runner: Runner, tensors: list[Tensor], copied: list[int]) -> None:
        self._copied = copied
        with torch.inference_mode(False):
            fixed = [tensor.detach() for tensor in tensors]
            for i in copied:
                fixed[i] = exact_copy(fixed[i])
            self._fixed, self._targets = fixed, [unexpanded(fixed[i]) for i in copied]
            self._replay, self._outputs = pool.capture(lambda: runner(list(fixed)))

    def __call__(self, tensors: list[Tensor], given: int) -> list[Tensor]:
        """The first `given` outputs are copies."""
        with _torch.bare_kernels():
            if self._copied:
                _torch.copy_all(self._targets, [unexpanded(tensors[i]) for i in self._copied])
            self._replay()
            copies = {id(tensor): tensor for tensor in self._outputs[:given]}
            copies = {key: tensor.clone() for key, tensor in copies.items()}
        return [*(copies[id(tensor)] for tensor in self._outputs[:given]), *self._outputs[given:]]


class _Graphs:
    """The halves of one step at one set of addresses."""

    def __init__(
        self, device: torch.device, runner: Runner, tensors: list[Tensor], refuse: Callable[[str], None]
    ) -> None:
        self.device, self.pool, self.refuse = device, POOLS[device.type](device), refuse
        copied = [i for i, tensor in enumerate(tensors) if type(tensor) is not nn.Parameter]
        self._seal = Seal().vouch_for(t for t in tensors if type(t) is nn.Parameter)  # The graphs hold views of them.
        self.forward = _Captured(self.pool, runner, tensors, copied)
        self.backwards: dict[Runner, _Captured | None] = {}
        self.lease: Callable[[], Lease | None] = lambda: None


class Lease:
    """While it lives, the forward graph's saved tensors are one call's."""

    def __init__(self, graphs: _Graphs) -> None:
        self._graphs, graphs.lease = graphs, weakref.ref(self)

    def backward(self, runner: Runner, tensors: list[Tensor], saved: int) -> list[Tensor]:
        """The first `saved` of `tensors` are the forward graph's."""
        graphs = self._graphs
        if runner not in graphs.backwards:
            graphs.backwards[runner] = None
            if (reason := why_not(runner.graph, 0, graphs.device)) is not None:
                graphs.refuse(f"in backward, {reason}")
            else:
                try:
                    graphs.backwards[runner] = _Captured(graphs.pool, runner, tensors, [*range(saved, len(tensors))])
                except RuntimeError as error:
                    graphs.refuse(f"capturing backward failed with `{str(error).splitlines()[0]}`")
        captured = graphs.backwards[runner]
        return runner(tensors) if captured is None else captured(tensors, len(runner.graph.outputs))


class Captures:
    """Decides, at each call of one step, whether a graph serves it."""

    def __init__(self, graph: KernelGraph, given: int, results: int, live: weakref.WeakSet, refused: list[str]) -> None:
        """The first `given` outputs are used at once. `live` has the graphs of all of the module's steps."""
        self._given, self._live, self._refused = given, live, refused
        devices = sorted(graph.devices | {value.device for value in graph.inputs}, key=lambda d: d.type not in POOLS)
        self._device = devices[0] if devices else torch.device("cpu")
        self._graphs: _Graphs | None = None
        self._addresses: list[tuple[int, int | torch.SymInt]] = []
        self._calls = 0
        self._is_off = (reason := why_not(graph, results, self._device)) is not None
        if reason is not None:
            _refuse(refused, reason)

    def forward(self, runner: Runner, tensors: list[Tensor]) -> tuple[list[Tensor], Lease] | None:
        if self._is_off:
            return None
        weights = [tensor for tensor in tensors if type(tensor) is nn.Parameter]
        # To a seal, `data_ptr` would mean that the memory has escaped.
        addresses = [(address_of(weight.untyped_storage()), weight.storage_offset()) for weight in weights]
        if addresses != self._addresses:
            self._addresses, self._graphs, self._calls = addresses, None, 0
        self._calls += 1
        if self._graphs is None and self._calls > _CALLS_BEFORE:
            self._capture(runner, tensors)
        graphs = self._graphs
        if graphs is None or graphs.lease() is not None:
            return None
        lease = Lease(graphs)
        return graphs.forward(tensors, self._given), lease

    def _capture(self, runner: Runner, tensors: list[Tensor]) -> None:
        refused = self._refused
        if len(self._live) >= MAX_POOLS:
            _refuse(refused, f"{MAX_POOLS} other shapes hold a memory pool already")
            return
        try:
            self._graphs = _Graphs(self._device, runner, tensors, lambda reason: _refuse(refused, reason))
            self._live.add(self._graphs)
        except RuntimeError as error:
            self._is_off = True
            _refuse(refused, f"capturing it failed with `{str(error).splitlines()[0]}`")


def _refuse(refused: list[str], reason: str) -> None:
    if (line := f"runs without a CUDA graph: {reason}") not in refused:
        refused.append(line)
