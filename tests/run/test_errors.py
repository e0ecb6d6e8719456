"""Bad input, and runs that have gone stale."""

import copy
import pickle

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close
from tests.zoo import mlp


def raises(match):
    return pytest.raises(gs.GraphSurgeonError, match=match)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.zeros(2, 4, dtype=torch.float64), r"`0`: it is torch.float32, and the change is torch.float64"),
        (torch.zeros(2, 4, device="meta"), r"it is cpu, and the change is meta"),
        ((torch.zeros(2, 4),), "it is a tensor, and the change gives a tuple of 1"),
        (3.0, "the change gives a value of type float"),
        (None, "the change gives None"),
        (lambda module, args, output: output, "must take one argument"),
        (lambda h: h.double(), "float64"),
        (lambda h: {"h": h}, "a dict with 'h'"),
        (torch.zeros(2, 5), r"had shape \(2, 4\), and the change has \(2, 5\)"),
    ],
)
def test_a_wrong_change_raises_and_leaves_the_model_alone(change, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.BatchNorm1d(4))
    run = gs.trace(model, torch.randn(2, 4))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with raises(message):
        run.rerun({"0": change})
    assert_close(model.state_dict(), state, 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(run.rerun({}).output, run.output, 0)


def test_an_error_in_a_change_function_passes_through():
    with pytest.raises(ZeroDivisionError):
        gs.trace(mlp(4, 4), torch.randn(2, 4)).rerun({"0": lambda h: 1 / 0})


def test_arguments_of_the_wrong_kind():
    with raises("tuple of arguments"):
        gs.trace(torch.sin, {"input": torch.ones(1)})
    with raises("module or a function"):
        gs.trace(torch.ones(1), ())
    with raises("dict from sites"):
        gs.trace(torch.sin, torch.ones(1)).rerun(torch.ones(1))


def test_an_unknown_site_in_keep_undoes_the_call():
    model = nn.Sequential(nn.BatchNorm1d(4))
    with raises("no site `1`"):
        gs.trace(model, torch.randn(3, 4), keep=["1"])
    assert_close(model.state_dict(), nn.BatchNorm1d(4).state_dict(), 0)


def step(model, **options):
    model(torch.randn(2, 4)).sum().backward()
    torch.optim.Adam(model.parameters(), **options).step()


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (lambda model, x: model[2].bias.detach().add_(1), "`2.bias` was written"),
        (lambda model, x: x.mul_(2), "the input `input` was written"),
        (lambda model, x: step(model), "`0.weight` was stepped"),
        (lambda model, x: step(model, fused=True), "`0.weight` was stepped"),
        (lambda model, x: setattr(model[0], "weight", nn.Parameter(torch.ones(4, 4))), "`0.weight` was replaced"),
        (lambda model, x: model.__setitem__(1, nn.ReLU()), "`1` was replaced"),
        (lambda model, x: model.double(), "`0.weight` was given other data"),
        (lambda model, x: model.load_state_dict(mlp(4, 4, 4).state_dict()), "`0.weight` was written"),
        (lambda model, x: model.requires_grad_(False), "`0.weight` was frozen"),
    ],
)
def test_a_stale_run_names_the_tensor(event, message):
    model, x = mlp(4, 4, 4), torch.randn(2, 4)
    run = gs.trace(model, x)
    child = run.rerun({"1": lambda h: h * 2})
    event(model, x)
    for each in (run, child):
        with raises(f"stale: {message}"):
            each.rerun({})


@pytest.mark.parametrize("earlier", [[], [gs.replace(gs.op("sin"), torch.cos)]])
def test_an_edit_of_an_op_makes_a_run_stale(earlier):
    class Gate(nn.Module):
        def forward(self, x):
            return x.sin().relu()

    model, x = nn.Sequential(nn.Linear(4, 4), Gate()), torch.randn(2, 4)
    run = gs.trace(gs.apply(model, *earlier) if earlier else model, x)
    gs.apply(model, gs.replace(gs.op("relu"), torch.tanh))
    with raises("stale: `.*forward` was replaced"):
        run.rerun({0: x + 1})


def test_another_models_optimizer_makes_nothing_stale():
    run = gs.trace(mlp(4, 4), torch.randn(2, 4))
    step(mlp(4, 4), fused=True)
    assert_close(run.rerun({}).output, run.output)


def test_a_written_change_makes_its_run_stale():
    value = torch.zeros(2, 4)
    child = gs.trace(mlp(4, 4, 4), torch.randn(2, 4)).rerun({"0": value})
    value.add_(1)
    with raises("`0` was written"):
        child.rerun({})
    child = gs.trace(mlp(4, 4, 4), torch.randn(2, 4)).rerun({"0": value})
    replaced = child.rerun({"0": torch.ones(2, 4)})
    value.add_(1)
    assert_close(replaced.rerun({}).output, replaced.output)


@torch.inference_mode()
def test_a_written_inference_tensor_is_noticed():
    run = gs.trace(mlp(4, 4), x := torch.randn(2, 4))
    x.numpy()
    run.rerun({})
    x.add_(1)
    with raises("was written"):
        run.rerun({})


def test_verify_sees_a_variable_that_has_changed():
    scale = 2
    run = gs.trace(lambda x: x * scale, torch.ones(2))
    scale = 3
    with raises(r"`output` differs from a full call's.*variable"):
        run.rerun({}, verify=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: gs.trace(net, x).sweep([], memory_limit="lots"), 'such as "2GB"'),
        (lambda net, x: gs.grad(net, x, wrt=None), "None is not a site"),
        (lambda net, x: gs.per_sample_grads(net, x, params=3), "`params` takes"),
        (lambda net, x: gs.per_sample_grads(net, x, params=[3]), "`params` takes"),
        (lambda net, x: gs.per_sample_grads(net, x, batch_dim=5), "no argument has that dimension"),
        (lambda net, x: pickle.dumps(gs.trace(net, x)), "cannot be pickled"),
    ],
)
def test_an_argument_that_makes_no_sense_is_named(call, message):
    with pytest.raises(gs.GraphSurgeonError, match=message):
        call(nn.Sequential(nn.Linear(2, 1), nn.Flatten(0)), torch.ones(3, 2))


@pytest.mark.parametrize("tolerance", [{"rtol": -1}, {"atol": "1e-3"}], ids=str)
def test_every_function_refuses_the_same_tolerances(tolerance):
    x = torch.ones(2, requires_grad=True)
    run = gs.trace(torch.exp, x)
    for call in (
        lambda: run.rerun({}, **tolerance),
        lambda: gs.compare(run, run, **tolerance),
        lambda: gs.compile(torch.exp, **tolerance),
        lambda: gs.optimize(torch.exp, **tolerance),
        lambda: gs.benchmark(x.exp, x.exp, **tolerance),
        lambda: gs.rewirable(x.exp(), wrt=x)[1](torch.exp, **tolerance),
    ):
        with pytest.raises(gs.GraphSurgeonError, match="needs a number that is not negative"):
            call()
