"""What reaches around a rewritten module: assigned forwards, attributes, methods and owners."""

import copy
import functools
import inspect
import types
from unittest import mock

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close

X = torch.linspace(-1, 1, 8).view(2, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x) + self.body(x)) * getattr(self, "gain", 1)

    def twice(self, x):
        return self(x) + self.forward(x)


def _double(h):
    return 2 * h


def edited(model):
    return gs.rewrite(model, gs.insert_after("body", _double))


KINDS = {
    "rewrite": (edited, 2),
    "two rewrites": (lambda model: edited(edited(model)), 4),
    "optimize": (gs.optimize, 1),
    "optimized rewrite": (lambda model: gs.optimize(edited(model)), 2),
    "checkpoint": (lambda model: gs.checkpoint(edited(model), budget=1.0), 2),
}


@pytest.fixture(params=KINDS)
def pair(request):
    """A rewritten module, and a twin that is edited by hand."""
    make, factor = KINDS[request.param]
    twin = copy.deepcopy(model := Model())
    for parameter in twin.body.parameters():
        parameter.detach().mul_(factor)
    return make(model), twin


def around_the_old(module):
    old = module.forward
    module.forward = lambda x, shift=1: old(x) + shift


def past_the_old(module):
    module.forward = types.MethodType(lambda self, x: self.head(self.body(x)), module)


def around_its_function(module):
    function = getattr(old := module.forward, "__func__", lambda self, x: old(x))
    module.forward = types.MethodType(functools.wraps(function)(lambda self, x: -function(self, x)), module)


def as_a_partial(module):
    module._old_forward = module.forward
    module.forward = functools.partial(lambda self, x: self._old_forward(x).tanh(), module)


ASSIGNMENTS = [around_the_old, past_the_old, around_its_function, as_a_partial]


@pytest.mark.parametrize("second", ASSIGNMENTS[:3])
@pytest.mark.parametrize("first", ASSIGNMENTS)
def test_an_assigned_forward_runs_inside_the_rewrite_once(pair, first, second):
    module, twin = pair
    module(X)
    for assign in (first, second):
        assign(module), assign(twin)
        assert_close([module(X), module.forward(X), module.twice(X)], [twin(X), twin(X), twin.twice(X)], 1e-5)
    module.forward = lambda x, *, new: x
    assert str(inspect.signature(module.forward)) == "(x, *, new)"


@pytest.mark.parametrize("assign", ASSIGNMENTS[:3])
def test_the_original_gets_the_assignment_and_no_edit(assign):
    twin = copy.deepcopy(model := Model())
    assign(edited(model)), assign(twin)
    assert_close(model(X), twin(X), 0)


def test_an_old_forward_keeps_its_meaning_and_can_be_put_back(pair):
    module, twin = pair
    old = module.forward
    past_the_old(module)
    assert_close(old(X), twin(X), 1e-5)
    assert not torch.allclose(module(X), twin(X))
    module.forward = old
    with mock.patch.object(module, "forward", lambda x: x):
        assert module(X) is X
    assert_close(module(X), twin(X), 1e-5)
    around_the_old(module)
    del module.forward
    assert_close(module(X), twin(X), 1e-5)


def test_a_forward_that_takes_itself_off_and_calls_the_module_again():
    module = edited(Model())
    expected, old = module(X), module.forward

    def redirected(x):
        module.forward = old
        return module(x) + 1

    module.forward = redirected
    assert_close([module(X), module(X)], [expected + 1, expected], 0)


def test_a_copy_runs_its_assigned_forward_on_its_own_weights(pair):
    module, twin = pair
    around_its_function(module)
    other = copy.deepcopy(module)
    other.head.bias.detach().add_(1)
    assert_close([module(X), other(X)], [-twin(X), -twin(X) - 1], 1e-5)


def test_accelerate_takes_its_autocast_off_again(pair, request):
    accelerate = pytest.importorskip("accelerate")
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(reset_partial_state=True))
    accelerator, (module, twin) = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), pair
    assert 0 < (accelerator.prepare(module)(X) - twin(X)).abs().max() < 0.1
    assert_close(accelerator.unwrap_model(module, keep_fp32_wrapper=False)(X), twin(X), 1e-5)


def test_new_attributes_and_children_reach_the_original(pair):
    module, twin = pair
    module(X)
    module.gain = 3
    assert_close(module(X), 3 * twin(X), 1e-5)
    del module.gain
    assert_close(module(X), twin(X), 1e-5)
    module.gain = nn.Parameter(torch.tensor(2.0))
    module.extra = nn.Linear(1, 1)
    module.add_module("more", nn.Linear(1, 1))
    assert_close(module(X), 2 * twin(X), 1e-5)
    original = module._gs_original
    assert {"gain", "extra.bias", "more.bias"} <= module.state_dict().keys() & original.state_dict().keys()
    del module.extra
    assert "extra.bias" not in module.state_dict().keys() | original.state_dict().keys()


def test_a_hook_on_the_wrapper_sees_the_calls_that_methods_make(pair):
    for each in pair:
        each.register_forward_hook(lambda module, args, out: out + 1)
    assert_close(*(each.twice(X) for each in pair), 1e-5)


class Holder(Model):
    def __init__(self):
        nn.Module.__init__(self)
        self.fast = gs.optimize(self.twice)
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.scale = nn.Parameter(torch.ones(1))
        self.faster = gs.compile(self.twice)


@pytest.mark.parametrize("nest", [lambda model: model, nn.Sequential])
def test_a_module_that_holds_its_own_rewrite_keeps_its_keys(nest):
    plain, model = Model(), Holder()
    plain.scale = nn.Parameter(torch.ones(1))
    model.fast(X)
    assert list(nest(model).state_dict()) == list(nest(plain).state_dict())
    nest(model).load_state_dict(nest(plain).state_dict())
    assert_close(model.fast(X), plain.twice(X), 1e-6)
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "(0.)?scale". \s*$'):
        nest(model).load_state_dict(nest(Model()).state_dict())
    assert list(nn.Sequential(model.faster).state_dict()) == list(nn.Sequential(plain).state_dict())


def test_a_checkpoint_with_each_key_twice_still_loads():
    state = Holder().state_dict()
    (model := Holder()).load_state_dict({**state, **{f"faster.{key}": value for key, value in state.items()}})
    assert_close(model.state_dict(), state, 0)


def test_a_module_may_hold_the_rewrite_of_a_closure_over_itself():
    model = Model()
    keys, expected = list(model.state_dict()), model.twice(X)
    model.fast = gs.optimize(lambda x: model.twice(x))
    assert list(model.eval().double().float().state_dict()) == keys
    model.load_state_dict(model.state_dict())
    assert_close(model.fast(X), expected, 1e-6)
