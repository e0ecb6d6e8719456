"""`gs.compile` on steps whose Python has to run: one that logs and anneals, and stock DeepXDE's `train_step`."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import graphsurgeon as gs
from benchmarks.losses import slope
from benchmarks.timing import Row, Settings, once, ratio


def _deepxde() -> Any:
    os.environ.setdefault("DDE_BACKEND", "pytorch")
    import deepxde

    return deepxde


def burgers(dde: Any, scale: float) -> tuple[Any, list[int]]:
    def pde(x: Any, u: Any) -> Any:
        u_x, u_t = (dde.grad.jacobian(u, x, i=0, j=j) for j in range(2))
        return u_t + u * u_x - 0.01 / math.pi * dde.grad.hessian(u, x, i=0, j=0)

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
    walls = dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, is_on: is_on)
    start = dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, is_on: is_on)
    counts = {"num_domain": int(2540 * scale), "num_boundary": 80, "num_initial": 160}
    return dde.data.TimePDE(domain, pde, [walls, start], train_distribution="pseudo", **counts), [2, 20, 20, 20, 1]


def poisson(dde: Any, scale: float) -> tuple[Any, list[int]]:
    def pde(x: Any, u: Any) -> Any:
        return -dde.grad.hessian(u, x, i=0, j=0) - dde.grad.hessian(u, x, i=1, j=1) - 1

    domain = dde.geometry.Rectangle([0, 0], [1, 1])
    walls = dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, is_on: is_on)
    counts = {"num_domain": int(1200 * scale), "num_boundary": 120}
    return dde.data.PDE(domain, pde, walls, train_distribution="pseudo", **counts), [2, 50, 50, 50, 50, 1]


def kovasznay(dde: Any, scale: float) -> tuple[Any, list[int]]:
    viscosity = 1 / 20
    decay = 1 / (2 * viscosity) - math.sqrt(1 / (4 * viscosity**2) + 4 * math.pi**2)

    def pde(x: Any, y: Any) -> list[Any]:
        def slope(i: int, j: int) -> Any:
            return dde.grad.jacobian(y, x, i=i, j=j)

        def momentum(i: int) -> Any:
            laplacian = sum(dde.grad.hessian(y, x, component=i, i=j, j=j) for j in range(2))
            return y[:, :1] * slope(i, 0) + y[:, 1:2] * slope(i, 1) + slope(2, i) - viscosity * laplacian

        return [momentum(0), momentum(1), slope(0, 0) + slope(1, 1)]

    exact = (
        lambda x: 1 - np.exp(decay * x[:, :1]) * np.cos(2 * np.pi * x[:, 1:]),
        lambda x: decay / (2 * np.pi) * np.exp(decay * x[:, :1]) * np.sin(2 * np.pi * x[:, 1:]),
        lambda x: (1 - np.exp(2 * decay * x[:, :1])) / 2,
    )
    domain = dde.geometry.Rectangle([-0.5, -0.5], [1, 1.5])
    walls = [dde.icbc.DirichletBC(domain, f, lambda _, is_on: is_on, component=i) for i, f in enumerate(exact)]
    counts = {"num_domain": int(2601 * scale), "num_boundary": 400}
    return dde.data.PDE(domain, pde, walls, train_distribution="pseudo", **counts), [2, 50, 50, 50, 50, 3]


def model_of(problem: Callable[[Any, float], tuple[Any, list[int]]], scale: float = 1) -> Any:
    dde = _deepxde()
    dde.config.set_random_seed(0)
    data, widths = problem(dde, scale)
    model = dde.Model(data, dde.nn.FNN(widths, "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3, verbose=0)
    return model


def trained(model: Any, steps: int, period: int = 100) -> torch.Tensor:
    resampler = _deepxde().callbacks.PDEPointResampler(period=period)
    return torch.tensor(model.train(iterations=steps, callbacks=[resampler], verbose=0)[0].loss_train[-1])


def logging(settings: Settings) -> Iterator[Row]:
    width, count = settings.size((8, 16), (256, 4096))
    layers = [torch.nn.Linear(3, width), *(torch.nn.Linear(width, width) for _ in range(3)), torch.nn.Linear(width, 1)]
    net = torch.nn.Sequential(*[each for layer in layers for each in (layer, torch.nn.Softplus())][:-1])
    net, sampler, log = net.to(settings.device), np.random.default_rng(0), []

    def step() -> None:
        x = torch.as_tensor(sampler.random((count, 3), np.float32), device=settings.device).requires_grad_()
        eikonal = (slope(net(x), x).norm(dim=-1) - 1).square().mean()
        loss = net(x).abs().mean() + 0.99 ** len(log) * eikonal
        net.zero_grad()
        loss.backward()
        log.append(loss.item())

    compiled = gs.compile(step)
    for _ in range(4):
        compiled()
    yield ratio(f"signed distance, logged and annealed, {count} points", "speedup", step, compiled, settings, None)


def deepxde(settings: Settings) -> Iterator[Row]:
    """Whole training loops with the resampler, compiling included."""
    steps, scale = settings.size(4, 300), settings.size(0.05, 1)
    for problem in (burgers, poisson, kovasznay):

        def loop(is_compiled: bool, problem: Any = problem) -> torch.Tensor:
            model = model_of(problem, scale)
            model.train_step = gs.compile(model.train_step) if is_compiled else model.train_step
            return trained(model, steps)

        trained(model_of(problem, scale), 2)
        name = f"DeepXDE: {problem.__name__}, {steps} steps"
        yield once(name, "speedup", lambda: loop(False), lambda: loop(True), tolerance=0.05)


PARTS = [logging, deepxde]
