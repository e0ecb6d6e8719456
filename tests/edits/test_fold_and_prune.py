"""Folding and pruning, beside the original with the same channels cut off by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close, kernels_run_by
from tests.zoo import _language_model


class Net(nn.Module):
    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            setattr(self, name, layer)
        for norm in (module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)):
            for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
                tensor.detach().uniform_(0.5, 2)
        self.double().eval()

    def forward(self, x):
        return self.body(self, x)


class NormAndChild(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(super().forward(x))


class NormAndFunction(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


def image(channels=4):
    return torch.randn(2, channels, 4, 4, dtype=torch.float64)


def chain(net, x):
    return net.b(net.a(x))


@pytest.mark.parametrize(
    ("first", "norm"),
    [
        (lambda: nn.Conv2d(4, 6, 3, bias=False, groups=2), nn.BatchNorm2d),
        (lambda: nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 6)), nn.BatchNorm1d),
        (lambda: nn.Conv2d(4, 6, 1), lambda width: nn.BatchNorm2d(width, 0.1, affine=False)),
        (lambda: nn.Conv2d(4, 6, 1), NormAndChild),
        (lambda: nn.Conv2d(4, 6, 1), NormAndFunction),
    ],
)
def test_a_norm_is_folded(first, norm, device):
    net, x = Net(chain, a=first(), b=norm(6)).to(device), image().to(device)
    expected = net(x)
    assert gs.fold_batch_norm(net, torch.randn_like(x)) is net
    assert_close(net(x), expected)
    assert not [name for name in kernels_run_by(lambda: net(x)) if "batch_norm" in name]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda net, x: net.b(h := net.a(x)) + h, "something else reads"),
        (lambda net, x: (net.b(h := net.a(x)), h), "something else reads"),
        (lambda net, x: net.b(net.a(x).relu()), "does not come straight"),
        (lambda net, x: net.b(net.a(x)) + net.a(-x), "not always used together"),
        (lambda net, x: net.b.train()(net.a(x)), "eval mode"),
    ],
)
def test_a_norm_that_has_to_stay_is_named_with_the_reason(body, reason):
    net, x = Net(body, a=nn.Conv2d(4, 4, 1), b=nn.BatchNorm2d(4)), image()
    twin = copy.deepcopy(net)
    with pytest.warns(gs.FallbackWarning, match=rf"left 1 of 1 norms.\n`b` \(test_fold.*{reason}"):
        gs.fold_batch_norm(net, x)
    assert_close([net(x), net.state_dict()], [twin(x), twin.state_dict()], 0)


def conv(first, last, **options):
    return nn.Conv2d(first, last, 3, padding=1, **options)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim, self.qkv = 4, 4, nn.Linear(4, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).view(2, 4, 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


# Each has a model, the channels to remove, and the inputs that its readers lose.
PRUNED = {
    "residual": (
        lambda: Net(
            lambda n, x: n.z(n.b(n.norm(h := n.a(x)).relu()) + h),
            a=conv(4, 6),
            norm=nn.BatchNorm2d(6),
            b=conv(6, 6),
            z=conv(6, 2),
        ),
        {"b": [0, 5]},
        {"b": [0, 5], "z": [0, 5]},
    ),
    "concatenation": (
        lambda: Net(lambda n, x: n.z(torch.cat([x, n.a(x), n.b(x)], 1)), a=conv(4, 3), b=conv(4, 3), z=conv(10, 2)),
        {"a": [0], "b": [-1]},
        {"z": [4, 9]},
    ),
    "depthwise": (
        lambda: Net(lambda n, x: n.z(chain(n, x)), a=conv(4, 4), b=conv(4, 8, groups=4), z=conv(8, 2)),
        {"a": [1]},
        {"z": [2, 3]},
    ),
    "into groups": (
        lambda: Net(lambda n, x: n.z(chain(n, x)), a=conv(4, 4), b=conv(4, 6, groups=2), z=conv(6, 2)),
        {"b": [0]},
        {"z": [0, 3]},
    ),
    "flattening": (
        lambda: Net(lambda n, x: n.z(F.max_pool2d(n.a(x), 2).flatten(1)), a=conv(4, 3), z=nn.Linear(12, 2)),
        {"a": torch.tensor([1])},
        {"z": [4, 5, 6, 7]},
    ),
    "gate": (
        lambda: Net(lambda n, x: n.z(torch.mul(*n.a(x).chunk(2, -1))), a=nn.Linear(4, 6), z=nn.Linear(3, 2)),
        {"a": [0]},
        {"z": [0]},
    ),
    "excitation": (
        lambda: Net(
            lambda n, x: n.z((h := n.a(x)) * n.b(h.mean((2, 3), True)).sigmoid()),
            a=conv(4, 5),
            b=conv(5, 5),
            z=conv(5, 2),
        ),
        {"a": [2]},
        {"b": [2], "z": [2]},
    ),
    "heads": (
        lambda: Net(lambda n, x: n.z(n.a(x[:, 0])), a=Attention(), z=nn.Linear(16, 2)),
        {"a.qkv": [5]},
        {"z": [4, 5, 6, 7]},
    ),
    "group norm": (
        lambda: Net(lambda n, x: n.z(chain(n, x)), a=conv(4, 6), b=nn.GroupNorm(3, 6), z=conv(6, 2)),
        {"a": [2, 3]},
        {"z": [2, 3]},
    ),
}


def assert_sizes_are_right(model):
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            assert module.weight.shape[:2] == (module.out_channels, module.in_channels // module.groups)
        elif isinstance(module, nn.Linear):
            assert module.weight.shape == (module.out_features, module.in_features)
        elif isinstance(module, nn.BatchNorm2d):
            assert module.running_mean.shape == (module.num_features,)


@pytest.mark.parametrize("name", PRUNED)
def test_pruning_equals_cutting_the_channels_off(name, device):
    build, channels, readers = PRUNED[name]
    net, x = build().to(device), image().to(device)
    twin, kept = copy.deepcopy(net), net(x)
    for path, inputs in readers.items():
        twin.get_submodule(path).weight.detach()[:, inputs] = 0
    assert gs.prune(net, torch.randn_like(x), channels=channels) is net
    assert_close(net(x), twin(x))
    assert net.z.weight.shape[1] == twin.z.weight.shape[1] - len(readers["z"])
    assert_sizes_are_right(net)
    net.train()(x).sum().backward()
    assert all(p.grad.shape == p.shape for p in net.parameters()) and kept.requires_grad


def test_each_group_may_lose_another_channel():
    net, x = Net(chain, a=conv(4, 6), b=conv(6, 4, groups=2)), image()
    twin = copy.deepcopy(net)
    twin.a.register_forward_hook(lambda _, __, h: h.index_fill(1, torch.tensor([0, 5]), 0))
    assert_close(gs.prune(net, x, channels={"a": [0, 5]})(x), twin(x))
    assert (net.a.out_channels, net.b.in_channels, net.b.groups) == (4, 4, 2)


@pytest.mark.parametrize(
    ("family", "layer", "reader"),
    [
        ("gpt2", "transformer.h.0.attn.c_attn", "transformer.h.0.attn.c_proj"),
        ("bert", "encoder.layer.0.attention.self.key", "encoder.layer.0.attention.output.dense"),
    ],
)
def test_a_head_of_a_language_model(family, layer, reader):
    model, ids = _language_model(family).double().eval(), torch.randint(20, (2, 5))
    twin = copy.deepcopy(model)
    twin.get_submodule(reader).register_forward_pre_hook(lambda _, args: args[0] * (torch.arange(8) >= 4))
    assert_close(gs.prune(model, ids, {"use_cache": False}, channels={layer: range(4)})(ids)[0], twin(ids)[0], 1e-6)
    assert model.get_submodule(reader).weight.numel() == 32


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda n, x: n.z(n.norm(n.a(x))), r"`layer_norm` at `norm` \(test_fold_and_prune.py:\d+\) mixes"),
        (lambda n, x: n.z(n.a(x).view(-1, 6)), r"test_fold_and_prune.py:\d+ relies on their number"),
    ],
)
def test_what_prevents_it_is_named_and_may_be_overruled(body, message):
    net, x = Net(body, a=nn.Linear(4, 6), norm=nn.LayerNorm(6), z=nn.Linear(6, 2)), image()
    expected = net(x)
    with pytest.raises(gs.GraphSurgeonError, match=message + ".*exact=False"):
        gs.prune(net, x, channels={"a": [1]})
    assert_close(net(x), expected, 0)
    with pytest.warns(gs.FallbackWarning, match=message) as caught:
        assert gs.prune(net, x, channels={"a": [1]}, exact=False).z.in_features == 5
    assert ("does not run until" in str(caught[-1].message)) == ("relies" in message)


@pytest.mark.parametrize(("channels", "message"), [([9], "channels 0 to 3"), (range(4), "none left"), ([0], "input")])
def test_channels_that_cannot_go(channels, message):
    net = Net(lambda n, x: n.a(x) + (x if message == "input" else 0), a=conv(4, 4))
    with pytest.raises(gs.GraphSurgeonError, match=message):
        gs.prune(net, image(), channels={"a": channels})
