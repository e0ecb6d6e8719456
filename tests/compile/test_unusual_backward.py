"""Backward passes that the compiled half cannot serve: of unusual gradients, or after an input got other memory."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import graphsurgeon as gs
from benchmarks.losses import slope
from tests.compile.twins import flat_backward
from tests.oracle import assert_close, ran_a_graph


class Mixed(nn.Module):
    """Eager saves a view of the linear layer's weight, but the other weights themselves."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Dropout(0.2), nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh()
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        u = self.net(x.requires_grad_())
        return (u * x + slope(u, x) * slope(u, x)).sum((1, 2)), u


def assert_same_use(use, tolerance=1e-8):
    """`use` takes a model and its input. The compiled model has served one ordinary step before."""
    model, x, found = Mixed().double(), torch.randn(4, 2, 3).double(), []
    step = gs.compile(copy.deepcopy(model))
    with flat_backward():
        step(x.clone())[0].sum().backward()
    for each in (step, model):
        torch.manual_seed(1)
        found.append((use(each, x.clone()), torch.rand(1)))
    assert ran_a_graph(step)
    assert_close(*found, tolerance)


def _shake(tensors):
    for tensor in tensors:
        tensor.data = tensor.data + 0.3 * torch.randn_like(tensor)


@pytest.mark.parametrize("what", ["weights", "argument", "result"])
@pytest.mark.parametrize("order", [1, 2])
def test_data_that_is_replaced_between_the_call_and_its_backward(what, order):
    def use(model, x):
        weights = list(model.parameters())
        loss, u = model(x)
        chosen = {"weights": weights, "argument": [x], "result": [u]}[what]
        _shake(chosen)
        gradients = torch.autograd.grad(loss.sum(), [x, *weights], create_graph=order == 2)
        if order == 1:
            return gradients
        _shake(chosen if what != "result" else ())
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), weights)

    assert_same_use(use)


def test_noisy_weights_for_the_call_and_clean_ones_for_its_backward():
    def use(model, x):
        weights, found = list(model.parameters()), []
        clean = [weight.data for weight in weights]
        for _ in range(3):
            _shake(weights)
            loss = model(x.clone())[0].sum()
            for weight, data in zip(weights, clean, strict=True):
                weight.data = data
            found.append(torch.autograd.grad(loss, weights))
        return found

    assert_same_use(use)


def test_data_that_is_back_in_time_needs_no_second_call():
    def use(model, x):
        weight, loss = model.net[3].weight, model(x)[0].sum()
        data = weight.data
        weight.data = torch.zeros_like(data)
        weight.data = data
        with flat_backward():
            return torch.autograd.grad(loss, weight)

    assert_same_use(use)


def _fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], fused=True).step()


WRITES = {
    "data": lambda tensor: tensor.data.add_(1),
    "numpy": lambda tensor: tensor.detach().numpy().fill(1),
    "fused optimizer": _fused_step,
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("how", "what"), [(how, "weight") for how in WRITES] + [("data", "argument"), ("numpy", "result")]
)
def test_a_write_that_autograd_does_not_count_between_the_call_and_its_backward(how, what, create_graph):
    model, x = gs.compile(Mixed()), torch.randn(4, 2, 3)
    loss, u = model(x)
    WRITES[how]({"weight": model.net[3].weight, "argument": x, "result": u}[what])
    name = "`net.3.weight`" if what == "weight" else what
    with pytest.raises(gs.GraphSurgeonError, match=rf"{name}, since the compiled call at test_unusual_backward\.py"):
        torch.autograd.grad(loss.sum(), list(model.parameters()), create_graph=create_graph)


def test_such_a_write_does_no_harm_where_backward_does_not_read_it_or_after_backward():
    def use(model, x):
        found, weights = [], list(model.parameters())
        for _ in range(3):
            loss = model(x.clone())[0].sum()
            model.net[3].bias.data.add_(1), model.net[3].weight.data.norm()
            with flat_backward():
                found.append(torch.autograd.grad(loss, weights))
            model.net[3].weight.data.mul_(0.5)
        return found

    assert_same_use(use)


def _batched(outputs, weights, seeds, create_graph):
    return torch.autograd.grad(outputs, weights, seeds, create_graph=create_graph, is_grads_batched=True)


def _under_vmap(outputs, weights, seeds, create_graph):
    return torch.vmap(lambda *each: torch.autograd.grad(outputs, weights, each, create_graph=create_graph))(*seeds)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("differentiate", [_batched, _under_vmap])
def test_a_batch_of_gradients(differentiate, used, create_graph):
    def use(model, x):
        results, weights = model(x), list(model.parameters())
        outputs = [results[i] for i in used]
        seeds = [torch.randn(5, *output.shape).double() for output in outputs]
        found = differentiate(outputs, weights, seeds, create_graph)
        return found, create_graph and torch.autograd.grad(sum(g.square().sum() for g in found), weights)

    assert_same_use(use)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_vectorized_jacobian():
    assert_same_use(lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True))


def _sine(x):
    return x.sin() * x.sin()


def test_a_sparse_gradient_comes_in():
    x, index = torch.randn(4, 3, requires_grad=True), torch.tensor([1, 3])
    step = gs.compile(_sine)
    found = [
        torch.autograd.grad(nn.functional.embedding(index, fn(x), sparse=True).sum(), x)[0] for fn in (step, _sine)
    ]
    assert ran_a_graph(step) and found[0].layout == found[1].layout
    assert_close(*(gradient.to_dense() for gradient in found), 1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_gradient_that_carries_a_tangent():
    x, found = torch.randn(3, requires_grad=True), []
    for output in (gs.compile(_sine)(x), _sine(x)):
        with forward_ad.dual_level():
            seed = forward_ad.make_dual(torch.ones(3), torch.arange(3.0))
            found.append(tuple(forward_ad.unpack_dual(torch.autograd.grad(output, x, seed)[0])))
    assert_close(*found, 1e-6)


@pytest.mark.parametrize("differentiate", [_batched, _under_vmap])
def test_a_batch_of_gradients_at_a_result_that_another_came_from_is_never_partial(differentiate):
    model = gs.compile(Mixed())
    outputs = model(torch.randn(4, 2, 3))
    with pytest.raises(gs.GraphSurgeonError, match="Take that gradient inside"):
        differentiate(outputs, [outputs[1]], [torch.ones(5, *output.shape) for output in outputs], False)[0].norm()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("differentiate", [_batched, _under_vmap])
def test_nor_is_it_when_a_batch_of_gradients_is_differentiated_again(differentiate):
    x = torch.randn(3, requires_grad=True)
    u = gs.compile(lambda x: (x.sin() * x.sin()).exp())(x)
    (slopes,) = differentiate([u], [x], [torch.eye(3)], True)
    with pytest.raises(gs.GraphSurgeonError, match="Take that gradient inside"):
        torch.autograd.grad(slopes.sum() + u.sum(), u)[0].norm()
