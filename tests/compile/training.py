"""Models with work to merge, and a short training loop for them."""

import copy

import torch
from torch import nn

import graphsurgeon as gs
from benchmarks.losses import mlp, slope
from tests.compile.twins import flat_backward


class Eikonal(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), *middle, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        x.requires_grad_()
        return self.net(x).square().mean() + slope(self.net(x), x).square().mean()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = mlp(3, 4, 1, 4, nn.Tanh), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.left(self.trunk(x)).sum(), self.right(self.trunk(x)).sum()


def twins(model, **options):
    other = copy.deepcopy(model)
    return model, gs.compile(other, **options)


def trained(model, device="cpu", dtype=torch.float64, calls=1, precision=None):
    torch.manual_seed(1)
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
    scaler = torch.amp.GradScaler(device, init_scale=64, enabled=precision is not None)
    for _ in range(5):
        optimizer.zero_grad()
        batches = [torch.randn(6, 3, device=device, dtype=dtype) for _ in range(calls)]
        with torch.autocast(device, precision, enabled=precision is not None):
            losses = [model(x) for x in batches]
        with flat_backward():
            for loss in reversed(losses):
                loss /= calls
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history += [*losses, *(x.grad / scaler.get_scale() for x in batches)]
    return history, list(model.state_dict().values()), torch.rand(1, device=device)
