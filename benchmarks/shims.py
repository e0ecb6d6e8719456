"""A training step of the ray field with `rewirable`, and the cost of `check_writes` on resnet18."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import graphsurgeon as gs
from benchmarks.timing import Row, Settings, assert_agree, first_line, race, ratio
from graphsurgeon._demo import RayField, rays, training_step, two_forwards


def features(d: Tensor, x: Tensor) -> Tensor:
    return torch.cat((d, torch.cross(x, d, dim=-1)), dim=-1)


def with_rewirable(field: RayField, d: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    p, rewire = gs.rewirable(features(d, x1), wrt=[d])
    y = field.net(p)
    x2 = (torch.cross(d, p[:, 3:], dim=-1) + d * y).detach()
    rewire(lambda d: features(d, x2))
    return y, y


def measure(settings: Settings) -> Iterator[Row]:
    field = RayField().to(settings.device)
    for count in (4096, 256):
        d, x = rays(count, settings.device)
        slow, fast = (partial(training_step, method, field, d, x) for method in (two_forwards, with_rewirable))
        assert_agree(fast(), slow(), 2e-2)
        times = race({"slow": slow, "fast": fast}, settings)
        yield ratio(f"ray field, {count} rays, training step", "speedup of rewirable", *times.values(), ">= 1.35")

    try:
        from torchvision.models import resnet18
    except ImportError as error:
        yield Row("resnet18 training step", "with check_writes / without", None, note=first_line(error))
        return
    model = resnet18().to(settings.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(images: Tensor, context: Any) -> None:
        with context():
            optimizer.zero_grad()
            model(images).logsumexp(-1).mean().backward()
            optimizer.step()

    for batch in (16, 2):
        images = torch.randn(batch, 3, 224, 224, device=settings.device)
        times = race(
            {"on": partial(step, images, gs.check_writes), "off": partial(step, images, nullcontext)}, settings
        )
        yield ratio(f"resnet18 training step, batch {batch}", "with check_writes / without", *times.values(), "<= 2")
