"""What cannot be compiled exactly runs as it is, and the report names the line."""

import re
from logging import getLogger

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from benchmarks.losses import slope
from tests.compile.twins import always_compiled, assert_same_gradients, assert_same_step, first_order
from tests.oracle import assert_close, kernels_run_by

SEEN, SCALE = [], 2.0


def _function(backward):
    methods = {"forward": staticmethod(lambda ctx, x: x * 1), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods).apply


def _hooked(h):
    h.register_hook(lambda g: 2 * g)
    return h


def _frozen_for_a_moment(h, net):
    net.requires_grad_(False)
    h = net(h)
    net.requires_grad_(True)
    return h


logging = _function(lambda ctx, g: (SEEN.append(g), g)[1])
through_numpy = _function(lambda ctx, g: torch.from_numpy(g.numpy() * 2))
noisy = _function(lambda ctx, g: g + torch.rand_like(g))
ALONE = {
    "register_hook": lambda h, net: _hooked(h),
    "uses `SEEN`": lambda h, net: logging(h),
    "uses `numpy`": lambda h, net: through_numpy(h),
    "checkpointed": lambda h, net: checkpoint(net, h, use_reentrant=False),
    "unusual argument": lambda h, net: torch.eye(2).to_sparse() @ h,
    "switches off a gradient": _frozen_for_a_moment,
}


def _results(fn, x, net):
    SEEN.clear()
    torch.manual_seed(0)
    output = fn(x)
    return output, first_order(output, net.parameters()), list(SEEN), torch.rand(1)


@pytest.mark.parametrize("reason", ALONE)
def test_what_a_flat_graph_cannot_hold_runs_between_two(reason):
    net, x = nn.Linear(3, 3), torch.randn(2, 3)

    def loss(x):
        h = ALONE[reason](net(x) * net(x), net)
        return h.sin() + h.sin()

    step = gs.compile(loss)
    for _ in range(3):
        assert_close(_results(step, x, net), _results(loss, x, net), 1e-6)
    assert re.search(rf"test_limits\.py:\d+.*{reason}|{reason}.*test_limits", "".join(step.gs_report.refused))
    counts, eager = kernels_run_by(lambda: step(x)), kernels_run_by(lambda: loss(x))
    assert counts["sin"] == 1 and counts["addmm"] == eager["addmm"] - ("switches" not in reason)


def test_a_backward_that_draws_falls_back():
    net, x = nn.Linear(3, 3), torch.randn(2, 3)
    step = gs.compile(loss := lambda x: noisy(net(x) * net(x)))
    with pytest.warns(gs.FallbackWarning, match=r"test_limits\.py:\d+.*draws random numbers"):
        assert_close(_results(step, x, net), _results(loss, x, net), 0)


def test_a_leaf_that_the_step_gives_out_gathers_its_gradient():
    net, x = nn.Linear(3, 3), torch.randn(2, 3)

    def loss(x):
        leaf = net(x).detach().requires_grad_()
        return (net(leaf) * net(leaf)).sum(), leaf

    step = gs.compile(loss)
    for _ in range(4):
        found = [(value.backward(), leaf.grad, leaf.is_leaf) for value, leaf in (step(x), loss(x))]
        assert_close(*found, 1e-6)
    assert kernels_run_by(lambda: step(x))["addmm"] == 2


def test_a_setting_that_a_custom_backward_reads_may_change_before_backward(monkeypatch):
    scaled, x = _function(lambda ctx, g: g * SCALE), torch.zeros(3, requires_grad=True)

    def loss(x):
        return (scaled(x.exp()) + x.exp()).sum()

    step = gs.compile(loss)
    assert_same_step(step, loss, (x,), [x])
    value = step(x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_close(torch.autograd.grad(value, x), [torch.full((3,), 6.0)])
    assert_same_step(step, loss, (x,), [x])


def test_a_custom_backward_that_is_not_linear_or_branches_on_its_gradient():
    clipped = _function(lambda ctx, g: g.clamp(-1, 1))
    branching = _function(lambda ctx, g: g / 4 if g.sum() > 5 else g)
    x = torch.zeros(3, requires_grad=True)

    def loss(x):
        return (clipped(x.exp()) + clipped(x.exp()) + branching(x.exp())).sum()

    step = gs.compile(loss)
    for seed in (0.75, 3.0):
        assert_close(*(torch.autograd.grad(fn(x) * seed, x) for fn in (step, loss)))


def test_an_inner_gradient_through_a_history_from_outside():
    net, x = nn.Linear(3, 1), torch.randn(2, 3, requires_grad=True)

    def residual(x, y):
        return slope(y * net(x) * net(x), x)

    step = gs.compile(residual)
    assert_same_step(step, residual, (x, torch.randn(2, 1, requires_grad=True)), [x], 1e-5)
    step(x, torch.randn(2, 1, requires_grad=True) * 2)
    assert_close(step(x, x[:, :1] * 2), residual(x, x[:, :1] * 2), 0)
    assert "differentiates work from before" in "".join(step.gs_report.refused)
    assert_close(gs.compile(lambda x, y: slope(y, x))(x, x.sin()), x.cos())


def test_a_hook_on_what_an_inner_gradient_is_taken_by():
    x = torch.zeros(3, requires_grad=True)
    step = gs.compile(lambda x: slope(x.exp() + x.exp(), x))
    step(x)
    x.register_hook(lambda g: 10 * g)
    assert_close(step(x), torch.full((3,), 20.0))


def test_a_written_argument_that_comes_to_share_memory_with_a_buffer():
    state = torch.ones(3)

    def update(x):
        return x.mul_(2) * state.exp() * state.exp()

    step = gs.compile(update)
    step(torch.ones(3))
    assert_close(step(state[:]), 2 * torch.full((3,), 4.0).exp(), 1e-6)


@pytest.mark.parametrize(
    "around",
    [
        lambda fn, x: torch.func.grad(fn)(x),
        lambda fn, x: torch.func.jvp(fn, (x,), (x,)),
        lambda fn, x: torch.autograd.grad(checkpoint(fn, x, use_reentrant=False), x),
    ],
)
def test_calls_under_transforms_and_checkpoints(around):
    def loss(x):
        return (x.sin() * x.sin()).sum()

    step, x = gs.compile(loss), torch.randn(3, requires_grad=True)
    with pytest.warns(gs.FallbackWarning, match="it is called under"):
        assert_close(around(step, x), around(loss, x), 0)
    assert_same_gradients(first_order(step(x), [x]), first_order(loss(x), [x]), 1e-6)
    assert step.gs_report.changed


def test_an_error_for_some_values_is_eagers_own():
    table = torch.randn(3, requires_grad=True)
    step = gs.compile(lambda index: table[index].exp() * table[index].exp())
    step(torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds"):
        step(torch.tensor([7]))


def test_a_value_that_is_logged_at_every_step_is_followed():
    x = torch.zeros(3, requires_grad=True)

    def loss(x):
        value = (x.exp() * x.exp()).sum()
        getLogger(__name__).debug(value.item())
        return value

    step = always_compiled(loss)
    assert_close([step(x + i / 9) for i in range(24)], [loss(x + i / 9) for i in range(24)], 1e-6)
    assert kernels_run_by(lambda: step(x + 5))["exp"] == 1
