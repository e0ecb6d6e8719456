"""Inner gradients in forward mode: what is carried, what that saves, and what stays in reverse mode."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from benchmarks import derivatives, equations
from graphsurgeon._base import _torch
from tests.compile.equations import ACTIVATIONS, compared, is_carried, mlp, points, slope, whatever_it_costs
from tests.compile.twins import always_compiled, assert_same_step, flat_backward, flops_of
from tests.oracle import assert_same_at_every_order, kernels_run_by


def laplacian(u, x):
    g = slope(u, x)
    return sum(slope(g[:, i], x)[:, i] for i in range(x.shape[1]))


def terms_of(step):
    (line,) = [line for line in step.gs_report.changed if "beside the value" in line]
    return int(line.split()[1])


def why_reverse(step):
    return " ".join(line for line in step.gs_report.refused if "in reverse mode" in line)


def warm(fn, *args):
    step = gs.compile(fn)
    for _ in range(3):
        step(*args).backward()
    return step


@pytest.mark.parametrize(
    ("problem", "least"),
    [
        (lambda: equations.poisson(12, 64), 1.8),
        (lambda: equations.navier_stokes(64), 2.4),
        (lambda: equations.operator(8, 64), 5),
    ],
    ids=["Poisson", "Navier-Stokes", "DeepONet"],
)
def test_it_saves_flops_and_memory(problem, least, device):
    with torch.device(device):
        net, x, written, _ = problem()
    step = warm(written, x)
    assert_same_step(step, written, [x], [*net.parameters(), x], 1e-4)
    with flat_backward():
        eager, compiled = (flops_of(lambda f=f: f(x).backward()) for f in (written, step))
    assert eager / compiled >= least
    if device == "cpu":
        changes = [_torch.cpu_allocations(lambda f=f: f(x).backward()) for f in (written, step)]
        assert max(itertools.accumulate(changes[1])) < max(itertools.accumulate(changes[0]))


def _accumulated(u, x):
    g, total = slope(u, x), 0
    for i in range(3):
        total += torch.autograd.grad(g[:, i].sum(), x, create_graph=True)[0][:, i]
    return total


def _trace_of_hessian(u, x):
    rows = [slope(column, x) for column in slope(u, x).unbind(1)]
    return torch.stack(rows, 1).diagonal(dim1=1, dim2=2).sum(-1)


def _burgers(u, x):
    g = slope(u, x)
    return g[:, 1] + u[:, 0] * g[:, 0] - 0.01 * slope(g[:, 0], x)[:, 0]


def _mixed_both_ways(u, x):
    g = slope(u, x)
    return slope(g[:, 0], x)[:, 1] * slope(g[:, 1], x)[:, 0]


def _fourth(u, x):
    for _ in range(4):
        u = slope(u, x)[:, 0]
    return u


@pytest.mark.parametrize(
    ("operator", "terms"),
    [
        (laplacian, 4),
        (_accumulated, 4),
        (_trace_of_hessian, 4),
        (lambda u, x: laplacian(laplacian(u, x), x), 3 + 6 + 3 + 1),
        (_burgers, 2),
        (_mixed_both_ways, 3),
        (_fourth, 4),
        (lambda u, x: slope(x[:, 0].exp() * slope(u, x)[:, 0], x)[:, 0], 2),
        (lambda u, x: slope(u, x).sum(1), 1),
    ],
)
def test_a_sum_of_derivatives_is_one_term_and_only_what_is_read_is_carried(operator, terms):
    net = mlp(3, 4, 4, 1)
    step = compared(lambda x: operator(net(x), x).square().mean(), [points(6, 3)], net.parameters())
    assert terms_of(step) == terms


def test_separate_coordinates_share_a_term():
    net = mlp(2, 4, 4, 1)

    def heat(x, t):
        u = net(torch.cat((x, t), 1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        return (u_t - 0.1 * slope(u_x, x)).square().mean()

    assert terms_of(compared(heat, [points(6, 1), points(6, 1)], net.parameters())) == 2


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_carried(name):
    first, last = nn.Linear(2, 4).double(), mlp(4, 4, 1)
    weights = [*first.parameters(), *last.parameters()]
    step = compared(lambda x: laplacian(last(ACTIVATIONS[name](first(x))), x), [points(6, 2)], weights)
    assert terms_of(step) == 3


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.BatchNorm1d(4).eval()], ids=["layer", "frozen batch"])
def test_first_derivatives_pass_through_a_norm(norm):
    net = nn.Sequential(nn.Linear(2, 4), norm, nn.Tanh(), nn.Linear(4, 1)).double()
    assert is_carried(compared(lambda x: slope(net(x), x), [points(6, 2)], net.parameters()))


def test_second_derivatives_through_pytorchs_layer_norm_keep_its_error():
    def norm(x):
        return F.layer_norm(x, (3,))

    assert not torch.autograd.gradgradcheck(lambda x: slope(norm(x).sin(), x), points(2, 3), raise_exception=False)
    net = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    step = compared(lambda x: laplacian(net(x), x), [points(6, 2)], net.parameters())
    assert not is_carried(step)
    assert "third derivative of `layer_norm`" in why_reverse(step)


@pytest.mark.parametrize("root", [lambda h: h.relu().sqrt(), lambda h: h.relu().norm(dim=1, keepdim=True) + h])
def test_an_infinite_slope_that_a_mask_cuts_off_makes_no_nan(root):
    first, last = nn.Linear(2, 2).double(), mlp(2, 4, 1)
    x = (3 * torch.randn(40, 2, dtype=torch.float64)).requires_grad_()

    def normal(x):
        return slope(last(root(first(x))), x)

    step = always_compiled(normal)
    with whatever_it_costs():
        found = [step(x) for _ in range(3)]
    assert is_carried(step)
    torch.testing.assert_close(found[-1], normal(x))


def _with_backward(rule):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, *ctx.saved_tensors)

    return Custom.apply


def _overwritten(h):
    h = h.clone()
    h[:, 0] = h[:, 1] * 2
    return h


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda h: h - h.mean(0), "`mean` at test_forward.py"),
        (lambda h: h.roll(1, 0), "mixes samples"),
        (lambda h: (h @ h.T) @ h, "mixes samples"),
        (lambda h: h.softmax(0), "mixes samples"),
        (lambda h: h.reshape(4, 4).T, "mixes samples"),
        (lambda h: h + h.T, "mixes samples"),
        (lambda h: h + h[:1], "mixes samples"),
        (lambda h: h[[1, 0, 2, 3]], "mixes samples"),
        (lambda h: h.cumprod(1), "has no forward rule"),
        (lambda h: h * h.max(1, keepdim=True)[0], "has no forward rule"),
        (_with_backward(lambda g, x: g.clamp(-0.1, 0.1)), "does more than scale each element"),
        (_with_backward(lambda g, x: g * (g > 0)), "does more than scale each element"),
        (_with_backward(lambda g, x: g.roll(1, 0)), "does more than scale each element"),
        (_with_backward(lambda g, x: g * x.mean(0)), "does more than scale each element"),
        (_with_backward(lambda g, x: torch.where(x > 0, g, 1.0)), "does more than scale each element"),
        (_overwritten, "`setitem` at test_forward.py"),
    ],
)
def test_reverse_mode_stays_where_forward_mode_would_differ(middle, reason):
    first, last = nn.Linear(2, 4).double(), mlp(4, 4, 1)
    weights = [*first.parameters(), *last.parameters()]
    step = compared(lambda x: laplacian(last(middle(first(x).tanh())), x), [points(4, 2)], weights)
    assert not is_carried(step)
    assert reason in why_reverse(step)


def test_a_straight_through_estimator_is_carried():
    net, through = mlp(2, 4, 4, 1), _with_backward(lambda g, x: torch.where(x.abs() < 0.5, g, 0.0))
    assert is_carried(compared(lambda x: laplacian(net[2:](through(net[:2](x))), x), [points(6, 2)], net.parameters()))


def test_under_autocast_it_is_as_close_to_float32_as_eager_is():
    net, x = mlp(3, 32, 32, 1).float(), torch.rand(64, 3, requires_grad=True)

    def curvature(x):
        return laplacian(net(x), x)

    step, exact = gs.compile(curvature), curvature(x)
    with torch.autocast("cpu", torch.bfloat16):
        eager, *_, found = [each(x) for each in (curvature, step, step)]
    assert is_carried(step)
    assert found.dtype == eager.dtype
    assert (found - exact).norm() < 2 * (eager - exact).norm()


def test_one_gradient_by_many_inputs_stays_and_a_laplacian_beside_it_does_not():
    energy, field = mlp(20, 64, 64, 1), mlp(3, 64, 64, 1)

    def loss(positions, x):
        return slope(energy(positions), positions).square().mean() + laplacian(field(x), x).square().mean()

    args = [points(64, 20), points(64, 3)]
    step = warm(loss, *args)
    assert_same_step(step, loss, args, [*energy.parameters(), *field.parameters(), *args])
    assert terms_of(step) == 4
    assert not why_reverse(step)


def test_gradients_of_one_value_stay_since_they_merge_into_one_pass():
    net, args = mlp(3, 32, 32, 1), [points(64, 1) for _ in "xyz"]

    def loss(*args):
        u = net(torch.cat(args, 1))
        return sum(slope(u, x).square().mean() for x in (*args, *args))

    step = warm(loss, *args)
    assert step.gs_report.served_by == "graph"
    assert not is_carried(step)


@pytest.mark.parametrize("penalty", ["WGAN-GP", "R1"])
@pytest.mark.parametrize("norm", [nn.Identity, lambda channels: nn.GroupNorm(1, channels)], ids=["plain", "normed"])
def test_a_gradient_penalty_with_next_to_nothing_to_save_runs_eagerly(penalty, norm):
    layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 32, 4, 2, 1), norm(32), nn.LeakyReLU(0.2)]
    critic = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 64, 1))

    def loss(real, fake):
        x = (real.lerp(fake, 0.3) if penalty == "WGAN-GP" else real.clone()).requires_grad_()
        score = critic(x)
        steepness = slope(score, x).flatten(1).norm(dim=1)
        return critic(fake).mean() - (critic(real) if penalty == "WGAN-GP" else score).mean() + steepness.mean()

    assert warm(loss, *torch.randn(2, 16, 3, 32, 32)).gs_report.served_by == "original"


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_weights_get_eagers_nones_and_zeros(activation):
    net, x = mlp(2, 4, 4, 1, activation=activation), points(6, 2)
    step = compared(lambda x: slope(net(x), x).square().mean(), [x], net.parameters())
    step(x).backward()
    assert is_carried(step)
    assert [weight.grad is None for weight in net.parameters()] == [False] * 5 + [True]


def test_a_gradient_by_a_derivative_finds_it_in_the_history():
    net = mlp(2, 4, 2)

    def elastic(x):
        strain = torch.stack([slope(column, x) for column in net(x).unbind(1)], 1)
        energy = strain[:, 0, 0] * strain[:, 1, 1].exp() + strain[:, 0, 1] ** 3
        return slope(slope(energy, strain)[:, 0, 0], x)

    step = compared(elastic, [points(6, 2)], net.parameters())
    assert is_carried(step)
    assert "computed from another" in why_reverse(step)


def test_a_gradient_by_a_hidden_value_keeps_all_in_reverse_mode():
    net = mlp(2, 4, 4, 1)

    def loss(x):
        hidden = net[:2](x)
        return slope(slope(net[2:](hidden), x).square(), hidden)

    assert "needs their history" in why_reverse(compared(loss, [points(6, 2)], net.parameters()))


def test_results_share_memory_as_eagers_do():
    net, x = mlp(2, 4, 1), points(6, 2)

    def parts(x):
        g = slope(net(x), x)
        scaled = slope(g[:, 0], x)
        scaled[:, 1] *= 2
        return g, g[:, 0], scaled.sum(1)

    step = compared(parts, [x], net.parameters())
    whole, column, _ = step(x)
    assert is_carried(step)
    assert column.data_ptr() == whole.data_ptr()


def test_a_backward_with_create_graph_has_eagers_history():
    net, x = mlp(3, 32, 32, 1), points(64, 3)

    def loss(x):
        return laplacian(net(x), x).square().mean()

    step, leaves = warm(loss, x), [*net.parameters(), x]
    assert is_carried(step)
    assert_same_at_every_order(step(x), leaves, loss(x), leaves)


def test_results_that_get_no_gradient_cost_no_backward():
    net, x = mlp(3, 32, 32, 1), points(64, 3)

    def both(x):
        u = net(x)
        return u, laplacian(u, x).square().mean()

    step = gs.compile(both)
    for _ in range(3):
        net.zero_grad()
        with flat_backward():
            step(x)[1].backward()
    assert is_carried(step)
    assert net[-1].bias.grad is None


def test_a_tanh_layer_of_burgers_takes_fifteen_pointwise_kernels():
    def count(depth):
        net, x = mlp(2, *[32] * depth, 1), points(64, 2)
        step = warm(lambda x: _burgers(net(x), x).square().mean(), x)
        counts = kernels_run_by(lambda: step(x).backward())
        return sum(counts[name] for name in ("mul", "addcmul", "add", "tanh", "tanh_backward"))

    assert count(4) - count(3) <= 15


def test_one_program_serves_every_number_of_points():
    net = mlp(3, 32, 32, 1)

    def loss(x):
        u = net(x)
        return laplacian(u, x)[5:].square().mean() + torch.autograd.grad(u.mean(), x, create_graph=True)[0][:, 0].sum()

    step, programs = always_compiled(loss), set()
    for count in (40, 41, 42, 43, 44, 32, 90):
        x = points(count, 3)
        assert_same_step(step, loss, [x], [*net.parameters(), x])
        programs.update(step.gs_report.graphs[:1] if count in (44, 32, 90) else [])
    assert is_carried(step)
    assert len(programs) == 1


def test_a_deeponet_as_deepxde_writes_it_carries_two_terms_for_all_its_functions(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    pytest.importorskip("deepxde")
    model = derivatives.deeponet(8, is_zcs=False)
    batch, weights = model.data.train_next_batch(), list(model.net.parameters())
    step = gs.compile(lambda: model.outputs_losses_train(*batch)[1])
    for _ in range(2):
        assert_same_step(step, lambda: model.outputs_losses_train(*batch)[1], [], weights, 1e-4)
    assert terms_of(step) == 2


def test_the_report_and_the_picture_say_what_changed_mode():
    net, x = mlp(3, 32, 32, 1), points(64, 3)
    step = warm(lambda x: laplacian(net(x), x).square().mean(), x)
    where = f"equations.py:{slope.__code__.co_firstlineno + 1}"
    assert step.gs_report.changed[0] == f"carried 4 inner gradients at {where} in forward mode"
    assert "MFLOP, not" in step.gs_report.changed[1]
    source = gs.draw(step).source
    assert all(text in source for text in (f"inner gradient at {where}", f"forward mode at {where}", "changed mode"))


EDGES = {
    "a soliton": (nn.Tanh, lambda a: 1 / torch.cosh(25 * a) ** 2),
    "a front": (nn.Tanh, lambda a: 1 / (1 + torch.exp(50 * a))),
    "no curvature": (nn.ReLU, lambda a: 1),
}


@pytest.mark.parametrize("name", EDGES)
def test_slopes_that_overflow_or_vanish(name):
    activation, envelope = EDGES[name]
    net = nn.Sequential(nn.Linear(2, 12), activation(), nn.Linear(12, 12), activation(), nn.Linear(12, 1))
    x = torch.rand(40, 2, requires_grad=True)

    def loss(x):
        first = slope(net(x) * envelope(x[:, :1]), x)
        return (slope(first[:, 0], x)[:, 0] + slope(first[:, 1], x)[:, 1] - 1).square().mean()

    assert_same_step(gs.compile(loss), loss, (x,), list(net.parameters()), 1e-3)
