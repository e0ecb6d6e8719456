"""What `compile` merges, counted in FLOPs and kernels."""

import itertools

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from benchmarks import losses
from benchmarks.losses import mlp, slope
from graphsurgeon._base import _torch
from graphsurgeon._train.forward import forward_plan
from tests.compile.twins import assert_same_step, flat_backward, flops_of
from tests.oracle import assert_close, costly_kernels_run_by, kernels_run_by


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def saving(step, fn, args, **backward):
    """Eager's FLOPs over those of a warm step."""
    counts = [flops_of(lambda each=each: each(*args).backward(**backward)) for each in (fn, step, step)]
    return counts[0] / counts[2]


@pytest.mark.parametrize(
    ("build", "least"),
    [(losses.ray_field, 1.49), (losses.signed_distance, 1.49), (losses.burgers, 1.36), (losses.navier_stokes, 2.15)],
)
def test_losses_with_inner_gradients_need_fewer_flops(build, least, device):
    with torch.device(device):
        work = build(16)
    step, weights = gs.compile(work.loss, assume_equal=work.assume_equal), list(work.net.parameters())
    assert_same_step(step, work.loss, work.inputs, [*weights, *work.inputs])
    assert_same_step(step, work.loss, work.inputs, weights)
    with flat_backward():
        assert saving(step, work.loss, work.inputs) >= least
        assert saving(step, work.loss, work.inputs, inputs=weights) >= least


@pytest.mark.parametrize(
    "build", [losses.signed_distance, losses.burgers, pytest.param(losses.navier_stokes, marks=pytest.mark.search)]
)
def test_a_warm_step_needs_no_more_memory_than_eager(build):
    work = build(512)
    step = gs.compile(work.loss)
    changes = [_torch.cpu_allocations(lambda f=f: f(*work.inputs).backward()) for f in (step, work.loss, step)]
    _, eager, compiled = (max(itertools.accumulate(each)) for each in changes)
    assert compiled <= 1.1 * eager


def test_the_report_prints_the_flops_that_a_step_saves():
    work = losses.burgers(16)
    step = gs.compile(work.loss)
    measured, report = saving(step, work.loss, work.inputs), step.gs_report
    assert report.plain_flops / report.flops == pytest.approx(measured, rel=0.02)
    printed = " ".join(str(report).split())
    assert f"{1 - report.flops / report.plain_flops:.0%} Changed {report.changed[0]}" in printed


def test_two_gradients_of_one_value_take_one_pass():
    net, (x, t) = mlp(2, 8, 2, 1, nn.Tanh), (torch.rand(5, 1, requires_grad=True) for _ in "xt")

    def both(x, t):
        u = net(torch.cat((x, t), 1))
        return slope(u, t) + slope(u, x)

    step = gs.compile(both)
    assert_same_step(step, both, (x, t), [*net.parameters(), x, t])
    assert kernels_run_by(lambda: both(x, t))["mm"] == 6
    assert kernels_run_by(lambda: step(x, t))["mm"] == 3


def test_a_detached_copy_of_the_input_shares_the_forward_and_the_backward():
    net, x = mlp(3, 64, 6, 1, nn.Softplus), torch.randn(8, 3)

    def loss(x):
        points = x.detach().requires_grad_()
        return net(x).abs().mean() + slope(net(points), points).square().mean()

    step = gs.compile(loss)
    assert_same_step(step, loss, (x,), list(net.parameters()))
    assert saving(step, loss, (x,)) >= 1.49


def test_a_generator_runs_once_for_the_critic_and_for_itself():
    generator, critic, z = mlp(4, 7, 1, 5, nn.Tanh), mlp(5, 6, 1, 1, nn.Tanh), torch.randn(3, 4)

    def both(z):
        with torch.no_grad():
            fake = generator(z)
        return critic(fake).mean(), -critic(generator(z)).mean()

    step, weights = gs.compile(both), [*generator.parameters(), *critic.parameters()]
    found = []
    for fn in (both, step, step):
        generator.zero_grad(), critic.zero_grad()
        for_critic, for_generator = fn(z)
        with flat_backward():
            for_critic.backward()
            assert all(weight.grad is None for weight in generator.parameters())
            for_generator.backward()
        found.append([weight.grad for weight in weights])
    assert_close(found[1:], found[:1] * 2)
    assert costly_kernels_run_by(lambda: step(z)) == 4


@pytest.mark.parametrize("rewrite", [gs.compile, gs.optimize])
def test_spellings_of_one_op_are_merged(rewrite):
    def spelled(a, b):
        return a.exp() + torch.exp(a) + a @ b + torch.matmul(a, b) + a.mm(b)

    args, fast = [torch.randn(3, 3, requires_grad=True) for _ in "ab"], rewrite(spelled)
    assert_same_step(fast, spelled, args, args)
    counts = kernels_run_by(lambda: fast(*args))
    assert (counts["exp"], counts["mm"]) == (1, 1)


