"""`gs.graft` and `gs.with_backward`."""

import gc
import weakref

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close, assert_same_at_every_order
from tests.zoo import rand

# Each shim in use, and the same gradient by other means.
PAIRS = {
    "graft": (
        lambda x: gs.graft(x.round(), x.sin()).square(),
        lambda x: (x.sin() + (x.round() - x.sin()).detach()).square(),
    ),
    "with_backward": (
        lambda x: gs.with_backward(x, lambda g: -2 * g).square(),
        lambda x: (3 * x.detach() - 2 * x).square(),
    ),
}
each_shim = pytest.mark.parametrize(("shim", "plain"), PAIRS.values(), ids=list(PAIRS))


def test_graft_is_exact_where_the_sum_rounds():
    value, source = torch.tensor(1.0, requires_grad=True), torch.tensor(1e8, requires_grad=True)
    y = gs.graft(value, source)
    assert (y.item(), (source + (value - source).detach()).item()) == (1, 0)
    y.backward()
    assert (value.grad, source.grad, y.grad_fn.name()) == (None, 1, "GraftBackward")


def test_graft_broadcasts_and_converts_its_source():
    source = torch.ones(3, dtype=torch.float64, requires_grad=True)
    y = gs.graft(torch.zeros(2, 3, dtype=torch.bfloat16), source)
    assert y.dtype == torch.bfloat16
    assert torch.autograd.grad(y.sum(), source)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "f", [lambda x: gs.graft(x.sin().detach(), x.sin()), lambda x: gs.with_backward(x.sin(), lambda g: g)]
)
def test_gradcheck(f):
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: f(x).exp(), x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: f(x).exp(), x)


@each_shim
def test_every_order(shim, plain, device):
    x = torch.randn(4, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_at_every_order(shim(x), [x], plain(x), [x], order=3)


@pytest.mark.parametrize("shim", [lambda x: gs.graft(x, x), lambda x: gs.with_backward(x, lambda g: g.mul_(1))])
def test_the_result_takes_writes_in_place(shim):
    x = torch.tensor([1.0, -1.0], requires_grad=True)
    shim(x).mul_(3).relu_().sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, -1], [3, 0])


def test_a_function_that_writes_to_its_gradient_spares_other_paths():
    x, y = rand(2), rand(2)
    ((x + gs.with_backward(y, lambda g: g.clamp_(max=1))) * 5).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([5, 5], [1, 1])


@each_shim
def test_under_autocast(shim, plain, device):
    layer, x = nn.Linear(4, 4).to(device), torch.randn(2, 4, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        assert_same_at_every_order(shim(layer(x)), [x], plain(layer(x)), [x], order=1, tolerance=0.1)


@each_shim
def test_inside_a_trace(shim, plain):
    run, x = gs.trace(shim, rand(4).double()), torch.randn(4, dtype=torch.float64, requires_grad=True)
    for output in (run.rerun({0: x}).output, run.graph.fx(x)):
        assert_same_at_every_order(output, [x], plain(x), [x])


@each_shim
def test_under_torch_func(shim, plain):
    x, func = torch.randn(3, 4, dtype=torch.float64), torch.func
    for transform in (
        func.vmap,
        func.jacrev,
        lambda f: func.vmap(func.grad(lambda x: f(x).sum())),
        lambda f: func.jacrev(func.jacrev(f)),
    ):
        assert_close(transform(shim)(x), transform(plain)(x))


def test_forward_mode():
    x = torch.randn(4, dtype=torch.float64)
    assert_close(*(torch.func.hessian(lambda x, f=f: f(x).sum())(x) for f in PAIRS["graft"]))
    assert_close(*(torch.func.jacfwd(torch.func.jacfwd(f))(x) for f in PAIRS["graft"]))
    with pytest.raises(gs.GraphSurgeonError, match="jacrev"):
        torch.func.jacfwd(PAIRS["with_backward"][0])(x)


@each_shim
def test_under_torch_compile(shim, plain):
    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(shim, fullgraph=True, backend="aot_eager")
    assert_same_at_every_order(compiled(x), [x], plain(x), [x], order=1)


@each_shim
def test_under_a_compiled_transform(shim, plain):
    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    for transform in (torch.vmap, lambda f: torch.func.grad(lambda x: f(x).sum())):
        torch.compiler.reset()
        compiled = torch.compile(transform(shim), backend="aot_eager")
        assert_same_at_every_order(compiled(x), [x], transform(plain)(x), [x], order=1)


def test_a_fixed_point_layer_matches_long_unrolling():
    layer, x = nn.Linear(4, 4).double(), torch.randn(2, 4, dtype=torch.float64, requires_grad=True)

    def cell(z):
        return (0.5 * layer(z) + x).tanh()

    def iterate(step, z):
        for _ in range(80):
            z = step(z)
        return z

    with torch.no_grad():
        z0 = iterate(cell, torch.zeros_like(x))
    f0 = cell(z0.requires_grad_())
    z = gs.with_backward(
        cell(z0.detach()), lambda g: iterate(lambda u: torch.autograd.grad(f0, z0, u, retain_graph=True)[0] + g, g)
    )
    leaves = [x, *layer.parameters()]
    for _ in range(2):
        assert_same_at_every_order(z, leaves, iterate(cell, torch.zeros_like(x)), leaves, order=1)


def test_a_function_that_differentiates_its_own_shim_raises_rather_than_hangs():
    x = rand(2)
    y = gs.with_backward(x, lambda g: torch.autograd.grad(y, x, g, retain_graph=True)[0])
    with pytest.raises(gs.GraphSurgeonError, match=r"test_shims.py:\d+.*never end"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: gs.graft(x.long(), x), "no gradient"),
        (lambda x: gs.graft(1.0, x), "needs a tensor"),
        (lambda x: gs.graft(x[:1], x), "shape"),
        (lambda x: gs.with_backward(x, -1), "needs a function"),
        (lambda x: gs.with_backward(x, lambda g: None).sum().backward(), "returned None"),
        (lambda x: gs.with_backward(x, torch.sum).sum().backward(), r"returned shape \(\)"),
        (lambda x: gs.rewirable(x, wrt=[]), "one or more tensors"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(gs.GraphSurgeonError, match=message):
        use(rand(2))


@each_shim
def test_nothing_leaks(shim, plain):
    gc.disable()
    try:
        x = rand(2) * 1
        y, ref = shim(x), weakref.ref(x)
        torch.autograd.grad(y.sum(), x, create_graph=True)
        del x, y
        assert ref() is None
    finally:
        gc.enable()
