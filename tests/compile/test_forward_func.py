"""Derivatives that are written with `torch.func` under `vmap`."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, vmap

import graphsurgeon as gs
from tests.compile.equations import compared, is_carried, mlp, points
from tests.compile.test_forward import terms_of
from tests.compile.test_sizes import programs_for
from tests.compile.twins import always_compiled, flops_of
from tests.oracle import assert_close, assert_same_at_every_order, tensors_in


def _scalar(net):
    return lambda x: net(x)[0]


def _heat(net):
    def u(x, t):
        return net(torch.cat([x, t[None]]))[0]

    def residual(x, t):
        return grad(u, 1)(x, t) - hessian(u)(x, t).diagonal().sum()

    return lambda x: vmap(residual)(x[:, :2], x[:, 2])


def _functional(net):
    def u(weights, x):
        return functional_call(net, weights, x).sum()

    return lambda x: vmap(hessian(u, 1), (None, 0))(dict(net.named_parameters()), x).diagonal(0, 1, 2).sum(1)


def _with_aux(transform):
    return lambda net: vmap(transform(lambda x: ({"u": net(x), "v": x.sin().sum()}, net(x) * 2), has_aux=True))


SPELLINGS = {
    "trace of hessian": (lambda net: lambda x: torch.einsum("bii->b", vmap(hessian(_scalar(net)))(x)), 4),
    "trace inside": (lambda net: vmap(lambda x: hessian(_scalar(net))(x).trace()), 4),
    "jacrev twice": (lambda net: lambda x: vmap(jacrev(jacrev(net)))(x).diagonal(0, 2, 3).sum(-1), 4),
    "jacrev of grad": (lambda net: lambda x: vmap(jacrev(grad(_scalar(net))))(x)[:, 0, 1], 3),
    "divergence": (lambda net: lambda x: vmap(jacfwd(net))(x).diagonal(0, 1, 2).sum(1), 2),
    "functional": (_functional, 4),
    "heat": (_heat, None),
    "by columns": (lambda net: lambda x: vmap(jacrev(net), 1)(x.T), 3),
    "jacrev with aux": (_with_aux(jacrev), None),
    "jacfwd with aux": (_with_aux(jacfwd), None),
    "value too": (lambda net: vmap(grad_and_value(_scalar(net))), 3),
    "two arguments": (lambda net: lambda x: vmap(jacfwd(lambda a, b: net(a * b), (0, 1)))(x, x.cos()), 6),
}


@pytest.mark.parametrize("is_tracked", [True, False])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_carried(name, is_tracked):
    net, (spelling, terms) = mlp(3, 4, 4, 2), SPELLINGS[name]
    step = compared(spelling(net), [points(6, 3).requires_grad_(is_tracked)], net.parameters())
    assert is_carried(step)
    assert terms is None or terms_of(step) == terms
    assert not any("ends a program" in line for line in step.gs_report.refused)


def test_a_laplacian_takes_fewer_flops_and_its_python_runs_once_in_each_call():
    net, x, calls = mlp(8, 64, 64, 1), points(64, 8).detach(), []

    def u(x):
        calls.append(x.shape)
        return net(x)[0]

    curvature = vmap(hessian(u))

    def loss(x):
        return curvature(x).diagonal(0, 1, 2).sum(1).square().mean()

    step = gs.compile(loss)
    for _ in range(3):
        step(x).backward()
    assert calls == [(8,)] * 3
    eager, compiled = (flops_of(lambda f=f: f(x).backward()) for f in (loss, step))
    assert eager / compiled > 1.5


class Doubled(torch.autograd.Function):
    """Its two rules disagree."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * tangent


def _frozen(h):
    with torch.no_grad():
        scale = h.cos()
    return h * scale


def _assigned(h):
    h = h.clone()
    h[0] = h[1] * 3
    return h.mul_(2)


ODD = {
    "custom": Doubled.apply,
    "no_grad": _frozen,
    "assigned": _assigned,
    "in place": lambda h: nn.functional.silu(h * 2, inplace=True),
    "inner vmap": vmap(torch.sin),
    "detach": lambda h: h * h.detach(),
}


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
@pytest.mark.parametrize("transform", [jacrev, jacfwd, lambda f: jacrev(f, chunk_size=1)])
@pytest.mark.parametrize("name", ODD)
def test_what_cannot_wait_gives_eagers_results(name, transform):
    net, x = mlp(3, 4, 4, 2), points(6, 3)
    fn, leaves = vmap(transform(lambda x: net[2:](ODD[name](net[:2](x))))), [*net.parameters(), x]
    step = always_compiled(fn)
    for _ in range(3):
        assert_same_at_every_order(step(x), leaves, fn(x), leaves)


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
@pytest.mark.parametrize("transform", [hessian, lambda f: jacfwd(jacfwd(f)), lambda f: jacrev(jacfwd(f))])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.Hardtanh])
def test_zero_curvature_gives_zeros_and_nones_to_eagers_weights(activation, transform):
    net, x = nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 4), activation(), nn.Linear(4, 1)), points(6, 3)

    def loss(x):
        return vmap(transform(_scalar(net)))(x).sum() + net[0](x).mean()

    def reached(fn):
        return [each is not None for each in torch.autograd.grad(fn(x), list(net.parameters()), allow_unused=True)]

    net, step = net.to(x), always_compiled(loss)
    assert [reached(step) for _ in range(3)] == [reached(loss)] * 3


