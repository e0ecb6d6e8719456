"""Edits inside layers that may skip their children, beside the path on which they call them."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close, kernels_run_by

both_ways = pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
PADDING = torch.tensor([[False] * 4, [False, False, True, True]])


class Doubled(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, *args, **kwargs):
        return _first(lambda h: 2 * h, self.base(*args, **kwargs))


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _as_subclass(layer):
    new = DoubledLinear(layer.in_features, layer.out_features)
    new.weight, new.bias = layer.weight, layer.bias
    return new


def _first(function, value):
    return (function(value[0]), *value[1:]) if isinstance(value, tuple) else function(value)


def double(value):
    return _first(lambda h: 2 * h, value)


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation=nn.ReLU(), batch_first=True)
    return nn.TransformerEncoder(layer, 2).eval()


# Each has an edit, and the module whose output a hook doubles to the same effect.
EDITS = {
    "activation": (gs.replace("layers.0.activation", lambda h: 2 * h.relu()), "layers.0.activation"),
    "dropout": (gs.replace("layers.1.dropout1", double), "layers.1.dropout1"),
    "after": (gs.insert_after("layers.0.linear1", double), "layers.0.linear1"),
    "subclass": (gs.wrap("layers.1.linear2", _as_subclass), "layers.1.linear2"),
    "norm": (gs.wrap("layers.0.norm1", Doubled), "layers.0.norm1"),
    "attention": (gs.wrap("layers.0.self_attn", Doubled), "layers.0.self_attn"),
    "after attention": (gs.insert_after("layers.0.self_attn", double), "layers.0.self_attn"),
    "part": (gs.insert_after("layers.1.self_attn[0]", double), "layers.1.self_attn"),
    "input": (gs.insert_after(gs.input_of("layers.0.linear2"), double), "layers.0.dropout"),
    "op": (gs.insert_after(gs.op("linear", within="layers.0.linear1"), double), "layers.0.linear1"),
    "one call": (gs.insert_after("layers.0.linear1#0", double), "layers.0.linear1"),
    "layer": (gs.wrap("layers.0", Doubled), "layers.0"),
    "after layer": (gs.insert_after("layers.0", double), "layers.0"),
}


@both_ways
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_runs_in_every_mode(way, name):
    (edit, path), twin, x = EDITS[name], encoder(), torch.randn(2, 4, 8)
    twin.get_submodule(path).register_forward_hook(lambda _, __, h: double(h))
    edited = way(encoder(), edit)
    for mask in (None, PADDING):
        expected = twin(x, src_key_padding_mask=mask)
        for model in (edited, pickle.loads(pickle.dumps(edited))):
            for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
                with mode():
                    assert_close(model(x, src_key_padding_mask=mask), expected, 1e-5)


@both_ways
@pytest.mark.parametrize("path", ["layers.0", "layers.0.norm1", "layers.1.activation"])
def test_a_removed_part_stays_removed(way, path):
    twin, x = encoder(), torch.randn(2, 4, 8)
    twin.get_submodule(path).register_forward_hook(lambda _, args, __: args[0])
    expected = twin(x, src_key_padding_mask=PADDING)
    with torch.no_grad():
        assert_close(way(encoder(), gs.remove(path))(x, src_key_padding_mask=PADDING), expected, 1e-5)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = encoder(), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x, src_key_padding_mask=PADDING).mean(1))


@both_ways
@pytest.mark.parametrize("site", ["head", "head#0", gs.op("linear", within="head")])
@torch.no_grad()
def test_an_edit_elsewhere_leaves_the_fused_path_and_its_padding(way, site):
    model, x = Pooled().eval(), torch.randn(2, 4, 8)
    expected, edited = 2 * model(x), way(model, gs.insert_after(site, double))
    assert_close(edited(x), expected, 1e-6)


@both_ways
@pytest.mark.parametrize(
    "edit",
    [
        gs.insert_after("layers.0.self_attn.out_proj", double),
        gs.wrap(nn.Linear, _as_subclass),
        gs.insert_after(gs.input_of(nn.Linear), double),
        gs.insert_after(gs.op("linear", within=nn.Linear), double),
    ],
)
def test_a_projection_that_attention_never_calls_is_refused(way, edit):
    model, x = encoder(), torch.randn(2, 4, 8)
    with pytest.raises(gs.GraphSurgeonError, match="uses its weights without calling it"):
        way(model, edit)(x)
    assert_close(model(x), encoder()(x), 0)
    with torch.no_grad():
        assert kernels_run_by(lambda: model(x))["_transformer_encoder_layer_fwd"] == 2


class Shortcut(nn.Module):
    """Like a state-space layer, it has a path of its own for a single step."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype)) if len(x) > 1 else self._step(x)

    def _step(self, x):
        return F.linear(x, self.layer.weight, self.layer.bias)


