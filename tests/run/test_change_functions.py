"""A rerun keeps the values that its change functions gave, whatever their variables hold later."""

import types

import numpy as np
import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.page.tabs import views_of
from graphsurgeon._show.page.values import summary
from tests.oracle import assert_close


@pytest.fixture
def traced():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3)), torch.randn(4, 3)
    return model, x, gs.trace(model, x)


def after_backward(run):
    run.output.sum().backward()
    return run.rerun({}).output


# Each makes the value at "0" again, or the output.
REMADE = {
    "overwritten value": lambda run: run["0"].relu() @ run["2.weight"].T + run["2.bias"],
    "freed history": after_backward,
    "sweep": lambda run: run.sweep([{"2": torch.clone}])[0],
}


@pytest.mark.parametrize("how", REMADE)
def test_a_loop_variable_keeps_its_value(traced, how):
    model, x, run = traced
    reruns = [run.rerun({"0": lambda h: h * scale}) for scale in (2, 3)]  # noqa: B023
    assert_close(REMADE[how](reruns[0]), model[1:](model[0](x) * 2), 1e-6)


def test_a_global_keeps_its_value(traced):
    model, x, run = traced
    namespace = {"scale": 2}
    rerun = run.rerun({"0": eval("lambda h: h * scale", namespace)})
    namespace["scale"] = 3
    assert_close(rerun["0"], model[0](x) * 2, 1e-6)


@pytest.mark.parametrize("how", REMADE)
def test_a_generator_draws_the_same_and_does_not_move(traced, how):
    generator = torch.Generator().manual_seed(0)
    rerun = traced[2].rerun({"0": lambda h: h + torch.randn(h.shape, generator=generator)})
    expected, state = rerun.output.clone(), generator.get_state()
    assert_close([REMADE[how](rerun), generator.get_state()], [expected, state], 1e-6)


@pytest.mark.parametrize("ask", [*REMADE.values(), gs.find_nonfinite, gs.profile])
def test_a_function_that_gives_another_result_makes_the_run_stale(traced, ask):
    settings = types.SimpleNamespace(scale=torch.nan)
    rerun = traced[2].rerun({"0": lambda h: h * settings.scale})
    settings.scale = 3
    with pytest.raises(gs.GraphSurgeonError, match=r"stale: its function for `0` .* test_change_functions.py:\d+"):
        ask(rerun)


def test_a_refilled_result_makes_the_run_stale(traced):
    buffer = torch.ones(4, 3)
    rerun = traced[2].rerun({"0": lambda _: buffer[:]})
    buffer.add_(1)
    with pytest.raises(gs.GraphSurgeonError, match="stale"):
        rerun["0"]


def test_one_function_hands_a_value_to_another(traced):
    model, x, run = traced
    kept = None

    def keep(h):
        nonlocal kept
        kept = h.clone()

    rerun = run.rerun({"0": keep, "2": lambda h: h + kept}).rerun({0: x + 1})
    assert_close(rerun.output, model(x + 1) + model[0](x + 1), 1e-6)


@pytest.mark.parametrize("grad", [False, True])
def test_a_page_shows_the_runs_own_values_and_calls_no_function(traced, grad):
    (model, x, _), generator, calls = traced, np.random.default_rng(0), []
    shift = torch.ones(3, requires_grad=True)

    def noisy(h):
        calls.append(h)
        return h * generator.uniform(1, 9) + shift

    with torch.set_grad_enabled(grad):
        rerun = gs.trace(model, x).rerun({"0": noisy})
    forward, *backward = views_of(rerun, {"shift": shift, **dict(model.named_parameters())}, None)
    assert forward.facts["output"]["Values"] == summary(rerun.output) and len(calls) == 1
    assert len(backward) == grad
    for view in backward:
        (change,) = (item for item in view.sketch.items if item.title == "ChangeBackward")
        titles = {item.key: item.title for item in view.sketch.items}
        assert {titles[a] for a, b in view.sketch.edges if b == change.key} == {"AddmmBackward0", "shift"}


def test_a_page_has_no_values_that_a_later_call_of_the_function_would_change(traced):
    _, x, run = traced
    settings = types.SimpleNamespace(scale=2)
    rerun = run.rerun({"2": lambda h: h * settings.scale}).rerun({0: x + 1})
    assert views_of(rerun, None, None)[0].facts["output"]["Values"] == summary(rerun.output)
    settings.scale = 3
    with pytest.warns(UserWarning, match="no values.*stale"):
        (forward,) = views_of(rerun, None, None)
    assert not forward.facts["output"]["Values"]
