"""Solve Poisson's equation in six dimensions with a network. `gs.compile` carries the Laplacian in forward mode.

    python examples/physics_informed.py               # add --eager to compare

On the unit cube, the exact solution is the mean of sin(pi x) over the coordinates.
"""

import argparse
import math
import time

import torch
from torch import nn

import graphsurgeon as gs

DIMENSIONS, WIDTH, POINTS = 6, 64, 1024


def exact(x):
    return torch.sin(math.pi * x).mean(1)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def loss_of(net, inside, walls):
    first = slope(net(inside), inside)
    laplacian = sum(slope(first[:, i], inside)[:, i] for i in range(DIMENSIONS))
    residual = laplacian + math.pi**2 * exact(inside.detach())
    return residual.square().mean() + 100 * (net(walls)[:, 0] - exact(walls)).square().mean()


def sample(device):
    inside, walls = torch.rand(2, POINTS, DIMENSIONS, device=device)
    sides = torch.randint(DIMENSIONS, (POINTS, 1), device=device)
    return inside.requires_grad_(), walls.scatter(1, sides, walls.gather(1, sides).round())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--eager", action="store_true", help="train without gs.compile")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden = [layer for size in (DIMENSIONS, WIDTH, WIDTH) for layer in (nn.Linear(size, WIDTH), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(WIDTH, 1)).to(device)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=options.steps)
    loss = loss_of if options.eager else gs.compile(loss_of)

    start = time.perf_counter()
    for _ in range(options.steps):
        optimizer.zero_grad()
        loss(net, *sample(device)).backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        x = sample(device)[0]
        error = float((net(x)[:, 0] - exact(x)).norm() / exact(x).norm())
    print(f"Relative error {error:.4f}, in {time.perf_counter() - start:.1f} s")
    if not options.eager:
        print(*loss.gs_report.changed, sep="\n")


if __name__ == "__main__":
    main()
