"""`gs.compile` on steps whose Python has to run: one that logs and anneals, and stock DeepXDE's `train_step`."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import graphsurgeon as gs
from benchmarks import losses
from benchmarks.losses import slope
from benchmarks.timing import Row, Settings, first_line, ratio
from benchmarks.training import by_torch_compile, race, race_peer, step_of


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


def _by_torch_compile(step: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.config.patch(trace_autograd_ops=True)(torch.compile(step))


def deepxde(settings: Settings) -> Iterator[Row]:
    """Whole training loops with the resampler, compiling included."""
    steps, scale = settings.size(4, 1000), settings.size(0.05, 1)
    wraps = {"gs.compile": gs.compile} | (
        {} if settings.quick or not settings.peers else {"torch.compile": _by_torch_compile}
    )
    for problem in (burgers, poisson, kovasznay):

        def loop(wrap: Any, count: int, problem: Any = problem) -> tuple[float, float]:
            model, ends = model_of(problem, scale), [time.perf_counter()]
            step = wrap(model.train_step)
            model.train_step = lambda *args: (step(*args), ends.append(time.perf_counter()))
            trained(model, count)
            return time.perf_counter() - ends[0], ends[1] - ends[0]

        loop(lambda step: step, 2)
        title = f"DeepXDE: {problem.__name__}, {steps} steps"
        for name, wrap in wraps.items():
            try:
                turns = [(*loop(wrap, steps), loop(lambda step: step, steps)[0]) for _ in range(settings.size(1, 3))]
            except RuntimeError as error:
                yield Row(title, f"speedup of {name}", None, note=first_line(error))
            else:
                ratios = [eager / whole for whole, _, eager in turns]
                note = f"from {min(ratios):.2f} to {max(ratios):.2f}; first step {turns[0][1]:.1f} s"
                yield Row(title, f"speedup of {name}", statistics.median(ratios), note=note)


def small_steps(settings: Settings) -> Iterator[Row]:
    """Where Python counts most, and where there is next to nothing to save."""
    for title, work in (("Burgers, 256 points", losses.burgers(256)), ("WGAN-GP", _gradient_penalty(settings))):
        work = work._replace(
            net=work.net.to(settings.device), inputs=tuple(each.to(settings.device) for each in work.inputs)
        )
        eager = step_of(work.loss, work)
        yield from race(title, "gs.compile", eager, step_of(gs.compile(work.loss), work), settings)
        if settings.peers:
            yield from race_peer(title, "torch.compile", eager, partial(by_torch_compile, work), settings)


def _gradient_penalty(settings: Settings) -> losses.Workload:
    width, count = settings.size((4, 2), (32, 32))
    layers = [nn.Conv2d(a, b, 4, 2, 1) for a, b in itertools.pairwise((3, width, 2 * width, 4 * width))]
    critic = nn.Sequential(
        *[each for layer in layers for each in (layer, nn.LeakyReLU(0.2))], nn.Conv2d(4 * width, 1, 4)
    )

    def loss(real: torch.Tensor, fake: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        penalty = (slope(critic(mixed), mixed).flatten(1).norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    return losses.Workload(critic, loss, (*torch.randn(2, count, 3, 32, 32), torch.rand(count, 1, 1, 1)))


PARTS = [logging, small_steps, deepxde]