def test_a_complex_python_factor():
    x = torch.randn(50_000, requires_grad=True)

    def loss(x):
        return ((x * 1j).exp().imag + (x * 1j).exp().real).sum()

    step = gs.compile(loss)
    assert_same_step(step, loss, (x,), [x])
    assert step.gs_report.changed


def test_degrees_that_each_layer_counts_are_counted_once():
    layers, x, edges = [nn.Linear(4, 4) for _ in range(3)], torch.randn(5, 4), torch.randint(5, (2, 12))

    def network(x, edges):
        for layer in layers:
            degree = x.new_zeros(5).scatter_add_(0, edges[1], x.new_ones(12))
            x = torch.zeros_like(x).index_add_(0, edges[1], layer(x)[edges[0]]) / (degree[:, None] + 1)
        return x

    step = gs.compile(network)
    for each in (edges, edges.flip(0).contiguous()):
        assert_same_step(step, network, (x, each), [layer.weight for layer in layers])
    assert kernels_run_by(lambda: step(x, edges))["scatter_add_"] == 1


def test_residual_blocks_merge_like_a_chain():
    blocks, x = [mlp(16, 16, 1, 16, nn.SiLU) for _ in range(5)], torch.randn(6, 16, requires_grad=True)

    def net(h):
        for block in blocks:
            h = h + block(h)
        return h

    def loss(x):
        return net(x).sin().sum() + net(x).cos().sum()

    step = gs.compile(loss)
    assert_same_step(step, loss, (x,), [x, *blocks[0].parameters(), *blocks[3].parameters()])
    assert saving(step, loss, (x,)) == 2


def test_a_norm_that_runs_twice_updates_twice_and_shares_what_follows():
    nets = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)) for _ in range(2)]
    nets[1].load_state_dict(nets[0].state_dict())
    eager, step = (lambda x, net=net: net(x).sin().sum() + net(x).cos().sum() for net in nets)
    step, x = gs.compile(step), torch.randn(6, 3)
    for _ in range(2):
        eager(x).backward(), step(x).backward()
    assert_close(*([list(net.buffers()), [weight.grad for weight in net.parameters()]] for net in nets))
    assert costly_kernels_run_by(lambda: step(x)) == 2


def test_dropout_draws_anew_each_time_and_an_unused_draw_still_happens():
    net, x = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1)), torch.randn(6, 3)

    def loss(x):
        torch.rand(3)
        return (net(x) - net(x)).square().sum()

    step = gs.compile(loss)
    for _ in range(2):
        assert_same_step(step, loss, (x,), list(net.parameters()))
    assert costly_kernels_run_by(lambda: step(x)) == 3


def test_gradients_that_nobody_asks_for_are_not_computed():
    work = losses.signed_distance(8)
    step = gs.compile(work.loss)
    counts = []
    for fn in (step, step, work.loss):
        value = fn(*work.inputs)
        counts.append(flops_of(lambda value=value: torch.autograd.grad(value, work.inputs)))
    assert counts[1] <= 0.7 * counts[2]


def test_with_nothing_to_gain_the_original_runs():
    net, calls = mlp(3, 8, 2, 1, nn.Tanh), []
    step = gs.compile(lambda x: (calls.append(1), net(x).square().mean())[1])
    assert type(step(torch.randn(4, 3)).grad_fn).__name__ == "MeanBackward0"
    report = step.gs_report
    assert (calls, report.changed, report.graphs, report.fallback) == ([1], [], [], None)
    assert "no work is repeated" in report.refused[0]


def test_the_report_names_the_lines(monkeypatch):
    monkeypatch.setattr(forward_plan, "smallest_basis", lambda *_: None)  # It would choose forward mode.
    work = losses.burgers(4)
    step = gs.compile(work.loss)
    step(*work.inputs).backward()
    where = f"losses.py:{slope.__code__.co_firstlineno + 1}"
    for deed in ("into earlier equal ones", "into a parallel backward pass", "by scaling rows"):
        assert any(deed in line and where in line and "FLOP" in line for line in step.gs_report.changed)
    assert [type(graph).__name__ for graph in step.gs_report.graphs] == ["GraphModule"] * 2


def test_a_picture_shows_each_line_before_and_after():
    work = losses.signed_distance(4)
    step = gs.compile(work.loss)
    for _ in range(3):
        step(*work.inputs).backward()
    source = gs.draw(step).source
    assert all(text in source for text in ("before: ", "after: ", "inner gradient at losses.py:", "partly merged"))
