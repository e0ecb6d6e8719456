"""Derivatives that `gs.compile` carries forward, beside forward mode by hand, `torch.compile`, torch-jet and ZCS."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.func import hessian, vmap

import graphsurgeon as gs
from benchmarks import equations
from benchmarks.equations import Problem
from benchmarks.losses import Workload
from benchmarks.timing import Row, Settings, Work, peer, ratio
from benchmarks.training import by_torch_compile, race, race_peer, step_of


def _step(problem: Problem, loss: Callable[..., torch.Tensor]) -> Work:
    return step_of(loss, Workload(problem.net, loss, (problem.x,)))


def _by_jet(problem: Problem) -> Work:
    """torch-jet's collapsed Laplacian. The package is `jet-for-pytorch`, and needs Python 3.12."""
    import jet

    laplacian = vmap(jet.laplacian(problem.net, (problem.x[0].detach(),)))
    return _step(problem, lambda x: (laplacian(x.detach()) - 1).square().mean())


def _contest(title: str, problem: Problem, settings: Settings, **peers: Callable[[Problem], Work]) -> Iterator[Row]:
    eager, by_hand = _step(problem, problem.written), _step(problem, problem.by_hand)
    yield from race(title, "gs.compile", eager, _step(problem, gs.compile(problem.written)), settings, counts=True)
    yield ratio(title, "speedup by hand", eager, by_hand, settings)
    if not settings.quick:
        fused = _step(problem, gs.compile(problem.written, fuse=True))
        yield from race(title, "fuse=True", eager, fused, settings)
        yield ratio(title, "speedup of fuse=True over by hand", by_hand, fused, settings)
    peers["torch.compile"] = lambda problem: by_torch_compile(Workload(problem.net, problem.written, (problem.x,)))
    for name, make in peers.items() if settings.peers else ():
        yield from race_peer(title, name, eager, partial(make, problem), settings)


def as_written(settings: Settings) -> Iterator[Row]:
    points, functions = settings.size(1 / 64, 1), settings.size(3, 32)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # A first step is to include all of compiling.
        gs.compile(torch.sin, fuse=not settings.quick)(torch.ones(8, device=settings.device))  # But no imports.
        with torch.device(settings.device):
            poissons = {n: equations.poisson(n, int(512 * points)) for n in settings.size([3], [12, 30])}
            flow, operator = equations.navier_stokes(int(1024 * points)), equations.operator(functions)
        for n, problem in poissons.items():
            yield from _contest(f"Poisson, {n} dimensions", problem, settings, **{"torch-jet": _by_jet})
        yield from _contest("Navier-Stokes, vector form", flow, settings)
        yield from _contest(f"DeepONet, {functions} functions", operator, settings)


def with_torch_func(settings: Settings) -> Iterator[Row]:
    with torch.device(settings.device):
        problem = equations.poisson(n := settings.size(3, 12), settings.size(8, 512))

    def loss(x: torch.Tensor) -> torch.Tensor:
        curvature = vmap(hessian(lambda point: problem.net(point)[0]))(x.detach())
        return (curvature.diagonal(0, 1, 2).sum(1) - 1).square().mean()

    title, steps = f"Poisson by vmap(hessian), {n} dimensions", [_step(problem, f) for f in (loss, gs.compile(loss))]
    yield from race(title, "gs.compile", *steps, settings, counts=True)


def getting_ready(settings: Settings) -> Iterator[Row]:
    for n in settings.size([4], [25, 50, 100]):
        with torch.device(settings.device):
            problem = equations.poisson(n, settings.size(8, 512))
        seconds = []
        for loss in (problem.written, gs.compile(problem.written)):
            start = time.perf_counter()
            float(_step(problem, loss)()[0].detach())
            seconds.append(time.perf_counter() - start)
        note = f"{seconds[1] / seconds[0]:.0f} eager steps"
        yield Row(f"Poisson, {n} dimensions", "first step of gs.compile, seconds", seconds[1], note=note)


def deeponet(functions: int, is_zcs: bool) -> Any:
    """DeepXDE's example of a diffusion with a reaction, whose source is the input function."""
    os.environ.setdefault("DDE_BACKEND", "pytorch")
    import deepxde as dde

    def pde(x: Any, u: Any, source: Any) -> Any:
        if is_zcs:
            lazy = dde.zcs.LazyGrad(x, u)
            u_t, u_xx = lazy.compute((0, 1)), lazy.compute((2, 0))
        else:
            u_t, u_xx = dde.grad.jacobian(u, x, j=1), dde.grad.hessian(u, x, j=0)
        return u_t - 0.01 * u_xx + 0.01 * u**2 - source

    dde.config.set_random_seed(0)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    edges = [kind(domain, lambda _: 0, lambda _, is_on: is_on) for kind in (dde.icbc.DirichletBC, dde.icbc.IC)]
    problem = dde.data.TimePDE(domain, pde, edges, num_domain=200, num_boundary=40, num_initial=20)
    space, sensors = dde.data.GRF(length_scale=0.2), np.linspace(0, 1, 50)[:, None]
    data = (dde.zcs if is_zcs else dde.data).PDEOperatorCartesianProd(problem, space, sensors, functions, [0])
    net = dde.nn.DeepONetCartesianProd([50, 128, 128, 128], [2, 128, 128, 128], "tanh", "Glorot normal")
    model = (dde.zcs if is_zcs else dde).Model(data, net)
    model.compile("adam", lr=1e-4, verbose=0)
    return model


def deepxde(settings: Settings) -> Iterator[Row]:
    """Each contender trains its own model, so their results are compared before that."""
    functions = settings.size(3, 32)
    title = f"DeepXDE's DeepONet, {functions} functions"
    models = eager, compiled, _ = [deeponet(functions, is_zcs) for is_zcs in (False, False, True)]
    batch = eager.data.train_next_batch()
    losses = [model.outputs_losses_train for model in models]
    for other in (gs.compile(losses[1]), losses[2]):
        torch.testing.assert_close(other(*batch)[1], losses[0](*batch)[1], rtol=1e-3, atol=1e-6)
    compiled.train_step = gs.compile(compiled.train_step)
    compiled.train_step(*batch)
    steps = [lambda model=model: model.train_step(*batch) for model in models]
    yield ratio(title, "speedup of gs.compile", steps[0], steps[1], settings, None)
    yield from peer(title, "speedup of ZCS", steps[0], steps[2], settings, None)


PARTS = (as_written, with_torch_func, getting_ready, deepxde)
