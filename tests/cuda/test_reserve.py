"""cuDNN's backward kernels overwrite the buffer that their forward filled, and their schemas do not say so."""

import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch import nn

import graphsurgeon as gs
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._graphs.kernels.lowering import Lowering
from graphsurgeon._train.compile.fuse import _stays
from tests.compile.twins import always_compiled, assert_same_step, flat_backward
from tests.cuda.stand_ins import FlatRNN, batch_norm, cuda_kernels
from tests.oracle import assert_close, ran_a_graph

aten = torch.ops.aten


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return batch_norm(x.flatten(0, 1), self.weight, self.bias)


@pytest.fixture(params=[FlatRNN, Norm])
def net(request):
    with cuda_kernels():
        yield request.param()


@pytest.fixture
def x():
    return torch.randn(5, 2, 4, requires_grad=True)


def test_every_kernel_whose_buffer_autograd_copies_for_a_retained_graph_writes():
    formulas = (Path(torchgen.__file__).parent / "packaged/autograd/derivatives.yaml").read_text()
    lines = [line for line in formulas.splitlines() if re.search(r"retain_variables \? \w+\.clone", line)]
    names = {re.findall(r"(\w+_backward)(?:_symint)?\(", line)[0] for line in lines}
    assert len(names) >= 4
    assert [name for name in names if not FACTS.of(getattr(aten, name).default).writes] == []


@pytest.mark.parametrize("rewrite", [gs.compile, gs.optimize])
def test_two_calls_that_merge_each_have_their_own_backward(net, x, rewrite):
    def twice(x):
        return net(x).sin().sum() + net(x).square().sum()

    fast = rewrite(twice)
    assert_same_step(fast, twice, (x,), [x, *net.parameters()], 1e-4)
    assert ran_a_graph(fast)


def test_a_retained_graph_serves_again(net, x):
    expected = torch.autograd.grad(net(x).sin().sum(), x)
    loss = always_compiled(net)(x).sin().sum()
    with flat_backward():
        assert_close(
            [torch.autograd.grad(loss, x, retain_graph=keeps) for keeps in (True, False)], [expected] * 2, 1e-4
        )


@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize("rewrite", [gs.compile, gs.optimize, lambda fn: gs.checkpoint(fn, budget=1.0)])
def test_an_inner_gradient_leaves_the_buffer_for_backward(net, x, rewrite, keeps):
    def loss(x):
        (slope,) = torch.autograd.grad(net(x).sin().sum(), x, retain_graph=keeps)
        return net(x).square().sum() * slope.square().sum() + x.exp().sum() * x.exp().sum()

    fast = rewrite(loss)
    for _ in range(2):
        assert_same_step(fast, loss, (x,), [x, *net.parameters()], 1e-4)


def test_a_rerun_follows_an_inner_gradient(net, x):
    def slope(x):
        return torch.autograd.grad(net(x).sin().sum(), x)[0].exp()

    run = gs.trace(slope, x)
    for new in (x.detach().requires_grad_(), torch.randn_like(x).requires_grad_(), x.detach().requires_grad_()):
        assert_close(run.rerun({0: new}).output, slope(new), 1e-4)


def test_inductor_never_gets_such_a_kernel(net, x):
    with Lowering() as lowering:
        net(x).sum().backward()
    assert [_stays(step) for step in lowering.graph.steps if "cudnn" in step.name and "backward" in step.name] == [True]
