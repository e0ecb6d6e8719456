"""Losses that contain `autograd.grad`, written as their users write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.command.demo.ray_field import RayField, rays, two_forwards


class Workload(NamedTuple):
    net: nn.Module
    loss: Callable[..., torch.Tensor]
    inputs: tuple[torch.Tensor, ...]
    assume_equal: Any = ()


def slope(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def mlp(first, width, depth, last, activation):
    blocks = [(nn.Linear(width if i else first, width), activation()) for i in range(depth)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, last))


def ray_field(count):
    field = RayField()

    def loss(d, x):
        y1, y2 = two_forwards(field, d, x)
        return y1.square().mean() + slope(y2, d).norm(dim=-1).mean()

    return Workload(
        field, loss, rays(count, torch.get_default_device(), torch.get_default_dtype()), [gs.input_of(field.net)]
    )


def signed_distance(count):
    net = mlp(3, 256, 8, 1, lambda: nn.Softplus(100))

    def loss(x):
        return net(x).abs().mean() + (slope(net(x), x).norm(dim=-1) - 1).square().mean()

    return Workload(net, loss, (torch.randn(count, 3, requires_grad=True),))


def burgers(count):
    net = mlp(2, 128, 8, 1, nn.Tanh)

    def loss(x, t):
        u = net(torch.cat((x, t), 1))
        u_x = slope(u, x)
        return (slope(u, t) + u * u_x - 0.003 * slope(u_x, x)).square().mean()

    return Workload(net, loss, tuple(torch.rand(count, 1, requires_grad=True) for _ in "xt"))


def navier_stokes(count):
    """The stream-function form of Raissi et al. (2019), with thirteen calls of `autograd.grad`."""
    net = mlp(3, 128, 8, 2, nn.Tanh)

    def loss(x, y, t):
        out = net(torch.cat((x, y, t), 1))
        psi, p = out[:, :1], out[:, 1:]
        u, v = slope(psi, y), -slope(psi, x)
        residuals = []
        for w, along in ((u, x), (v, y)):
            w_x, w_y = slope(w, x), slope(w, y)
            viscous = 0.01 * (slope(w_x, x) + slope(w_y, y))
            residuals.append(slope(w, t) + u * w_x + v * w_y + slope(p, along) - viscous)
        return sum(r.square().mean() for r in (*residuals, u - 1, v))

    return Workload(net, loss, tuple(torch.rand(count, 1, requires_grad=True) for _ in "xyt"))
