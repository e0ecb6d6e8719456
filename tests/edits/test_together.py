"""Several edits in one call, edits that close over weights, and edits that are refused."""

import copy
import pickle

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close

both_ways = pytest.mark.parametrize("way", [gs.apply, gs.rewrite])


def nested():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 4), nn.ReLU())


def rebuilt(block):
    return nn.Sequential(*block, nn.Sigmoid())


@both_ways
@pytest.mark.parametrize("order", [1, -1])
def test_an_edit_holds_inside_a_block_that_a_factory_rebuilds(way, order):
    model, x = nested(), torch.randn(3, 4)
    expected = model[1](model[0][0](x).tanh().sigmoid()).tanh()
    assert_close(way(model, *[gs.replace(nn.ReLU, nn.Tanh()), gs.wrap("0", rebuilt)][::order])(x), expected)


@both_ways
def test_an_edit_goes_around_one_that_a_factory_has_moved(way):
    model, x = nested(), torch.randn(3, 4)
    expected = model[1](model[0][0](x).tanh().sin().sigmoid()).tanh()
    edits = gs.replace(nn.ReLU, nn.Tanh()), gs.wrap("0", rebuilt), gs.insert_after("0.1", torch.sin)
    assert_close(way(model, *edits)(x), expected)


@pytest.mark.parametrize(
    "edits",
    [
        (gs.wrap("0", copy.deepcopy), gs.replace(nn.ReLU, nn.Tanh())),
        (gs.replace(gs.op("relu", within="0.1"), torch.tanh), gs.wrap("0", copy.deepcopy)),
        (gs.insert_after("0.1#0", torch.tanh), gs.wrap("0", rebuilt)),
    ],
)
def test_an_edit_that_a_factory_would_lose_is_refused(edits):
    model, x = nested(), torch.randn(3, 4)
    with pytest.raises(gs.GraphSurgeonError, match="the factory that wraps `0` has rebuilt it"):
        gs.apply(model, *edits)
    assert_close(model(x), nested()(x), 0)


def test_a_rewrite_refuses_an_edit_of_what_a_factory_has_copied():
    with pytest.raises(gs.GraphSurgeonError, match="the factory that wraps `0` has rebuilt it"):
        gs.rewrite(nested(), gs.replace(nn.ReLU, nn.Tanh()), gs.wrap("0", copy.deepcopy))


def scaled(way, site, own):
    model, x = nested(), torch.randn(3, 4)
    gain = model[1].bias if own else nn.Parameter(torch.randn(4))
    return way(model, gs.insert_after(site, lambda h: h * gain)), x


@both_ways
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("site", ["0", gs.op("relu", within="0.1")])
def test_a_closure_uses_the_weights_that_are_loaded(way, site, own):
    (model, x), twin = scaled(way, site, own), scaled(way, site, own)[0]
    state = {key: value * 2 + 1 for key, value in model.state_dict().items()}
    twin.load_state_dict(state)
    assert_close(torch.func.functional_call(copy.deepcopy(model), state, x, tie_weights=False), twin(x))
    model.load_state_dict(state, assign=True)
    assert_close(torch.compile(model, backend="eager")(x), twin(x))
    assert_close([model(x), copy.deepcopy(model)(x), pickle.loads(pickle.dumps(model))(x)], [twin(x)] * 3)
    for each in (model, twin):
        each(x).sum().backward()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, twin)))


@pytest.mark.parametrize(("site", "key"), [("0", "0.1.gain"), (gs.op("relu", within="0.1"), "0.1.gs_edits.0_gain")])
def test_a_checkpoint_may_have_the_models_own_weight_under_the_closure_too(site, key):
    model, x = scaled(gs.apply, site, own=True)
    expected = model(x)
    model.load_state_dict({**model.state_dict(), key: model[1].bias})
    assert_close(model(x), expected, 0)


@both_ways
def test_a_refused_factory_leaves_no_mark(way):
    def factory(layer):
        if layer is model[1]:
            return None
        layer.requires_grad_(False).eval().register_forward_hook(lambda _, __, h: -h)
        layer.bias.data.zero_()
        nn.utils.parametrizations.weight_norm(layer.double())
        return nn.Sequential(layer, nn.Linear(4, 4))

    model, twin, x = nested(), nested(), torch.randn(3, 4)
    pending, random = model(x), torch.get_rng_state()
    with pytest.raises(gs.GraphSurgeonError, match="The factory for `1` returned None"):
        way(model, gs.replace(nn.ReLU, nn.Tanh()), gs.wrap(nn.Linear, factory))
    assert torch.equal(torch.get_rng_state(), random) and type(model[0][0]) is nn.Linear
    assert all(p.requires_grad for p in model.parameters()) and all(m.training for m in model.modules())
    assert_close([model(x), pending, model.state_dict()], [twin(x), twin(x), twin.state_dict()], 0)


@both_ways
def test_a_factorys_weights_train_after_inference_mode(way):
    model, made = nested(), []
    edit = gs.insert_after("0", each=lambda: made.append(nn.Linear(4, 4)) or made[0])
    with torch.inference_mode():
        model = way(model, edit)
    model(torch.randn(3, 4)).sum().backward()
    assert made[0].weight.grad is not None


class Paired(nn.Module):
    def forward(self, x, extra=False):
        outputs = (x.sin(),)
        if extra:
            outputs += (x,)
        return outputs


@both_ways
def test_a_module_that_gathers_a_tuple_is_not_removed(way):
    with pytest.raises(gs.GraphSurgeonError, match="`0`, which returns a tuple"):
        way(nn.Sequential(Paired()), gs.remove("0"))
