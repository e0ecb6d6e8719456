"""A training step of the ray field with `rewirable`, and the cost of `check_writes` on resnet18."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import graphsurgeon as gs
from benchmarks.models import resnet18
from benchmarks.ray_field import sizes, tolerance
from benchmarks.timing import Row, Settings, ratio
from graphsurgeon._show.command.demo.ray_field import RayField, rays, training_step, two_forwards


def features(d: Tensor, x: Tensor) -> Tensor:
    return torch.cat((d, torch.cross(x, d, dim=-1)), dim=-1)


def with_rewirable(field: RayField, d: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    p, rewire = gs.rewirable(features(d, x1), wrt=[d])
    y = field.net(p)
    x2 = (torch.cross(d, p[:, 3:], dim=-1) + d * y).detach()
    rewire(lambda d: features(d, x2))
    return y, y


def measure(settings: Settings) -> Iterator[Row]:
    for count, dtype, size in sizes(settings):
        field, (d, x) = RayField().to(settings.device, dtype), rays(count, settings.device, dtype)
        slow, fast = (partial(training_step, method, field, d, x) for method in (two_forwards, with_rewirable))
        yield ratio(f"{size}, training step", "speedup of rewirable", slow, fast, settings, tolerance(dtype))

    model = resnet18(settings)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(images: Tensor, context: Any) -> None:
        with context():
            optimizer.zero_grad()
            model(images).logsumexp(-1).mean().backward()
            optimizer.step()

    for batch in settings.size((2,), (16, 2), (128,)):
        images = torch.randn(batch, 3, 224, 224, device=settings.device)
        on, off = partial(step, images, gs.check_writes), partial(step, images, nullcontext)
        yield ratio(f"resnet18 training step, batch {batch}", "with check_writes / without", on, off, settings, None)
