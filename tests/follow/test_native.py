"""Code that takes a placeholder past the function mode, or reads a tensor that waits to be written."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Variable

import graphsurgeon as gs
from tests.oracle import assert_close, kernels_run_by
from tests.zoo import mlp


class Tagged(torch.Tensor):
    pass


def _latent(net, h):
    leaf = Variable(h, requires_grad=True)
    net(leaf).sum().backward()
    return leaf.grad


def _parameter(net, h):
    made = nn.Parameter(h * 2)
    assert type(made) is nn.Parameter
    return made * h


def _own_gradient(net, h):
    net[0].bias.grad = h.detach()[0] * 2
    assert type(net[0].bias.grad) is torch.Tensor
    return net[0].bias.grad + h


def _filled_for_native_code(net, h):
    noise = torch.randn(2, 3)
    noise.mul_(2).copy_(h.detach() + noise)
    return h * torch.Tensor([noise[0, 0].item()]) + torch.Tensor(torch.ops.aten.clone(noise))


USES = {
    "Variable": _latent,
    "Parameter": _parameter,
    ".grad": _own_gradient,
    "a filled Variable": lambda net, h: h * Variable(torch.Tensor(2, 1).fill_(1.0)),
    "a subclass": lambda net, h: (h * 2).as_subclass(Tagged).as_subclass(torch.Tensor),
    "a constant from NumPy": lambda net, h: net(h * torch.from_numpy(np.ones(3, np.float32))),
    "a write to noise": _filled_for_native_code,
    "jacrev": lambda net, h: torch.func.jacrev(net)(h[0] * 2),
    "a mapped jacrev": lambda net, h: torch.vmap(torch.func.jacrev(net))(h * 2),
    "hessian": lambda net, h: torch.func.hessian(lambda v: net(v).sum())(h[0] * 2),
    "func.grad": lambda net, h: torch.func.grad(lambda v: net(v).sum())(h * 2),
}
REWRITES = {"compile": gs.compile, "optimize": gs.optimize, "pass": lambda fn: gs.rewrite(fn, lambda graph: graph)}


@pytest.mark.filterwarnings("ignore:The fx passes of gs.rewrite do not see")
@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("use", USES)
def test_values_and_gradients_are_eagers(use, rewrite):
    net, x = mlp(3, 3, 3), torch.randn(2, 3)

    def results(fn):
        torch.manual_seed(0)
        net.zero_grad()
        found = []
        kernels_run_by(lambda: found.append(fn(x)))  # Under a dispatch mode too.
        found.append(fn(x))
        sum(found).sum().backward()
        return found, [weight.grad for weight in net.parameters()]

    def call(x):
        return USES[use](net, net(x) + net(x)).sum() + net(x).sum()

    fast = REWRITES[rewrite](call)
    for _ in range(2):
        assert_close(results(fast), results(call), 1e-5)


def test_python_reads_the_values_that_an_fx_pass_gives():
    def to_tanh(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.relu):
            node.target = torch.tanh

    passed, x = gs.rewrite(lambda x: (y := torch.relu(x), y.min().item()), to_tanh), torch.tensor([-1.0, 1.0])
    assert [passed(x)[1] for _ in range(2)] == [x.tanh().min().item()] * 2


@pytest.mark.parametrize("draw", [np.random.rand, np.random.default_rng(0).random])
def test_split_refuses_python_that_back_would_not_repeat(draw):
    def mixed(x):
        share = draw()
        return gs.mark(x * share, "h") + share

    with pytest.raises(gs.GraphSurgeonError, match="Pass such a number in as a tensor"):
        gs.split(mixed, torch.ones(2), at="h")


def test_a_table_of_weights_and_two_views_of_a_cell_keep_one_program():
    cell, table, x, kept = nn.GRUCell(3, 3), torch.rand(12), torch.randn(2, 3), []

    def loss(index):
        h = cell(x)
        kept[:] = h.detach(), h[0].detach()
        return (h + cell(x)).sum() * table[index]

    step, graphs = gs.compile(loss), set()
    for index in range(12):
        assert_close([step(index), *kept], [loss(index), *kept], 1e-5)
        graphs.update(step.gs_report.graphs[:1])
    assert step.gs_report.served_by == "graph" and len(graphs) <= 2
