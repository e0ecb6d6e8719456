"""Warm training steps through `gs.compile`, beside `torch.compile` and `make_fx` with Inductor."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import graphsurgeon as gs
from benchmarks import losses
from benchmarks.losses import Workload
from benchmarks.models import distilgpt2, resnet18
from benchmarks.timing import Row, Settings, Work, assert_agree, captured, first_line

# Each with its count of points on a CPU, and on a GPU.
WORKLOADS = (
    ("ray field", losses.ray_field, 2048, 20_000),
    ("ray field", losses.ray_field, 256, 2048),
    ("signed distance", losses.signed_distance, 4096, 20_000),
    ("Burgers", losses.burgers, 4096, 20_000),
    ("Navier-Stokes", losses.navier_stokes, 2048, 20_000),
)


def step_of(loss: Callable[..., Any], work: Workload, every_leaf: bool = False) -> Work:
    """Forward and backward. The gradients are the weights', and with `every_leaf` the points' too."""
    weights = list(work.net.parameters())

    def step() -> list[torch.Tensor]:
        value = loss(*work.inputs)
        value.backward(inputs=None if every_leaf else weights)
        found = [value, *(weight.grad for weight in weights if weight.grad is not None)]
        for leaf in (*weights, *work.inputs):  # Freeing them in the next step would lower that one's peak.
            leaf.grad = None
        return found

    return step


def by_torch_compile(work: Workload) -> Work:
    """It traces inner gradients only under a setting, and raises in backward without it."""
    compiled = torch.compile(work.loss, fullgraph=True, dynamic=False)

    def loss(*inputs: torch.Tensor) -> torch.Tensor:
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            return compiled(*inputs)

    return step_of(loss, work)


def by_make_fx(work: Workload) -> Work:
    """Trace the whole step, backward included, and compile that."""
    weights = list(work.net.parameters())

    def whole(*inputs: torch.Tensor) -> list[torch.Tensor]:
        value = work.loss(*inputs)
        return [value.detach(), *(g for g in torch.autograd.grad(value, weights, allow_unused=True) if g is not None)]

    compiled: list[Any] = []

    def step() -> list[torch.Tensor]:
        if not compiled:
            compiled.append(torch.compile(make_fx(whole)(*work.inputs)))
        with torch.no_grad():
            return compiled[0](*work.inputs)

    return step


def race(title: str, name: str, eager: Work, other: Work, settings: Settings, counts: bool = False) -> Iterator[Row]:
    expected, start = eager(), time.perf_counter()
    found = other()
    first_call = time.perf_counter() - start
    assert_agree(found, expected, 2e-2)
    for _ in range(3):  # A CUDA graph is captured once its shape has come back.
        other()
    result = gs.benchmark(eager, other, seconds=settings.seconds, check=False, device=settings.device)
    slow, fast = result.seconds
    note = f"{slow * 1e3:.1f} ms / {fast * 1e3:.1f} ms"
    yield Row(title, f"speedup of {name}", result.speedup, *result.interval, note=note)
    repaid = f"repaid after {math.ceil((first_call - fast) / (slow - fast))} steps" if slow > 1.05 * fast else ""
    yield Row(title, f"first step of {name}, seconds", first_call, note=repaid)
    yield Row(title, f"peak memory of {name}, over eager's", result.peak_bytes[1] / result.peak_bytes[0])
    if counts:
        yield Row(title, f"FLOPs, eager's over {name}'s", result.flop_ratio)


def race_peer(title: str, name: str, eager: Work, make: Callable[[], Work], settings: Settings) -> Iterator[Row]:
    """Like `race`, for a contender that may be missing, fail or be wrong."""
    try:
        yield from race(title, name, eager, make(), settings)
    except Exception as error:
        yield Row(title, f"speedup of {name}", None, note=first_line(error))


def with_peers(title: str, work: Workload, settings: Settings) -> Iterator[Row]:
    def ours(**options: Any) -> Any:
        return gs.compile(work.loss, assume_equal=work.assume_equal, **options)

    eager = step_of(work.loss, work)
    yield from race(title, "gs.compile", eager, step_of(ours(), work), settings, counts=True)
    if (by_hand := captured(eager, settings)) is not None:
        yield from race(title, "cuda_graphs=True", eager, step_of(ours(cuda_graphs=True), work), settings)
        yield from race(title, "eager under a CUDA graph", eager, by_hand, settings)
    if not settings.quick:
        yield from race(title, "fuse=True", eager, step_of(ours(fuse=True), work), settings)
    if not (settings.quick or settings.is_cpu):
        yield from race(title, "both options", eager, step_of(ours(fuse=True, cuda_graphs=True), work), settings)
    if work.assume_equal:  # Only there do the points' own gradients cost more.
        both = (step_of(loss, work, every_leaf=True) for loss in (work.loss, ours()))
        yield from race(f"{title}, with d.grad", "gs.compile", *both, settings, counts=True)
    peers = {"torch.compile": by_torch_compile, "make_fx with Inductor": by_make_fx}
    for name, make in peers.items() if settings.peers else ():
        yield from race_peer(title, name, eager, partial(make, work), settings)


def inner_gradients(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # A first step is to include all of compiling.
        gs.compile(torch.sin, fuse=not settings.quick)(torch.ones(8, device=settings.device))  # But no imports.
        for name, build, on_cpu, on_gpu in WORKLOADS + (() if settings.is_cpu else ((*WORKLOADS[-1][:3], 5000),)):
            with torch.device(settings.device):
                work = build(count := settings.size(16, on_cpu, on_gpu))
            try:
                yield from with_peers(f"compile: {name}, {count} points", work, settings)
            except Exception as error:
                yield Row(f"compile: {name}, {count} points", "the rest", None, note=first_line(error))


def nothing_to_share(settings: Settings) -> Iterator[Row]:
    net, images = resnet18(settings), torch.randn(8, 3, 112, 112, device=settings.device)
    model, ids = distilgpt2(settings)
    for name, work in {
        "resnet18": Workload(net, lambda x: net(x).logsumexp(-1).mean(), (images,)),
        "distilgpt2": Workload(model, lambda ids: model(ids, labels=ids, use_cache=False).loss, (ids,)),
    }.items():
        both = (step_of(loss, work) for loss in (work.loss, gs.compile(work.loss)))
        yield from race(f"compile: {name}", "gs.compile", *both, settings, counts=True)


PARTS = (inner_gradients, nothing_to_share)
