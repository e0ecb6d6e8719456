"""Shares, importance, budgets and the report, beside the same sums and cuts made by hand."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from tests.edits.test_fold_and_prune import PRUNED, Attention, Net, assert_sizes_are_right, conv, image
from tests.oracle import assert_close


def mlp(*widths):
    torch.manual_seed(0)
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def rows(count=5):
    return torch.randn(count, 4, dtype=torch.float64)


def flops_of(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def by_hand(net, batches, kind):
    if kind == "magnitude":
        return net[0].weight.norm(dim=1) + net[0].bias.abs() + net[2].weight.norm(dim=0)
    if kind == "activation":
        return sum(net[:2](x).abs().mean(0) for x, _ in batches)
    weights, total = [net[0].weight, net[0].bias, net[2].weight], 0
    for batch in batches:
        a, b, c = (w * g for w, g in zip(weights, torch.autograd.grad(squared_error(net, batch), weights), strict=True))
        total = total + a.sum(1).abs() + b.abs() + c.sum(0).abs()
    return total


@pytest.mark.parametrize("kind", ["magnitude", "activation", "taylor"])
def test_the_least_important_quarter_goes(kind, device):
    net, x = mlp(4, 12, 4).to(device), rows().to(device)
    batches = [(rows().to(device), rows().to(device)) for _ in range(3)]
    scores, twin = by_hand(net, batches, kind).detach().cpu(), copy.deepcopy(net)
    options = {"importance": kind, "batches": batches, "loss": squared_error}
    net.requires_grad_(False)
    assert_close(gs.rank(net, x, channels="0", **options)["0"], scores)
    gs.prune(net, x, channels={"0": 0.25}, **options)
    gone = sorted(scores.argsort()[:3].tolist())
    twin[2].weight.detach()[:, gone] = 0
    assert_close(net(x), twin(x))
    assert net.gs_report.channels == {"0": gone}
    assert not any(p.requires_grad or p.grad is not None for p in net.parameters())


@pytest.mark.parametrize("name", PRUNED)
def test_scores_are_summed_over_all_that_goes_with_a_channel(name):
    build, channels, _ = PRUNED[name]
    net, x, site = build(), image(), next(iter(channels))
    for weight in net.parameters():
        weight.detach().fill_(1)
    score, pruned = gs.rank(net, x, channels=site)[site][0], gs.prune(copy.deepcopy(net), x, channels={site: [0]})
    expected = 0
    for old, new in zip(net.parameters(), pruned.parameters(), strict=True):
        expected += sum((old.numel() * (a - b) / a) ** 0.5 for a, b in zip(old.shape, new.shape, strict=True))
    assert float(score) == pytest.approx(expected)


def test_tied_layers_lose_one_share_by_the_sum_of_their_scores():
    net = Net(lambda n, x: n.z(n.a(x) + n.b(x)), a=conv(4, 4), b=conv(4, 4), z=conv(4, 2))
    gs.prune(net, image(), channels={("a", "b"): 0.25}, importance={"a": [0, 1, 9, 9], "b": [9, 1, 0, 9]})
    assert net.gs_report.channels == {"a": [1], "b": [1]}


def test_a_head_goes_whole():
    net, x = Net(lambda n, x: n.z(n.a(x[:, 0])), a=Attention(), z=nn.Linear(16, 2)), image()
    net.z.weight.detach()[:, 8:12] = 0
    expected = net(x)
    gs.prune(net, x, channels={"a.qkv": 0.25}, importance="taylor", batches=[x], loss=lambda m, x: m(x).square().sum())
    assert net.a.num_heads == 3
    assert_close(net(x), expected)


def test_the_parts_of_a_split_by_one_size_stay_equal():
    net = Net(lambda n, x: n.z(torch.cat(n.a(x).split(n.width, 1)[::-1], 1)), a=conv(4, 8), z=conv(8, 2))
    net.width, x, expected = 4, image(), net.z.weight[:, [1, 2, 3, 5, 6, 7]]
    gs.prune(net, x, channels={"a": 0.25}, importance={"a": range(8)})
    assert (net.width, net.gs_report.channels) == (3, {"a": [0, 4]})
    assert_close(net.z.weight, expected, 0)


def test_layers_compete_across_the_model():
    scores = {"0": torch.arange(8.0), "2": torch.arange(8.0) + 4.5}
    net = gs.prune(mlp(4, 8, 8, 2), rows(), channels={("0", "2"): 0.375}, importance=scores, across="model")
    assert net.gs_report.channels == {"0": [0, 1, 2, 3, 4], "2": [0]}


@pytest.mark.parametrize("across", ["layer", "model"])
@pytest.mark.parametrize("budget", ["flops", "weights"])
def test_a_budget_is_met_closely_in_multiples(across, budget):
    net, x = mlp(4, 66, 64, 2), rows()
    cost = (lambda: flops_of(net, x)) if budget == "flops" else (lambda: sum(p.numel() for p in net.parameters()))
    before = cost()
    gs.prune(net, x, channels={("0", "2"): 0.9}, across=across, multiple_of=4, **{budget: 0.5})
    assert 0.43 * before < cost() <= 0.5 * before
    assert net[0].out_features % 4 == net[2].out_features % 4 == 0
    assert getattr(net.gs_report, budget) == (before, cost())


def test_a_pattern_leaves_the_layers_that_cannot_lose_channels():
    net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 4)).double()
    with pytest.warns(gs.FallbackWarning, match=r"`0`: `layer_norm`.*\n`3`: .*output"):
        gs.prune(net, rows(), channels={nn.Linear: 0.5})
    assert [net[i].out_features for i in (0, 2, 3)] == [8, 4, 4] and list(net.gs_report.left) == ["0", "3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": {"0": 1.0}}, "share of `0`"),
        ({"channels": {"0": 0.01}}, "rounds to nothing: `0`"),
        ({"flops": 0.1}, "Cannot meet.*`0`"),
        ({"channels": {"0": [1]}, "flops": 0.5}, "need shares"),
        ({"importance": "taylor"}, "needs a loss"),
        ({"importance": "activation", "batches": []}, "empty"),
        ({"importance": "size"}, "magnitude"),
        ({"importance": {"0": [1, 2]}}, "`0` has 8 channels"),
        ({"importance": {"2": [1, 2]}}, "`0` get no scores"),
        ({"importance": {"0": [torch.nan] * 8}}, "not finite"),
        ({"blocks": {"0": 0.5}}, "either"),
        ({"channels": None, "blocks": {("0", "2"): 0.5}, "importance": {"0": 0, "2": 1}}, "without `0`"),
    ],
)
def test_what_cannot_be_chosen_changes_nothing(options, message):
    net, x = mlp(4, 8, 2), rows()
    expected = net(x)
    with pytest.raises(gs.GraphSurgeonError, match=message):
        gs.prune(net, x, **{"channels": {"0": 0.25}, **options})
    assert_close(net(x), expected, 0)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("kind", ["magnitude", "activation", "taylor"])
def test_the_least_important_block_goes(kind):
    net, x = nn.Sequential(*(Residual(4, 4) for _ in range(4))).double(), rows()
    for weight in net[2].parameters():
        weight.detach().mul_(1e-4)
    expected, options = net[3](net[:2](x)), {"importance": kind, "batches": [(x, -x)], "loss": squared_error}
    scores = gs.rank(net, x, blocks=Residual, **options)
    assert min(scores, key=scores.get) == "2"
    assert_close(gs.prune(net, x, blocks={Residual: 0.25}, **options)(x), expected)
    assert (net.gs_report.removed, net.gs_report.weights) == (["2"], (80, 60))


@pytest.mark.parametrize("site", ["act", "a"])
@pytest.mark.parametrize("is_lora", [False, True])
def test_the_features_of_a_sequence_are_its_channels(site, is_lora):
    net = Net(lambda n, x: n.z(n.act(n.a(x))), a=nn.Linear(4, 8), act=nn.SiLU(), z=nn.Linear(8, 2))
    if is_lora:
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["a"], init_lora_weights=False), net)
    x, twin = torch.randn(2, 8, 4, dtype=torch.float64), copy.deepcopy(net)
    twin.z.weight.detach()[:, 1] = 0
    assert_close(gs.prune(net, x, channels={site: [1]})(x), twin(x))
    assert net.z.in_features == 7


def test_a_channel_before_a_pixel_shuffle_takes_its_siblings():
    net, x = Net(lambda n, x: n.z(F.pixel_shuffle(n.a(x), 2)), a=conv(4, 12), z=conv(3, 2)), image()
    twin = copy.deepcopy(net)
    twin.z.weight.detach()[:, 1] = 0
    assert_close(gs.prune(net, x, channels={"a": [5]})(x), twin(x))
    assert net.gs_report.channels == {"a": [4, 5, 6, 7]}
    assert_sizes_are_right(net)


def test_the_report_and_its_picture():
    net, x = mlp(4, 8, 2), rows()
    before, flops = net(x), flops_of(net, x)
    report = gs.prune(net, x, channels={"0": 0.5}).gs_report
    assert (report.weights, report.flops) == ((58, 30), (flops, flops_of(net, x)))
    assert report.output_change == pytest.approx(((net(x) - before).norm() / before.norm()).item())
    for text in (repr(report), gs.draw(net).pipe("svg").decode(), gs.draw(report).source):
        assert f"{report.output_change:.1%}" in text and "58" in text
    assert b"graphsurgeon" not in pickle.dumps(net)


def test_folding_reports_too():
    net = Net(lambda n, x: n.b(n.a(x)), a=conv(4, 2, bias=False), b=nn.BatchNorm2d(2))
    report = gs.fold_batch_norm(net, image()).gs_report
    assert (report.weights, report.removed) == ((76, 74), ["b"]) and report.output_change < 1e-9


def test_a_budget_leaves_equal_layers_equal():
    net = nn.Sequential(*(mlp(4, 16, 4) for _ in range(3)))  # 444 weights, and 9 for each channel.
    gs.prune(net, rows(), channels={"*.0": 0.9}, weights=444 - 4 * 9)
    assert [block[0].out_features for block in net] == [14] * 3


def test_a_batch_with_labels_asks_for_a_loss():
    with pytest.raises(gs.GraphSurgeonError, match="pass loss="):
        gs.prune(mlp(4, 8, 2), rows(), channels={"0": 0.5}, importance="activation", batches=[[rows(), rows()]])


def test_a_block_that_changes_the_shape_stays():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).double()
    with pytest.raises(gs.GraphSurgeonError, match=r"`1`: it turns the shape \(5, 4\) into \(5, 2\)"):
        gs.prune(net, rows(), blocks={"*": 0.5}, importance={"0": 1, "1": 0})
    assert isinstance(net[1], nn.Linear)


class Biased(nn.Module):
    """The first block makes a bias, and the others hand it on."""

    def __init__(self, gain):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 4), gain

    def forward(self, x, bias=None):
        bias = x.sin() if bias is None else bias
        return x + self.layer(x + bias), bias, x.norm()


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Biased(gain) for gain in (2, 3, 4)).double()

    def forward(self, x):
        bias = None
        for block in self.blocks:
            x, bias, _ = block(x * block.gain, bias=bias)
        return x


def test_a_block_that_gives_a_tuple_goes_if_it_only_hands_on_the_rest(tmp_path):
    twin, x = copy.deepcopy(net := Chain()), rows()
    with pytest.raises(gs.GraphSurgeonError, match=r"`blocks.0`: later layers read more"):
        gs.prune(net, x, blocks={Biased: 0.3}, importance={f"blocks.{i}": i for i in range(3)})
    assert_close(net(x), twin(x), 0)
    gs.save(gs.prune(net, x, blocks={Biased: 0.3}, importance={f"blocks.{i}": i != 1 for i in range(3)}), tmp_path)
    twin.blocks[1].forward = lambda x, bias: (x, bias, None)
    for each in (net, gs.load(Chain(), tmp_path), pickle.loads(pickle.dumps(net))):
        assert_close(each(x), twin(x), 0)
