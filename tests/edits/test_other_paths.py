"""Folding and pruning on the paths and values that the example does not show."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.edits.test_fold_and_prune import Net, assert_sizes_are_right, chain, conv, image
from tests.oracle import assert_close

KEPT = []


def pair(body, **more):
    return Net(body, a=conv(4, 4), b=nn.BatchNorm2d(4), **more)


class Choosing(Net):
    def forward(self, x, choice=0):
        return self.body(self, x, choice)


class Flagged(Net):
    def forward(self, x, raw=False):
        return self.a(x) if raw else chain(self, x)


def _keep(net, x):
    net.feature = net.a(x)
    return net.b(net.feature)


def _hooked():
    net = Net(chain, a=nn.Sequential(conv(4, 4)), b=nn.BatchNorm2d(4))
    net.a.register_forward_hook(lambda _, __, h: None)
    return net


def _domains(other):
    return Net(lambda n, x: n.b[0](n.a(x)), a=conv(4, 4), b=nn.ModuleList([nn.BatchNorm2d(4), other]))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: _domains(nn.BatchNorm2d(4)), r"`b.1.weight`, which the example does not use"),
        (lambda: _domains(nn.Identity()), r"`b.1`, which the example does not use"),
        (lambda: pair(chain, other=conv(4, 4)), r"`other.weight`, which the example does not use"),
        (lambda: pair(_keep), "kept after the call"),
        (lambda: pair(lambda n, x: KEPT.append(h := n.a(x)) or n.b(h)), "kept after the call"),
        (_hooked, "a hook gets it"),
        (lambda: pair(lambda n, x: n.b(h := n.a(x)) + (h if n.training else 0)), "in train mode, something else"),
        (lambda: pair(lambda n, x: n.b(h := n.a(x)) + (0 if torch.is_grad_enabled() else h)), "without grad, some"),
        (lambda: pair(lambda n, x: n.a(x) if n.training else chain(n, x)), "not always used together"),
        (lambda: pair(lambda n, x: chain(n, x) * n.b.weight.sum()), "something else reads its weights"),
        (lambda: pair(lambda n, x: n.a(x) if x.mean() > 99 else chain(n, x)), "reads a tensor's value"),
        (lambda: Flagged(None, a=conv(4, 4), b=nn.BatchNorm2d(4)), "not always used together"),
        (lambda: Choosing(lambda n, x, i: n.a(x) if i else chain(n, x), a=conv(4, 4), b=nn.BatchNorm2d(4)), "a number"),
    ],
)
def test_a_norm_stays_if_another_reader_may_exist(build, reason):
    net = build()
    before = copy.deepcopy(net.state_dict())
    with pytest.warns(gs.FallbackWarning, match=rf"left 1 of 1 norms.\n.*{reason}"):
        gs.fold_batch_norm(net, image())
    assert_close(net.state_dict(), before, 0)
    assert not hasattr(net, "feature") and not KEPT


class TwiceTheBias(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x * (1 if self.bias is None else 2), self.weight, self.bias)


@pytest.mark.parametrize("example", [image, lambda: 0 * image()])
@pytest.mark.parametrize("end", [lambda h: h, lambda h: h.argmax(1), lambda h: 0 * h])
def test_a_wrong_fold_is_caught_whatever_hides_it(example, end):
    net = Net(lambda n, x: end(chain(n, x)), a=TwiceTheBias(4, 4, 1, bias=False), b=nn.BatchNorm2d(4))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(gs.GraphSurgeonError, match="folding changed the result of `b`"):
        gs.fold_batch_norm(net, example())
    assert_close(net.state_dict(), before, 0)


@pytest.mark.parametrize("example", [image, lambda: 0 * image()])
@pytest.mark.parametrize("end", [lambda h: h, lambda h: h.argmax(-1)])
def test_a_wrong_prune_is_caught_whatever_hides_it(example, end):
    layers = {"a": nn.Linear(4, 6, bias=False), "z": nn.Linear(6, 3, bias=False)}
    net = Net(lambda n, x: end(n.z(h := n.a(x)) / h.shape[-1] ** 0.5), **layers)
    with pytest.raises(gs.GraphSurgeonError, match="relies on their number, and gives other results"):
        gs.prune(net, example(), channels={"a": [1]})
    assert net.a.weight.shape == (6, 4)


def test_an_example_that_cannot_tell_is_refused():
    net = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 6, bias=False), nn.Linear(6, 2))
    with pytest.raises(gs.GraphSurgeonError, match=r"all zero on this example.*Pass a real input"):
        gs.prune(net, torch.zeros(2, 3, dtype=torch.long), channels={"1": [0]})
    assert gs.prune(net, torch.ones(2, 3, dtype=torch.long), channels={"1": [0]})[2].in_features == 5


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "takes_branch", [lambda n: n.training, lambda n: not n.training, lambda n: not torch.is_grad_enabled()]
)
def test_a_head_on_another_path_is_pruned_too(takes_branch, training):
    def body(n, x):
        h = F.dropout(n.a(x), 0.0, n.training)
        return n.z(h), n.aux(F.dropout(h, 0.5, n.training)).shape if takes_branch(n) else None

    net, x = Net(body, a=conv(4, 6), z=conv(6, 2), aux=conv(6, 2)).train(training), image()
    twin = copy.deepcopy(net)
    twin.z.weight.detach()[:, 1] = 0
    gs.prune(net, x, channels={"a": [1]})
    assert net.aux.in_channels == 5 and all(module.training == training for module in net.modules())
    assert_close(net(x)[0], twin(x)[0])


def test_googlenets_auxiliary_head_follows():
    model = pytest.importorskip("torchvision").models.GoogLeNet(num_classes=3, init_weights=False).train()
    x, twin = torch.randn(2, 3, 64, 64), copy.deepcopy(model)
    twin.inception4a.branch1.register_forward_hook(lambda _, __, h: h.index_fill(1, torch.tensor([0, 7]), 0))
    gs.prune(model, x, channels={"inception4a.branch1.conv": [0, 7]})
    outputs = []
    for each in (model, twin):
        torch.manual_seed(0)
        outputs.append(each.double()(x.double()))
    assert model.aux1.conv.conv.in_channels == 510
    assert_close(*outputs)


def test_a_layer_on_a_branch_that_no_call_takes_prevents_it():
    net = Choosing(lambda n, x, i: n.z[i](n.a(x)), a=conv(4, 6), z=nn.ModuleList([conv(6, 2), conv(6, 2)]))
    with pytest.raises(gs.GraphSurgeonError, match=r"`z.1.weight`, which the example does not use.*every branch"):
        gs.prune(net, image(), channels={"a": [1]})
    assert net.a.out_channels == 6
    gs.prune(Net(lambda n, x: (n.net(x, 0), n.net(x, 1)), net=net), image(), channels={"net.a": [1]})
    assert net(image(), 1).shape == (2, 2, 4, 4) and net.z[1].in_channels == 5


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("heads", [(0, 4), (1, 6), (0, 1), (0, 1, 2, 3)])
def test_query_heads_that_share_key_heads(attention, heads):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 20, "head_dim": 2}
    config = hf.LlamaConfig(num_attention_heads=8, num_key_value_heads=2, initializer_range=0.5, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    ids, mask, twin = torch.randint(20, (2, 5)), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]), copy.deepcopy(model)
    gs.prune(model, ids, channels={"model.layers.0.self_attn.q_proj": [2 * h + i for h in heads for i in (0, 1)]})
    new, old = (each.model.layers[0].self_attn for each in (model, twin))
    is_gone = ~(old.q_proj.weight[:, None] == new.q_proj.weight).all(2).any(1)
    old.o_proj.weight.detach()[:, is_gone] = 0
    assert all(is_gone[2 * head] for head in heads)
    assert new.num_key_value_groups == new.q_proj.out_features // new.k_proj.out_features
    assert_close(model(ids, attention_mask=mask).logits, twin(ids, attention_mask=mask).logits, 1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("layer", [conv, nn.Linear])
def test_sizes_follow_under_weight_norm(normed, layer):
    net, x = Net(chain, a=normed(layer(4, 6).double()), b=layer(6, 2)), image()
    with net.a.register_forward_hook(lambda _, __, h: h.index_fill(1 if layer is conv else 3, torch.tensor(2), 0)):
        expected = net(x)
    gs.prune(net, x, channels={"a": [2]})
    assert len(net.a.weight) == 5
    assert_sizes_are_right(net)
    assert_close(net(x), expected)


def test_sizes_follow_in_a_lora_layer_and_it_still_merges():
    peft, x = pytest.importorskip("peft"), image()
    config = peft.LoraConfig(target_modules=["a", "b"], r=2, init_lora_weights=False)
    net = peft.inject_adapter_in_model(config, Net(chain, a=nn.Linear(4, 6), b=nn.Linear(6, 3))).eval()
    with net.a.register_forward_hook(lambda _, __, h: h.index_fill(3, torch.tensor(2), 0)):
        expected = net(x)
    gs.prune(net, x, channels={"a.base_layer": [2]})
    assert (net.a.in_features, net.a.out_features, net.b.in_features, net.b.out_features) == (4, 5, 5, 3)
    net.a.merge()
    assert_close(net(x), expected, 1e-6)


def _step(net, optimizer, x):
    optimizer.zero_grad()
    net(x).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.Adam(weights, 0.1, fused=True),
        lambda weights: torch.optim.AdamW(weights, 0.1, amsgrad=True),
        lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True),
    ],
)
def test_an_optimizer_made_before_goes_on_as_it_would_have(make):
    x, nets = image(), [Net(chain, a=nn.Linear(4, 6), b=nn.Linear(6, 3))]
    nets.append(copy.deepcopy(nets[0]))
    optimizers = [make(net.parameters()) for net in nets]
    for net, optimizer in zip(nets, optimizers, strict=True):
        _step(net, optimizer, x)
    gs.prune(nets[0], x, channels={"a": [2]})
    nets[1].a.register_forward_hook(lambda _, __, h: h.index_fill(3, torch.tensor(2), 0))
    for net, optimizer in zip(nets, optimizers, strict=True):
        _step(net, optimizer, x)
    assert_close(nets[0](x), nets[1](x))


def test_an_optimizer_whose_state_cannot_be_pruned_prevents_it():
    net, x = Net(chain, a=nn.Linear(4, 6), b=nn.Linear(6, 3)), image()
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=2)
    optimizer.step(lambda: (loss := net(x).square().sum()).backward() or loss.detach())
    with pytest.raises(gs.GraphSurgeonError, match=r"LBFGS holds.*optimizer.state.clear\(\)"):
        gs.prune(net, x, channels={"a": [2]})
    optimizer.state.clear()
    assert gs.prune(net, x, channels={"a": [2]}).b.in_features == 5


def _counting(net, x):
    net.calls += 1
    net.log["sizes"].append(len(x))
    net.seen.add_(1)
    return net.z(chain(net, x + torch.rand(()) * 0))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("surgery", [gs.fold_batch_norm, lambda net, x: gs.prune(net, x, channels={"a": [1]})])
def test_surgery_leaves_ordinary_weights_and_no_other_mark(surgery, mode):
    layers = {"a": conv(4, 4, bias=False), "b": nn.BatchNorm2d(4), "z": conv(4, 2), "seen": nn.Buffer(torch.zeros(()))}
    net = Net(_counting, calls=0, log={"sizes": []}, **layers)
    with mode():
        x = image()
        random = torch.get_rng_state()
        surgery(net, x)
    assert (net.calls, net.log, net.seen) == (0, {"sizes": []}, 0) and torch.equal(torch.get_rng_state(), random)
    assert net.a.bias is not None or net.a.out_channels == 3
    before = [weight.detach().clone() for weight in net.parameters()]
    _step(net.train(), torch.optim.SGD(net.parameters(), 0.1), image())
    assert not any(torch.equal(old, new) for old, new in zip(before, net.parameters(), strict=True))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_model_that_is_made_and_used_under_a_mode(mode):
    with mode():
        net, x = (
            Net(lambda n, x: n.z(chain(n, x)), a=conv(4, 4), b=nn.BatchNorm2d(4), z=conv(4, 2)).float(),
            image().float(),
        )
        expected = net(x)
        assert_close(gs.fold_batch_norm(net, x)(x), expected, 0.03)
        with net.b.register_forward_hook(lambda _, __, h: h.index_fill(1, torch.tensor(1), 0)):
            expected = net(x)
        assert_close(gs.prune(net, x, channels={"a": [1]})(x), expected, 0.03)


@pytest.mark.parametrize(
    "channels",
    [
        lambda: np.arange(6)[3:0:-2],
        lambda: (each for each in (1, 3)),
        lambda: {1: "a", 3: "b"}.keys(),
        lambda: frozenset({1, -3}),
        lambda: slice(1, 4, 2),
        lambda: np.isin(np.arange(6), [1, 3]),
        lambda: [False, True, False, True, False, False],
        lambda: torch.tensor([[1], [3]], dtype=torch.uint8),
        lambda: [torch.tensor(1), np.int32(3)],
    ],
)
def test_channels_of_any_kind(channels):
    net = Net(lambda n, x: n.z(n.a(x)) + n.y(n.b(x)), a=conv(4, 6), b=conv(4, 6), y=conv(6, 2), z=conv(6, 2))
    expected = [layer.bias.detach()[[0, 2, 4, 5]] for layer in (net.a, net.b)]
    gs.prune(net, image(), channels={("a", "b"): channels()})
    assert_close([net.a.bias, net.b.bias], expected, 0)


@pytest.mark.parametrize(
    "channels",
    [None, "01", [0.5], True, [True, 2], [[0], [1, 2]], {1: 2}, slice(0.5, 2), slice(0, 2, 0), [True, False]],
)
def test_channels_that_mean_nothing(channels):
    with pytest.raises(gs.GraphSurgeonError, match=r"`a`.* Give "):
        gs.prune(Net(chain, a=conv(4, 6), b=conv(6, 2)), image(), channels={"a": channels})
