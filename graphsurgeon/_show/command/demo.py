"""The ray field, evaluated at two points of each ray: with two forwards, a rerun, and a compiled step."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.tape.grammar import input_of
from graphsurgeon._runs.run.run import Run, trace
from graphsurgeon._show.draw import draw
from graphsurgeon._show.measure.benchmark import benchmark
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


def _both_runs(field: RayField, d: Tensor, x1: Tensor) -> tuple[Run, Run]:
    first = trace(field, (d, x1))
    return first, first.rerun({"x": first.output[1].detach()}, assume_equal=[input_of(field.net)])


def with_rerun(field: RayField, d: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    first, second = _both_runs(field, d, x1)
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
Work = Callable[[], tuple[Tensor, ...]]


def _contests(field: RayField, d: Tensor, x: Tensor) -> Iterator[tuple[str, str, Work, Work]]:
    """Each with what is done and by which call, and then eager PyTorch's way and ours."""
    for name in ("forward", "with dy/dd"):
        slow, fast = (partial(WORK[name], method, field, d, x) for method in (two_forwards, with_rerun))
        yield name, "run.rerun", slow, fast
    loss = compile(partial(loss_of, two_forwards, field), assume_equal=[input_of(field.net)])
    slow, weights = partial(training_step, two_forwards, field, d, x), list(field.parameters())
    yield "training step", "gs.compile", slow, lambda: torch.autograd.grad(loss(d, x), weights)


def _largest_error(device: str) -> float:
    """In float64, so that rounding cannot hide a wrong second derivative."""
    field, (d, x) = RayField(width=64).to(device, torch.float64), rays(64, device, torch.float64)
    pairs = (pair for *_, slow, fast in _contests(field, d, x) for pair in zip(slow(), fast(), strict=True))
    return max(float((a - b).detach().abs().max()) for a, b in pairs)


def run_demo(picture: Path, device: str, count: int) -> None:
    torch.manual_seed(0)
    console = Console(highlight=False, markup=False)
    field, (d, x) = RayField().to(device), rays(count, device)
    draw(_both_runs(field, d, x)[1], picture)
    error = _largest_error("cpu" if torch.device(device).type == "mps" else device)  # That has no float64.
    if not error < 1e-9:
        raise GraphSurgeonError(f"The results differ from eager PyTorch's by {error:.1e}. Please report this.")
    table = Table(title=f"A ray field at two points of each of {count} rays, on {device}")
    table.add_column("Work")
    table.add_column("By")
    for heading in ("GFLOP\neager", "GFLOP\nours", "ms\neager", "ms\nours", "Speedup"):
        table.add_column(heading, justify="right")
    for name, call, slow, fast in _contests(field, d, x):
        fast()  # A compiled step gets ready at its first call.
        result = benchmark(slow, fast, seconds=0, check=False)  # They were compared above, in float64.
        before, after = (round(seconds * 1e3, 1) for seconds in result.seconds)
        flops = (f"{count / 1e9:.1f}" for count in result.flops)
        table.add_row(name, call, *flops, str(before), str(after), f"{before / after:.2f}x")
    console.print(table)
    console.print(f"Values and gradients of first and second order match eager PyTorch (error {error:.0e}).")
    console.print(f"Wrote {picture}: what the rerun computed and what it spliced.")
