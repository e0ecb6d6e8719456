"""Each value that reaches the host makes a GPU wait. These tests count them, on any device."""

from unittest import mock

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import kernels_run_by
from tests.zoo import mlp


def reads_by(action):
    found = []

    def counted(name):
        method = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda self: found.append(name) or method(self))

    with counted("cpu"), counted("tolist"):
        counts = kernels_run_by(action)
    return len(found) + sum(counts[name] for name in ("_local_scalar_dense", "equal", "nonzero", "is_nonzero"))


@pytest.mark.parametrize("kind", ["optimize", "compile", "partial", "optimize with claims", "compile with claims"])
def test_a_warm_step_reads_nothing_but_one_flag_for_its_claims(kind, device):
    net = nn.Sequential(mlp(4, 4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    context, x = (torch.randn(3, 4, device=device) for _ in range(2))

    def loss(context, x):
        return (
            net(x).sum() + net[0](x * 3 / 3).sum() + net[0](x + 1 - 1).sum() + context.exp().sum() * context.exp().sum()
        )

    options = {"assume_equal": [gs.input_of(net[0])]} if "claims" in kind else {}
    fast = gs.partial(loss, context) if kind == "partial" else getattr(gs, kind.split()[0])(loss, **options)
    args = (x,) if kind == "partial" else (context, x)
    for _ in range(3):
        fast(*args).backward()
    assert reads_by(lambda: fast(*args).backward()) == len(options) and fast.gs_report.changed


@torch.no_grad()
def test_a_sweep_reads_as_much_for_a_deep_model_as_for_a_shallow_one(device):
    def reads(depth):
        layer, x = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), torch.randn(1, 4, 8, device=device)
        net = nn.TransformerEncoder(layer, depth).to(device)
        run = gs.trace(lambda x: net(x, torch.ones(4, 4, device=device).triu(1) > 0, is_causal=True)[0, -1], x)
        changes = [{0: x.index_fill(1, torch.tensor(t, device=device), 1)} for t in range(4)]
        assert not run.sweep(changes).reruns
        return reads_by(lambda: run.sweep(changes))

    assert reads(1) == reads(5) <= 2