ZERO_SLOPES = {
    "no activation": lambda net: lambda x: net[4](net[2](net[:2](x))),
    "scaled": lambda net: lambda x: net(x) * 2,
    "hard boundary": lambda net: lambda x: x[:2] * net[4](net[0](x)),
    "beside its input": lambda net: lambda x: torch.cat([net(x) / 3, x[:1]]),
    "layer norm": lambda net: lambda x: net[2:](nn.functional.layer_norm(net[0](x), (4,))),
}


@pytest.mark.parametrize("transform", [jacfwd, hessian, lambda f: jacrev(jacfwd(f))])
@pytest.mark.parametrize("name", ZERO_SLOPES)
def test_forward_mode_ad_reaches_eagers_weights(name, transform):
    net, before, x = mlp(3, 4, 4, 2), mlp(3, 3), points(6, 3)
    leaves = [*net.parameters(), *before.parameters(), x]

    def loss(x):
        return vmap(transform(ZERO_SLOPES[name](net)))(before(x)).square().sum()

    step, expected = always_compiled(loss), torch.autograd.grad(loss(x), leaves, allow_unused=True)
    for _ in range(3):
        found = torch.autograd.grad(step(x), leaves, allow_unused=True)
        assert [each is None for each in found] == [each is None for each in expected]
        assert_close(*([each + 0 for each in side if each is not None] for side in (found, expected)))


def test_a_line_that_needs_forward_mode_ad_says_so_at_every_call_and_only_for_its_own_step():
    net, x = mlp(3, 4, 4, 2), points(6, 3)

    def step_of(derivative):
        return always_compiled(lambda x: vmap(derivative)(x).square().sum())

    scaled, plain = step_of(jacfwd(lambda x: 3 * net(x))), step_of(jacfwd(net))
    for _ in range(4):
        scaled(x).backward()
        assert "Write it with `jacrev`" in "".join(scaled.gs_report.refused)
    plain(x).backward()
    assert plain.gs_report.flops > 0 and "jacrev" not in "".join(plain.gs_report.refused)


@pytest.mark.parametrize(
    "features",
    [
        lambda x: torch.cat([x.sin(), x[:1]]),
        lambda x: torch.hstack((x[:1], x.cos())),
        lambda x: torch.concat([x[None], x.new_ones(1, 1)], dim=-1)[0],
        lambda x: torch.cat([torch.ones(1, dtype=torch.float64), x], 0),
    ],
)
def test_joined_features_get_one_program_for_all_sizes(features):
    net = mlp(4, 4, 1)

    def loss(x):
        return vmap(hessian(lambda x: net(features(x))[0]))(x).diagonal(0, 1, 2).sum(1).square().mean()

    programs = programs_for(gs.compile(loss), loss, [(points(n, 3),) for n in (9, 12, 20, 7, 31)], [*net.parameters()])
    assert len(set(programs[1:])) == 1


def test_a_function_that_also_closes_over_the_sample_takes_that_as_a_constant():
    net = mlp(3, 4, 1)
    fn = vmap(jacrev(lambda x: grad(lambda y: net(y * x)[0])(x)))
    compared(fn, [points(6, 3)], net.parameters())


def test_gradients_by_weights_are_still_those_of_each_sample():
    net, x = mlp(3, 4, 1), points(6, 3).detach()
    each = vmap(grad(lambda weights, x: functional_call(net, weights, x)[0]), (None, 0))
    step, weights = gs.compile(each), {name: weight.detach() for name, weight in net.named_parameters()}
    for _ in range(3):
        assert_close(step(weights, x), each(weights, x))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_results_have_no_history_where_eagers_have_none(is_frozen):
    net, x = mlp(3, 4, 1).requires_grad_(not is_frozen), points(6, 3).detach()
    fn = vmap(lambda x: (grad_and_value(_scalar(net))(x), hessian(_scalar(net))(x)))
    step = always_compiled(fn)
    for _ in range(3):
        with torch.set_grad_enabled(is_frozen):
            found, expected = step(x), fn(x)
        assert_close(found, expected)
        assert not any(tensor.requires_grad for tensor in tensors_in([found, expected]))


def test_a_jacobian_too_large_for_a_gradient_for_each_row_is_pytorchs_own():
    net, x = mlp(3, 4, 300), points(6, 3)

    def fn(x):
        return vmap(jacrev(lambda x: net(x).mul_(2)))(x * 2)

    step, leaves = gs.compile(fn), [*net.parameters(), x]
    for _ in range(3):
        assert_same_at_every_order(step(x), leaves, fn(x), leaves)
    assert "needs `torch.func` itself" in " ".join(step.gs_report.refused)


@pytest.mark.parametrize("transform", [grad, jacrev, hessian])
def test_a_transform_outside_vmap_runs_in_its_place(transform):
    net, x = mlp(3, 4, 1), points(3)

    def fn(x):
        return transform(_scalar(net))(x * 2) * x

    step, leaves = gs.compile(fn), [*net.parameters(), x]
    for _ in range(3):
        assert_same_at_every_order(step(x), leaves, fn(x), leaves)


def test_a_wrong_result_raises_pytorchs_error():
    with pytest.raises(RuntimeError, match="to return a scalar Tensor"):
        gs.compile(vmap(grad(torch.sin)))(points(6, 3))
