"""`compile` on the awkward models and on generated programs, against eager PyTorch."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import graphsurgeon as gs
from graphsurgeon._train.compile.runners import Runner
from tests import programs
from tests.compile.twins import always_compiled, assert_same_gradients, first_order, flat_backward
from tests.on_zoo import assert_twins_agree, flip_mode, new_attribute, other_input
from tests.oracle import assert_close, assert_same_at_every_order, tensors_in
from tests.programs import Setup
from tests.searches import share_of
from tests.zoo import IN_PARTS, build, every_case, random_state


def twice(fn):
    return lambda *args, **kwargs: (fn(*args, **kwargs), fn(*args, **kwargs))


@pytest.mark.parametrize(
    "repeat", [lambda fn: fn, pytest.param(twice, marks=pytest.mark.search)], ids=["once", "twice"]
)
@every_case
def test_a_compiled_model_follows_its_twin(name, repeat):
    if repeat is twice and name.endswith("cached"):
        pytest.skip("a second call would need a longer mask")
    case, twin = build(name), build(name)
    case.fn, twin.fn = always_compiled(repeat(case.fn)), repeat(twin.fn)
    if name in IN_PARTS:
        for _ in range(3):
            assert_twins_agree(case.call(), case, twin.call(), twin)
        return
    fresh = copy.deepcopy((case.args[1:], case.kwargs)) if name.endswith("cached") else None
    events = [lambda case: None, other_input, flip_mode, new_attribute]
    for event in events[:2] if name.startswith("resnet") else events:
        for each in (case, twin):
            if fresh is not None:
                rest, each.kwargs = copy.deepcopy(fresh)
                each.args = (each.args[0], *rest)
            event(each)
        with mock.patch.object(Runner, "__call__", autospec=True, side_effect=Runner.__call__) as runs:
            found, state = case.call(), random_state()
        expected = twin.call()
        assert [call.args[0].module for call in runs.call_args_list][-1:] == [case.fn.gs_report.graphs[0]]
        assert torch.equal(state, random_state())
        assert_close(*([list(c.model.buffers()), tensors_in((c.args, c.kwargs))] for c in (case, twin)), case.tolerance)
        with flat_backward():
            pairs = ((found, case), (expected, twin))
            assert_same_gradients(*(first_order(o, c.leaves(), retain_graph=True) for o, c in pairs), case.tolerance)
        if name == "transformer_encoder" and event is flip_mode:
            case.order = 1  # In eval mode its attention kernel has no second derivative.
        assert_twins_agree(found, case, expected, twin)


@pytest.mark.search
@settings(max_examples=share_of(300))
@given(programs.training_steps, st.booleans(), st.sets(st.integers(0, 2), min_size=1))
def test_generated_programs_equal_eager(steps, repeat, used):
    steps = [(name, first + shift, second) for name, first, second in steps for shift in range(1 + repeat)][:12]
    twin, setup = Setup.of(steps), Setup.of(steps)
    module = always_compiled(setup.program)
    for _ in range(2):
        expected = twin.eager_output()
        state = random_state()
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* writes to ", gs.FallbackWarning)
            found = module(setup.x, setup.y)
        assert_close([setup.program.state, setup.y, random_state()], [twin.program.state, twin.y, state])
        with flat_backward():
            pairs = ((found, setup), (expected, twin))
            assert_same_gradients(*(first_order([o[i] for i in used], s.leaves, retain_graph=True) for o, s in pairs))
        assert_same_at_every_order(found, setup.leaves, expected, twin.leaves)
        assume(not (twin.program.state.requires_grad or twin.y.requires_grad))
