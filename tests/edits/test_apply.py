"""`gs.apply`, `gs.remove` and `each=`, beside twins that are edited by hand."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import graphsurgeon as gs
from tests.models import Net, by_hand
from tests.oracle import assert_close, assert_same_at_every_order
from tests.zoo import build, mlp, rand

EDITS = {
    "modules": (gs.replace(nn.ReLU, nn.GELU()), {"inner": F.gelu, "outer": F.gelu}),
    "function": (gs.replace("block.act", lambda h: h.sin()), {"inner": torch.sin, "outer": torch.sin}),
    "op": (gs.replace(gs.op("relu"), F.gelu), {"inner": F.gelu, "outer": F.gelu, "last": F.gelu}),
    "one call": (gs.replace("block.act#1", torch.tanh), {"outer": torch.tanh}),
    "residual": (gs.replace(gs.op("add", within="block"), lambda h, x: h + x / 2), {"join": lambda h, x: h + x / 2}),
    "mark": (gs.insert_after("features", torch.sin), {"last": lambda h: h.relu().sin()}),
    "input": (
        gs.insert_after(gs.input_of("block.act"), torch.neg),
        dict.fromkeys(["inner", "outer"], lambda h: (-h).relu()),
    ),
    "after": (gs.insert_after("block.act", nn.Tanh()), dict.fromkeys(["inner", "outer"], lambda h: h.relu().tanh())),
    "removed": (gs.remove(nn.ReLU), dict.fromkeys(["inner", "outer"], lambda h: h)),
    "removed op": (gs.remove(gs.op("add", within="block")), {"join": lambda h, x: h}),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_model_equals_its_twin_and_survives_copies(name, device):
    (edit, parts), net, x = EDITS[name], Net().to(device), torch.randn(3, 4, device=device, requires_grad=True)
    leaves, expected = [x, *net.parameters()], by_hand(net, x, **parts)
    assert_close(gs.rewrite(net, edit)(x), expected, 1e-6)
    assert gs.apply(net, edit) is net and type(net) is Net and list(net.state_dict()) == list(Net().state_dict())
    assert_same_at_every_order(net(x), leaves, expected, leaves, tolerance=1e-5)
    copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    net.head.bias.detach().add_(1)
    assert_close([each.double()(x.double()).float() for each in copies], [expected] * 2, 1e-5)


@pytest.mark.parametrize("name", ["modules", "one call", "residual"])
def test_only_the_owner_changes_and_compilers_accept_it(name):
    (edit, parts), net, x = EDITS[name], Net(), torch.randn(3, 4)
    expected = by_hand(net, x, **parts)
    gs.apply(net, edit)
    assert [path for path, m in net.named_modules() if "forward" in vars(m)] == ["block"] * (name != "modules")
    assert_close(torch.compile(net, backend="aot_eager", fullgraph=name == "modules")(x), expected, 1e-6)
    exported = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert_close(exported.module()(x[:2]), expected[:2], 1e-6)
    assert_close([gs.optimize(net)(x), gs.trace(net, -x).rerun({0: x}).output], [expected] * 2, 1e-6)


def test_a_new_module_for_an_op_is_trained_saved_and_not_run_twice():
    net, x = mlp(4, 4, 4), rand(2, 4)
    expected = net[2](F.leaky_relu(net[0](x), 0.25))
    gs.apply(net, gs.replace(gs.op("tanh"), slope := nn.PReLU()))
    assert_close(net(x), expected)
    assert len(net) == 3 and any(p is slope.weight for p in net.parameters()) and len(net.state_dict()) == 5


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
def test_each_match_gets_a_module_of_its_own(way):
    made = []
    net = way(mlp(4, 5, 6, 7), gs.insert_after(nn.Linear, each=lambda: made.append(nn.PReLU()) or made[-1]))
    net(rand(2, 4)).sum().backward()
    assert len(made) == 3 and all(each.weight.grad is not None for each in made) and len(net.state_dict()) == 9


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
def test_a_removed_layers_weights_go(way):
    net, x = mlp(4, 4, 4), rand(2, 4)
    expected, edited = net[2](x.tanh()), way(net, gs.remove("0"))
    assert_close(edited(x), expected)
    assert list(edited.state_dict()) == list(dict(edited.named_parameters())) == ["2.weight", "2.bias"]
    edited.load_state_dict(edited.state_dict())


@pytest.mark.parametrize(
    "edit",
    [
        gs.replace("1.typo", nn.Tanh()),
        gs.wrap("2", lambda _: 1 / 0),
        gs.extract("0"),
        gs.replace(nn.Sequential, nn.Tanh()),
    ],
)
def test_if_an_edit_fails_the_model_is_untouched(edit):
    net = mlp(4, 4, 4)
    before = [(module, dict(vars(module))) for module in net.modules()]
    with pytest.raises((gs.GraphSurgeonError, ZeroDivisionError)):
        gs.apply(net, gs.remove("0"), gs.replace(gs.op("tanh"), torch.sin), edit)(rand(4))
    assert before == [(module, dict(vars(module))) for module in net.modules()] or "typo" in str(edit)


def _into_a_buffer(x, size):
    torch.add(x, 1, out=(out := x.new_zeros(size)))
    return 2 * out


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize(
    "edit", [gs.insert_after(gs.op("add"), torch.neg), gs.replace(gs.op("add"), lambda a, b, **_: -a - b)]
)
def test_the_edit_of_an_op_with_out_reaches_that_tensor(edit, size):
    x = torch.randn(3)
    assert_close(gs.rewrite(_into_a_buffer, edit)(x, size), -2 * (x + 1))


def test_an_op_that_never_runs_raises():
    with pytest.raises(gs.GraphSurgeonError, match="never reaches"):
        gs.apply(mlp(4, 4), gs.replace(gs.op("gelu"), torch.sin))(rand(4))


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
def test_a_replacement_that_lacks_the_ops_keywords(way):
    net, x = nn.Sequential(nn.ReLU(inplace=True), nn.Softmax(1)), rand(2, 4).detach()
    with pytest.raises(gs.GraphSurgeonError, match=r"in `1` \(test_apply.py:\d+\).*`dim=`.*lambda x, \*\*kwargs"):
        way(copy.deepcopy(net), gs.replace(gs.op("softmax"), lambda x: -x))(x.clone())
    edited = way(net, gs.replace(gs.op("relu"), torch.tanh), gs.replace(gs.op("softmax"), lambda x, **kwargs: -x))
    assert_close(edited(x.clone()), -x.tanh())


def test_generate_runs_an_edited_model():
    case, twin = build("llama_padded"), build("llama_padded")
    gs.apply(case.model.eval(), gs.replace(gs.op("add", within="model.layers.1", call=1), lambda skip, h: skip - 9 * h))
    twin.model.eval().model.layers[1].mlp.register_forward_hook(lambda _, __, h: -9 * h)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    assert_close(*(each.model.generate(*case.args, **options).logits for each in (case, twin)), 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_a_rewritten_module_runs_the_children_that_it_shows():
    net, x = mlp(4, 4, 4), torch.randn(2, 4)
    quantized, twin = (
        torch.ao.quantization.quantize_dynamic(m) for m in (gs.rewrite(net, gs.insert_after("0", torch.sin)), net)
    )
    assert_close(quantized(x), twin[2](twin[0](x).sin().tanh()), 0)


def test_a_part_without_the_edits_comes_with_a_warning():
    edited = gs.rewrite(mlp(4, 4, 4), gs.replace("1", nn.GELU()))
    with pytest.warns(UserWarning, match="without the edit of `1`"):
        edited[:]


def test_what_a_pass_computes_from_a_weight_follows_it():
    def bake(module):
        for node in module.graph.find_nodes(op="get_attr", target="weight"):
            module.register_buffer("baked", module.weight.detach().clone())
            node.target = "baked"

    layer, x = nn.Linear(2, 2), torch.randn(3, 2)
    baked = gs.rewrite(layer, bake)
    baked(x), baked.load_state_dict(nn.Linear(2, 2).state_dict())
    assert_close(baked(x), layer(x))


def test_a_module_may_hold_its_own_rewrite():
    net, x = Net(), torch.randn(3, 4, dtype=torch.float64)
    net.fast = gs.optimize(net.forward)
    net.double().eval().load_state_dict(net.state_dict())
    assert_close([net.fast(x), copy.deepcopy(net).fast(x)], [net(x)] * 2)


def test_fx_patterns_with_operators_match():
    def swap(module):
        assert fx.replace_pattern(module, lambda a, b: F.relu(a) + b, lambda a, b: a * b)
        assert fx.replace_pattern(module, lambda a, b: 1 - a @ b, lambda a, b: b @ a)

    x = torch.randn(2, 2)
    assert_close(gs.rewrite(lambda x: 1 - (F.relu(x) + x.exp()) @ x.T, swap)(x), x.T @ (x * x.exp()))


@pytest.mark.parametrize("rewrite", [gs.optimize, lambda net: gs.rewrite(net, gs.replace(nn.ReLU, nn.GELU()))])
def test_a_static_export_and_then_a_dynamic_one(rewrite):
    module, x = rewrite(Net()), torch.randn(3, 4)
    assert_close(torch.export.export(module, (x,)).module()(x), module(x))
    dynamic = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert_close(dynamic.module()(x[:2]), module(x[:2]))


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
def test_a_module_that_returns_a_tuple_is_not_removed(way):
    with pytest.raises(gs.GraphSurgeonError, match=r"`0`, which returns a tuple.*gs.replace"):
        way(nn.Sequential(nn.GRU(4, 4)), gs.remove("0"))


class ReadsItsChild(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(4, 4), read

    def forward(self, x):
        return self.layer(x) + self.read(self.layer)


@pytest.mark.parametrize("read", [lambda layer: layer.bias, lambda layer: layer.weight[0]])
def test_a_parent_that_reads_a_followed_layers_weights_is_told_what_to_do(read):
    model, x = ReadsItsChild(read), rand(2, 4)
    advised, expected = copy.deepcopy(model), model.layer(x).sin() + read(model.layer)
    gs.apply(model, gs.insert_after("layer", torch.sin))
    with pytest.raises(gs.GraphSurgeonError, match=r"test_apply.py:\d+ reads `\w+` of a Linear.*gs.op"):
        model(x)
    assert not hasattr(model.layer, "weight") and not hasattr(model.layer, "nothing")
    assert model.layer.in_features == 4

    gs.apply(advised, gs.insert_after(gs.op("linear", within="layer"), torch.sin))
    assert_close(advised(x), expected)


@pytest.mark.parametrize("site", ["2", gs.op("relu"), gs.input_of("2")], ids=str)
def test_a_function_may_close_over_the_model_that_it_edits(site):
    net, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)), torch.randn(2, 3)
    first, keys = net[0], list(net.state_dict())
    expected = net(x) @ first.weight if site == "2" else net[2](net[:2](x) @ first.weight)
    gs.apply(net, gs.insert_after(site, lambda value: value @ (net[0].weight + first.weight) / 2))
    torch.testing.assert_close(copy.deepcopy(net.eval())(x), expected)
    assert len(list(net.parameters())) == len(keys)
    net.load_state_dict(net.state_dict())
