"""The ray field, evaluated at two points of each ray: with two forwards, a rerun, and a compiled step."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from graphsurgeon._graphs.tape.grammar import input_of
from graphsurgeon._runs.run.run import Run, trace
from graphsurgeon._show.command.demo.contest import Contest, training
from graphsurgeon._train.compile.compile import compile

Method = Callable[["RayField", Tensor, Tensor], tuple[Tensor, Tensor]]


class RayField(nn.Module):
    """For the ray through `x` with direction `d`: how far along it the surface is, and that point."""

    def __init__(self, depth: int = 9, width: int = 512) -> None:
        super().__init__()
        blocks = [(nn.Linear(width if i else 6, width), nn.LayerNorm(width), nn.LeakyReLU()) for i in range(depth)]
        self.net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, 1))

    def forward(self, d: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        moment = torch.cross(x, d, dim=-1)
        y = self.net(torch.cat((d, moment), dim=-1))
        return y, torch.cross(d, moment, dim=-1) + d * y


def rays(count: int, device: str = "cpu", dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    d, x = torch.randn(2, count, 3, device=device, dtype=dtype)
    return nn.functional.normalize(d, dim=-1).requires_grad_(), x


def two_forwards(field: RayField, d: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    y1, x2 = field(d, x1)
    return y1, field(d, x2.detach())[0]


def both_runs(field: RayField, d: Tensor, x1: Tensor) -> tuple[Run, Run]:
    first = trace(field, (d, x1))
    return first, first.rerun({"x": first.output[1].detach()}, assume_equal=[input_of(field.net)])


def with_rerun(field: RayField, d: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    first, second = both_runs(field, d, x1)
    return first.output[0], second.output[0]


def forward(method: Method, field: RayField, d: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return method(field, d, x)


def with_slope(method: Method, field: RayField, d: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    y1, y2 = method(field, d, x)
    return y1, torch.autograd.grad(y2.sum(), d, create_graph=True)[0]


def loss_of(method: Method, field: RayField, d: Tensor, x: Tensor) -> Tensor:
    y, slope = with_slope(method, field, d, x)
    return y.square().mean() + slope.norm(dim=-1).mean()


def training_step(method: Method, field: RayField, d: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss_of(method, field, d, x), list(field.parameters()))


WORK = {"forward": forward, "with dy/dd": with_slope, "training step": training_step}


def contests(count: int, device: str, is_check: bool) -> Iterator[Contest]:
    dtype, width = (torch.float64, 64) if is_check else (torch.float32, 512)
    field, (d, x) = RayField(width=width).to(device, dtype), rays(count, device, dtype)
    for name in ("forward", "with dy/dd"):
        slow, fast = (partial(WORK[name], method, field, d, x) for method in (two_forwards, with_rerun))
        yield Contest(f"Rays, {name}", "run.rerun", slow, fast)
    loss = partial(loss_of, two_forwards, field)
    compiled = compile(loss, assume_equal=[input_of(field.net)])
    yield training("Rays, training", "gs.compile", field, partial(loss, d, x), partial(compiled, d, x))
