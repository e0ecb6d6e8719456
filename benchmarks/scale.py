"""Surgery, compiled steps, budgets and derivatives at ten times the size, and over a thousand steps."""

import copy
import gc
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.growth import timed
from benchmarks.memory import growth_over
from benchmarks.timing import Row, Settings, Work


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv1d(width, width, 1), nn.BatchNorm1d(width)

    def forward(self, h: Tensor) -> Tensor:
        return h + 0.1 * torch.tanh(self.norm(self.conv(h)))


def _net(depth: int) -> nn.Module:
    blocks = (Block(16) for _ in range(depth))
    return nn.Sequential(nn.Conv1d(1, 16, 3, padding=1), *blocks, nn.Conv1d(16, 1, 1)).eval()


def _pruned(net: nn.Module, x: Tensor) -> nn.Module:
    return gs.prune(net, x, channels={"0": [0, 1]})


def _edited(net: nn.Module, _: Tensor) -> nn.Module:
    return gs.apply(net, gs.replace(gs.op("tanh", within=Block), torch.sin))


def _compiled(net: nn.Module, x: Tensor) -> Work:
    def loss(x: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return net(x).square().mean() + slope.square().mean()

    step, x = gs.compile(loss), x.clone().requires_grad_()
    _pruned(net, x)
    return lambda: step(x).backward()


def _budgeted(net: nn.Module, x: Tensor) -> Work:
    _edited(net, x)(x).sum().backward()  # Gradients that exist already are no part of the peak.
    small = gs.checkpoint(net, budget=0.6)
    return lambda: small(x).sum().backward()


def _swept(net: nn.Module, x: Tensor) -> Work:
    _edited(net, x)
    changes = [{0: x.index_fill(2, torch.tensor(place, device=x.device), 0)} for place in range(4)]
    return lambda: gs.trace(net, x).sweep(changes)


def _jacobian(net: nn.Module, x: Tensor) -> Work:
    jacobian = gs.jacobian(net)
    return torch.no_grad()(lambda: jacobian(x))


def _page(net: nn.Module, x: Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        gs.draw(gs.trace(net, x), Path(folder, "run.html"))


Subject = Callable[[nn.Module, Tensor], Work]
STEPS: dict[str, Subject] = {
    "compile, pruned": _compiled,
    "checkpoint, edited": _budgeted,
    "sweep, edited": _swept,
    "jacobian": _jacobian,
    "gram": lambda net, x: lambda: gs.per_sample_grads(lambda x: net(x).sum((1, 2)), x).gram(),
}
ONE_OFFS: dict[str, Subject] = {
    "prune": lambda net, x: lambda: _pruned(copy.deepcopy(net), x),
    "fold_batch_norm": lambda net, x: lambda: gs.fold_batch_norm(copy.deepcopy(net), x),
    "find_nonfinite": lambda net, x: lambda: gs.find_nonfinite(gs.trace(net, x)),
    "profile": lambda net, x: lambda: gs.profile(gs.trace(net, x)),
    "page": lambda net, x: lambda: _page(net, x),
}


def _cost(subject: Subject, depth: int, length: int, device: str) -> tuple[float, float, int]:
    """The seconds of a first call and of a warm one, and the peak bytes of a warm one."""
    work = subject(_net(depth).to(device), torch.randn(4, 1, length, device=device))
    first = timed(work)[1]
    warm = gs.benchmark(work, lambda: None, seconds=0, check=False, device=device)
    return first, warm.seconds[0], warm.peak_bytes[0]


def tenfold(settings: Settings) -> Iterator[Row]:
    depth, length = settings.size((6, 64), (20, 256))
    factor = settings.size(2, 10)
    for name, subject in (STEPS | ONE_OFFS).items():
        _cost(subject, 6, 64, settings.device)  # This loads what is imported lazily.
        usual = _cost(subject, depth, length, settings.device)
        for what, size in (("layers", (depth * factor, length)), ("input", (depth, length * factor))):
            large = _cost(subject, *size, settings.device)
            for measure, a, b in zip(("first call", "warm call", "peak memory"), large, usual, strict=True):
                yield Row(
                    f"{name}, {factor} times the {what}", f"{measure}, over the usual", a / b, note=f"{a:.3g} / {b:.3g}"
                )
            gc.collect()


def many_steps(settings: Settings) -> Iterator[Row]:
    for name, subject in STEPS.items():
        work = subject(_net(6).to(settings.device), torch.randn(4, 1, 256, device=settings.device))
        yield growth_over(name, work, settings)


PARTS = (tenfold, many_steps)
