"""Parameters and buffers as sites, against `functional_call`."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import graphsurgeon as gs
from tests import zoo
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by


@pytest.fixture
def traced():
    model, x = zoo.mlp(4, 4, 4, 4).double(), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    return model, x, gs.trace(model, x), torch.randn(4, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("by_path", [False, True])
def test_a_new_weight_is_exact_at_every_order(traced, by_path):
    model, x, run, w = traced
    site, leaves = "2.weight" if by_path else model[2].weight, [x, w, *model.parameters()]
    new = run.rerun({site: w}, verify=True)
    assert_same_at_every_order(new.output, leaves, functional_call(model, {"2.weight": w}, x), leaves)
    assert new.report.fallback is None and costly_kernels_run_by(lambda: run.rerun({site: w})) == 2
    assert run[site] is model[2].weight and new[site] is w
    assert_close([new.graph.fx(x), run.graph.fx(x)], [new.output, model(x)])
    assert_close(new.sweep([{0: -x}]), [functional_call(model, {"2.weight": w}, -x)])


def test_equal_values_are_spliced(traced):
    model, x, run, _ = traced
    w = model[2].weight.detach().clone().requires_grad_()
    new, leaves = run.rerun({"2.weight": w}), [w, *model.parameters()]
    assert_same_at_every_order(new.output, leaves, functional_call(model, {"2.weight": w}, x), leaves)
    assert new.report.flops == 0


def test_functions_stack_and_outlive_a_backward(traced):
    model, x, run, _ = traced
    new = run.rerun({"*.bias": lambda b: b.zero_(), "0.weight": torch.sin}).rerun({model[0].weight: torch.exp})
    for other in (x * 2, x * 3):
        other, w = other.detach(), model[0].weight
        given = {f"{i}.bias": torch.zeros_like(model[i].bias) for i in (0, 2, 4)} | {"0.weight": w.sin().exp()}
        found, expected = new.rerun({0: other}).output, functional_call(model, given, other)
        assert_close(torch.autograd.grad(found.sum(), w), torch.autograd.grad(expected.sum(), w))
    assert model[0].bias.all()


@pytest.mark.parametrize("differentiable", [False, True])
def test_a_sweep_of_ablations(traced, differentiable):
    model, x, run, w = traced
    weights = [w.index_fill(0, torch.tensor(unit), 0) for unit in range(4)]
    swept = run.sweep([{"0.weight": each} for each in weights], of="2", differentiable=differentiable)
    assert_close(swept, [functional_call(model[:3], {"0.weight": each}, x) for each in weights])
    assert swept.flops == 4 * run.report.flops * 2 / 3 and swept[0].requires_grad == differentiable


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
def test_a_buffer(training):
    model, x, mean = nn.Sequential(nn.BatchNorm1d(3)).train(training), torch.randn(4, 3), torch.ones(3)
    twin = copy.deepcopy(model)
    run, after = gs.trace(model, x), model[0].running_mean.clone()
    new = run.rerun({model[0].running_mean: mean})
    assert_close(new.output, functional_call(twin, {"0.running_mean": mean.clone()}, x), 1e-6)
    assert (new.report.fallback is not None) == training
    assert_close([run["0.running_mean"], new["0.running_mean"]], [torch.zeros(3), torch.ones(3)])
    assert_close([mean, model[0].running_mean], [torch.ones(3), after])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(3, 3) for _ in range(3))
        self.b.weight = self.a.weight

    def forward(self, x):
        h = self.a(x)
        return self.b(h) if h.sum() < 20 else self.c(self.b(h).tanh())


def test_tied_weights_through_fallbacks():
    model, x, w = Tied(), torch.ones(2, 3), torch.full((3, 3), 5.0, requires_grad=True)
    run, own, leaves = gs.trace(model, x), model.a.weight, [w, *model.parameters()]

    def check(new, given):
        assert_same_at_every_order(new.output, leaves, functional_call(model, given, x), leaves, tolerance=1e-5)
        assert model.b.weight is own

    check(run.rerun({"b.weight": w / 50}), {"a.weight": w / 50})
    with pytest.warns(gs.FallbackWarning):
        new = run.rerun({"b.weight": w})
    check(new, {"a.weight": w})
    new = new.rerun({own: lambda v: v * 2, model.c.bias: torch.cos})
    check(new, {"a.weight": w * 2, "c.bias": model.c.bias.cos()})
    with pytest.warns(gs.FallbackWarning):
        check(new.rerun({own: lambda v: v / 100}), {"a.weight": w / 50})


def test_another_shape_and_other_strides():
    model, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
    run, w = gs.trace(lambda x: model(x).sum() / len(model.weight), x), torch.randn(3, 5).T
    assert_close(run.rerun({model.weight: w[:2]}).output, (x @ w[:2].T).sum() / 2, 1e-6)
    with pytest.warns(gs.FallbackWarning, match="another shape"):
        assert_close(run.rerun({model.weight: w}).output, (x @ w.T).sum() / 5, 1e-6)


def test_a_weight_that_a_custom_function_does_not_receive():
    model, x = nn.Linear(3, 3), torch.ones(3)
    bias = model.bias

    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x @ model.weight + bias

    run = gs.trace(lambda x: Hidden.apply(model(x)), x)
    with pytest.warns(gs.FallbackWarning, match="without receiving"):
        assert_close(run.rerun({model.weight: torch.eye(3)}).output, x + 2 * bias, 1e-6)
    with pytest.raises(gs.GraphSurgeonError, match=r"test_weights\.py.*out of the recorder's sight"):
        run.rerun({bias: torch.zeros(3)})
    assert model.bias is bias


def test_a_recurrent_weight_in_both_paths():
    model, x, w = nn.LSTM(3, 2), torch.randn(4, 1, 3), torch.randn(8, 2)
    before, expected = model(x), functional_call(model, {"weight_hh_l0": w}, x)
    assert_close(gs.trace(model, x).rerun({"weight_hh_l0": w}, verify=True).output, expected, 1e-6)
    assert_close(model(x), before)


def test_keep_staleness_and_bad_changes(traced):
    model, x, run, w = traced
    kept = gs.trace(model, x, keep=[model[4].weight])
    assert_close(kept.rerun({"4.weight": w}).output, functional_call(model, {"4.weight": w}, x))
    assert costly_kernels_run_by(lambda: kept.rerun({"4.weight": w})) == 1
    new = run.rerun({"0.weight": torch.sin})
    new["0.weight"].detach().zero_()
    for action, message in (
        (lambda: kept.rerun({"0.weight": w}), "keeps only `4.weight`"),
        (lambda: new.rerun({}), "`0.weight` was written"),
        (lambda: run.rerun({"0.weight": w.float()}), "Convert it"),
        (lambda: run["*.weight"], "matches 3 values"),
        (lambda: run.sweep([], of="0.weight"), "not a site here"),
        (lambda: gs.trace(Tied(), torch.zeros(3))["c.bias"], "not seen in use"),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            action()


@zoo.every_case
@pytest.mark.filterwarnings("ignore")
def test_the_zoo_equals_a_full_call(name):
    case = zoo.build(name)
    with case.mode():
        run = gs.trace(case.fn, case.args, case.kwargs)
    for weight in list(case.model.parameters())[:1]:
        twin = zoo.build(name)
        with torch.no_grad():
            next(twin.model.parameters()).mul_(0.5)
        with twin.mode():
            expected = twin.fn(*twin.args, **twin.kwargs)
        assert_close(run.rerun({weight: lambda w: w * 0.5}).output, expected, max(case.tolerance, 1e-6))


def test_a_branch_on_a_weights_flag_follows_the_new_weight():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    run, w = gs.trace(lambda x: layer(x) * (2 if layer.weight.requires_grad else 3), x), torch.ones(2, 2)
    with pytest.warns(gs.FallbackWarning, match="reads `requires_grad`"):
        assert_close(run.rerun({layer.weight: w}).output, (w @ x + layer.bias) * 3, 1e-6)
    assert_close(run.rerun({layer.weight: w.requires_grad_()}).output, (w @ x + layer.bias) * 2, 1e-6)
