"""Physics-informed losses, each written twice: with `autograd.grad` as users do, and by hand in forward mode."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.losses import mlp

Operator = tuple[tuple[int, ...], ...]  # A sum of partials of one order, such as `((0, 0), (1, 1))` for u_xx + u_yy.


class Problem(NamedTuple):
    net: nn.Module
    x: Tensor
    written: Callable[[Tensor], Tensor]
    by_hand: Callable[[Tensor], Tensor]


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def jets(net: nn.Sequential, x: Tensor, wanted: Sequence[Operator]) -> tuple[Tensor, dict[Operator, Tensor]]:
    """The value and the derivatives of a tanh network, up to third order, with one product for each layer."""
    parts = {(part,) for operator in wanted for term in operator for part in _lower(term)}
    keys = sorted({*wanted, *parts}, key=lambda key: (len(key[0]), key))
    z: dict[Operator, Tensor] = {}
    for layer in net:
        if isinstance(layer, nn.Linear):
            x = layer(x)
            first = (layer.weight[:, key[0][0]] * (len(key[0]) == 1) for key in keys)
            z = dict(zip(keys, torch.stack(list(z.values())) @ layer.weight.T if z else first, strict=True))
            continue
        x = x.tanh()
        s1 = 1 - x * x
        s2 = -2 * x * s1
        s3 = s1 * (6 * x * x - 2) if len(keys[-1][0]) == 3 else None
        z = {key: s1 * z[key] + _curvature(key, z, s2, s3) if len(key[0]) > 1 else s1 * z[key] for key in keys}
    return x, z


def _lower(term: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [(i,) for i in term if len(term) > 1] + [term[:i] + term[i + 1 :] for i in range(3) if len(term) == 3]


def _curvature(key: Operator, z: dict[Operator, Tensor], s2: Tensor, s3: Tensor | None) -> Tensor:
    if len(key[0]) == 2:
        return s2 * sum(z[((i,),)] * z[((j,),)] for i, j in key)
    pairs = sum(z[((term[i],),)] * z[(term[:i] + term[i + 1 :],)] for term in key for i in range(3))
    return s2 * pairs + s3 * sum(z[((i,),)] * z[((j,),)] * z[((k,),)] for i, j, k in key)


def poisson(dimensions: int, points: int = 512) -> Problem:
    net, laplacian = mlp(dimensions, 128, 3, 1, nn.Tanh), tuple((i, i) for i in range(dimensions))

    def written(x: Tensor) -> Tensor:
        g = slope(net(x), x)
        return (sum(slope(g[:, i], x)[:, i] for i in range(dimensions)) - 1).square().mean()

    def by_hand(x: Tensor) -> Tensor:
        return (jets(net, x.detach(), [laplacian])[1][laplacian] - 1).square().mean()

    return Problem(net, torch.randn(points, dimensions, requires_grad=True), written, by_hand)


def navier_stokes(points: int = 1024) -> Problem:
    """With a stream function, and the coordinates as columns of one tensor."""
    net = mlp(3, 128, 4, 2, nn.Tanh)

    def written(x: Tensor) -> Tensor:
        psi, p = net(x).unbind(1)
        g, total = slope(psi, x), 0
        u, v, p_ = g[:, 1], -g[:, 0], slope(p, x)
        for k, w in enumerate((u, v)):
            w_ = slope(w, x)
            viscous = slope(w_[:, 0], x)[:, 0] + slope(w_[:, 1], x)[:, 1]
            total = total + (w_[:, 2] + u * w_[:, 0] + v * w_[:, 1] + p_[:, k] - 0.01 * viscous).square().mean()
        return total

    def by_hand(x: Tensor) -> Tensor:
        viscous = [tuple(tuple(sorted((a, i, i))) for i in range(2)) for a in range(2)]
        z, total = jets(net, x.detach(), [*viscous, ((0, 2),), ((1, 2),)])[1], 0

        def psi(*term: int) -> Tensor:
            return z[(tuple(sorted(term)),)][:, 0]

        u, v = psi(1), -psi(0)
        for k, (a, sign) in enumerate(((1, 1), (0, -1))):
            carried = psi(a, 2) + u * psi(a, 0) + v * psi(a, 1) - 0.01 * z[viscous[a]][:, 0]
            total = total + (sign * carried + z[((k,),)][:, 1]).square().mean()
        return total

    return Problem(net, torch.randn(points, 3, requires_grad=True), written, by_hand)


def operator(functions: int = 32, points: int = 400) -> Problem:
    """A DeepONet for a reaction and diffusion, with a loop over its functions."""
    branch, trunk = nets = nn.ModuleList([mlp(50, 128, 2, 128, nn.Tanh), mlp(2, 128, 2, 128, nn.Tanh)])
    nets.register_buffer("samples", torch.randn(functions, 50))

    def written(x: Tensor) -> Tensor:
        total = 0
        for u in branch(nets.samples) @ trunk(x).T:
            g = slope(u, x)
            total = total + (g[:, 1] - 0.01 * slope(g[:, 0], x)[:, 0] + 0.01 * u * u).square().mean()
        return total

    def by_hand(x: Tensor) -> Tensor:
        b, (value, z) = branch(nets.samples), jets(trunk, x.detach(), [((1,),), ((0, 0),)])
        return (b @ (z[((1,),)] - 0.01 * z[((0, 0),)]).T + 0.01 * (b @ value.T) ** 2).square().mean(1).sum()

    return Problem(nets, torch.rand(points, 2, requires_grad=True), written, by_hand)