@both_ways
@pytest.mark.parametrize(
    "edit",
    [
        gs.wrap("0.layer", _as_subclass),
        gs.wrap("0.layer", lambda layer: _showing_weights(Doubled(layer))),
        gs.insert_after("0.layer#0", double),
        gs.insert_after(gs.op("linear", within="0.layer"), double),
    ],
)
def test_a_parent_that_uses_a_childs_weights_on_a_later_path_raises_there(way, edit):
    model, x = nn.Sequential(Shortcut()), torch.randn(2, 4)
    expected, edited = 2 * model(x), way(model, edit)
    assert_close([edited(x), copy.deepcopy(edited)(x)], [expected] * 2, 1e-6)
    with pytest.raises(gs.GraphSurgeonError, match=r"0\.layer.*uses its weights without calling it"):
        edited(x[:1])


def _showing_weights(wrapper):
    wrapper.weight, wrapper.bias = wrapper.base.weight, wrapper.base.bias
    return wrapper


def test_a_parent_that_misses_a_weight_is_told_so():
    with pytest.raises(gs.GraphSurgeonError, match=r"`layer`: its parent reads its `weight`"):
        gs.apply(Shortcut(), gs.remove("layer"))(torch.randn(2, 4))


def test_a_watched_parent_still_compiles_whole():
    model, x = Shortcut(), torch.randn(2, 4)
    expected = 2 * model(x)
    gs.apply(model, gs.wrap("layer", _as_subclass))
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected, 1e-6)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.ReLU(), nn.ReLU()

    def forward(self, x):
        return self.first(x) + self.second.forward(x)


def test_a_parent_that_calls_forward_directly():
    x, edit = torch.randn(3), gs.replace(nn.ReLU, nn.Tanh())
    with pytest.raises(gs.GraphSurgeonError, match=r"`second`.*its `forward` directly.*gs.apply"):
        gs.rewrite(Direct(), edit)(x)
    assert_close(gs.apply(Direct(), edit)(x), 2 * x.tanh())


class Listed(nn.Module):
    def __init__(self, refer):
        super().__init__()
        self.act = nn.ReLU()
        self.steps = refer(self.act)

    def forward(self, x):
        return self.steps[0](x) if isinstance(self.steps, (list, tuple, dict)) else self.steps(x)


@pytest.mark.parametrize("refer", [lambda m: [m], lambda m: (m,), lambda m: {0: m}, lambda m: m.forward])
def test_a_second_reference_to_a_child_gets_the_new_one(refer):
    x = torch.randn(3)
    assert_close(gs.apply(Listed(refer), gs.replace("act", nn.Tanh()))(x), x.tanh())


HOLDERS = {
    "closure": lambda m: lambda x: m(x),
    "default": lambda m: lambda x, m=m: m(x),
    "global": lambda m: eval("lambda x: m(x)", {"m": m}),
    "list": lambda m: functools.partial(lambda steps, x: steps[0](x), [m]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_function_that_holds_the_child_is_refused(name):
    model = Listed(HOLDERS[name])
    with pytest.raises(gs.GraphSurgeonError, match="the function `steps` holds it"):
        gs.apply(model, gs.replace("act", nn.Tanh()))
    assert type(model.act) is nn.ReLU
    x = torch.randn(3)
    assert_close(gs.rewrite(model, gs.replace("act", nn.Tanh()))(x), x.tanh())
