"""Sweeps through experts that run in a loop, and what sweeps and Jacobians leave for the cycle collector."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out, routes = torch.zeros_like(x), nn.functional.one_hot(chosen, 4).permute(2, 1, 0)
        for (k,) in (routes.sum((1, 2)) > 0).nonzero():
            ranks, tokens = torch.where(routes[k])
            out.index_add_(0, tokens, self.experts[k](x[tokens]) * weights[tokens, ranks, None])
        return out


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
@pytest.mark.parametrize("step", [1e-3, 3.0], ids=["the same routes", "other routes"])
def test_only_the_changed_tokens_pass_through_the_experts(step):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), Experts(), Experts()), torch.randn(32, 8)
    run = gs.trace(model, x)
    values = [model[0](x).detach() + step * (torch.arange(32) == i)[:, None] for i in range(8)]
    run.sweep([{"0": values[0]}])
    with FlopCounterMode(display=False) as counter:
        found = run.sweep([{"0": value} for value in values])
    torch.testing.assert_close(found, [model[1:](value) for value in values], rtol=1e-5, atol=1e-6)
    assert bool(found.reruns) == (step > 1)
    assert 0 < max(found.flops, counter.get_total_flops()) < 8 * run.report.flops / 8


def test_nothing_waits_for_the_cycle_collector():
    model = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0))

    def work():
        gs.trace(model, torch.randn(4, 8)).sweep([{"0": torch.zeros_like}] * 2)
        gs.jacobian(lambda x: x.diff().sin())(torch.randn(9))

    work()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        left = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not [kind for kind in left if kind is torch.Tensor or kind.__module__.startswith("graphsurgeon")]


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
def test_rows_are_not_looked_up_once_another_branch_has_written_to_the_weight():
    weight, x = torch.ones(2, 2), torch.tensor([[1.0, 2], [3, 4], [-1, 1]])

    def call(x):
        picked = x[x[:, 0] > 0]
        if len(picked) > 2:
            weight.mul_(2)
        return picked @ weight

    (found,) = gs.trace(call, x).sweep([{"x": x.abs()}])
    torch.testing.assert_close(found, x.abs() @ torch.full((2, 2), 2.0))
