"""A physics-informed network for Poisson's equation, with its Laplacian written as people write it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from graphsurgeon._show.command.demo.contest import Contest, training
from graphsurgeon._train.compile.compile import compile

_DIMENSIONS, _WIDTH = 12, 128


def residual(net: nn.Module, x: Tensor) -> Tensor:
    def slope(y: Tensor) -> Tensor:
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    first = slope(net(x))
    laplacian = torch.stack([slope(first[:, i])[:, i] for i in range(_DIMENSIONS)]).sum(0)
    return (laplacian - 1).square().mean()


def contests(count: int, device: str, is_check: bool) -> Iterator[Contest]:
    dtype = torch.float64 if is_check else torch.float32
    hidden = [each for size in (_DIMENSIONS, _WIDTH, _WIDTH) for each in (nn.Linear(size, _WIDTH), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(_WIDTH, 1)).to(device, dtype)
    x, loss = torch.rand(count, _DIMENSIONS, device=device, dtype=dtype, requires_grad=True), partial(residual, net)
    yield training(f"Poisson, {_DIMENSIONS}-D", "gs.compile", net, partial(loss, x), partial(compile(loss), x))
