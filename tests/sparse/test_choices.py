"""Patterns that rest on what a function picks from detached values."""

import pytest
import torch

import graphsurgeon as gs


def distances(x):
    return torch.cdist(x.detach(), x.detach())


def within_a_radius(x):
    i, j = (distances(x) < 1.5).nonzero().T
    return torch.zeros_like(x).index_add(0, i, (x[i] - x[j]) ** 2)


def nearest(x):
    return ((x[:, None] - x[distances(x).topk(3, largest=False).indices]) ** 2).sum(1)


def masked(x):
    return ((x[:, None] - x) ** 2 * (distances(x) < 1.5)[..., None]).sum(1)


@pytest.mark.parametrize("fn", [within_a_radius, nearest, masked])
def test_the_pattern_is_that_of_the_pairs_and_follows_them(fn):
    torch.manual_seed(0)
    jacobian, line = gs.jacobian(fn), torch.arange(40.0)[:, None] * torch.tensor([1.0, 0]) + 0.1 * torch.rand(40, 2)
    for x in (line, line[torch.randperm(40)]):
        torch.testing.assert_close(jacobian(x).to_dense(), torch.func.jacrev(fn)(x).reshape(80, 80))
        assert jacobian.colors <= 6
