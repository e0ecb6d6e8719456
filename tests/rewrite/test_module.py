"""The contract of a rewritten module."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close, assert_same_at_every_order, kernels_run_by, ran_a_graph
from tests.zoo import mlp, rand

OFFSET = 0.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.gain, self.scale, self.options = nn.Parameter(torch.ones(4)), 1.0, {"power": 1}

    def forward(self, x, shift=0.0):
        h = self.norm(self.embed(x) * self.embed(x).sigmoid()) * self.gain.exp()
        return self.head(F.dropout(h, 0.3, self.training)) ** self.options["power"] * self.scale + shift + OFFSET


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.delta = base, nn.Parameter(torch.full((base.out_features,), 0.1))

    def forward(self, x):
        return self.base(x) + self.delta


def pair(kind):
    """A rewritten module, and a twin edited by hand."""
    torch.manual_seed(0)
    model = Model()
    twin = copy.deepcopy(model)
    if kind == "rewrite":
        twin.head = Adapter(twin.head)
        return gs.rewrite(model, gs.wrap("head", Adapter)), twin
    return gs.optimize(model) if kind == "optimize" else gs.partial(model, shift=0.0), twin


every_kind = pytest.mark.parametrize("kind", ["optimize", "partial", "rewrite"])


def train(model, seed=1, prepare=lambda *both: both):
    torch.manual_seed(seed)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.05))
    losses = []
    for size in (6, 6, 5, 6):
        optimizer.zero_grad()
        for _ in range(2):
            losses.append(model(torch.randn(size, 4)).square().mean())
            losses[-1].backward()
        optimizer.step()
    return [*losses, model.eval()(torch.ones(2, 4))]


@every_kind
def test_it_trains_step_for_step_like_its_twin(kind):
    module, twin = pair(kind)
    assert_close(train(module), train(twin), 1e-5)
    assert ran_a_graph(module) == (kind != "rewrite") and module.gs_report.changed


@every_kind
def test_its_checkpoint_loads_into_the_original_and_back(kind):
    module, original = pair(kind)[0], Model()
    new_keys = ["gs_edits.0.head.delta"] if kind == "rewrite" else []
    assert list(module.state_dict()) == [*original.state_dict(), *new_keys]
    train(module)
    assert original.load_state_dict(module.state_dict(), strict=not new_keys).unexpected_keys == new_keys
    fresh = pair(kind)[0].eval()
    assert fresh.load_state_dict(original.state_dict(), strict=not new_keys).missing_keys == new_keys
    fresh.load_state_dict(module.state_dict())
    assert_close(fresh(torch.ones(2, 4)), module(torch.ones(2, 4)), 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("kind", ["optimize", "partial", "rewrite", "closure", "split"])
def test_a_copy_has_weights_of_its_own(kind, duplicate):
    net, x = mlp(4, 4, 1), torch.randn(3, 4)
    if kind == "split":
        module = nn.Sequential(*gs.split(net, x, at="1"))
    elif kind == "closure":
        module = gs.rewrite(lambda x: net(x) + net(x), gs.insert_after("net.1", lambda h: h * 2))
    else:
        module = pair(kind)[0].eval()
    before, other = module(x), duplicate(module)
    assert_close(other(x), before, 0)
    for parameter in other.parameters():
        parameter.detach().add_(1)
    assert not torch.allclose(other(x), before)
    assert_close(module(x), before, 0)


@every_kind
def test_it_follows_attributes_globals_dtype_and_modes(kind, monkeypatch):
    module, twin = (each.eval() for each in pair(kind))
    x = torch.randn(3, 4)
    for event in (
        lambda model: None,
        lambda model: setattr(model, "scale", 2.0),
        lambda model: model.options.update(power=2),
        lambda model: monkeypatch.setitem(globals(), "OFFSET", 5.0),
        lambda model: gs.update_buffer(model, "norm.running_var", 4),
        lambda model: setattr(model, "embed", nn.Identity()),
        lambda model: model.double(),
    ):
        event(module), event(twin)
        assert_close(module(x.to(twin.gain.dtype)), twin(x.to(twin.gain.dtype)), 1e-6)
    assert list(inspect.signature(module.forward).parameters) == ["x", "shift"]
    assert module.scale == 2
    assert not torch.equal(module.train()(x.double()), module(x.double()))


def test_a_report_is_titled_for_what_ran():
    model, x = mlp(4, 4, 4), rand(3, 4)
    edited, small = gs.rewrite(model, gs.remove("1")), gs.checkpoint(model, budget="1GB")
    assert str(edited.gs_report) == "No call has been made yet"
    edited(x)
    assert str(edited.gs_report).startswith("The latest call ran your code, with edits")
    with torch.no_grad():
        small(x)
    assert str(small.gs_report) == "The latest call ran your code"
    with pytest.warns(gs.FallbackWarning):
        torch.vmap(small)(x)
    assert "Fallback: it runs under" in str(small.gs_report)
    with torch.no_grad():
        small(x)
    assert str(small.gs_report) == "The latest call ran your code"


def test_a_replaced_buffer_costs_no_new_trace():
    module, x = pair("optimize")[0].eval(), torch.randn(3, 4)
    module(x)
    gs.update_buffer(module, "norm.running_var", 4)
    assert kernels_run_by(lambda: module(x))["addmm"] == 2


def test_each_branch_draws_and_updates_once():
    def build():
        norm = nn.BatchNorm1d(2)
        return (
            norm,
            lambda x, double: (F.dropout(norm(x)) + x.sin() * x.sin()) * (2 if double else 1 if x.sum() > 0 else 3),
        )

    (norm, f), (twin_norm, twin) = build(), build()
    fast = gs.optimize(f)
    for sign, double in ((1, False), (-1, False), (1, True), (1, False), (-1, False)):
        x, results = torch.rand(3, 2) * sign, []
        for call in (fast, twin):
            torch.manual_seed(1)
            results.append(call(x, double=double))
        assert_close(*results, 1e-6)
        assert_close(norm.state_dict(), twin_norm.state_dict(), 1e-6)


def test_a_hooks_side_effects_happen_once_a_call():
    net, kept = mlp(4, 4), []
    net.register_forward_hook(lambda _, __, out: kept.append(out))
    fast, x = gs.optimize(lambda x: net(x.sin() + x.sin())), rand(2, 4)
    outputs = [fast(x * scale) for scale in (1, 2, 3)]
    assert_same_at_every_order(kept, [x], outputs, [x])


def test_a_call_may_hold_its_own_backward_pass():
    layer = nn.Linear(1, 1)
    fast = gs.optimize(lambda x: (layer(x) + layer(x)).backward())
    fast(torch.ones(1))
    assert kernels_run_by(lambda: fast(torch.ones(1)))["addmm"] == 1
    assert layer.bias.grad.item() == 4


def test_calls_that_never_repeat_get_few_programs():
    fast, graphs = gs.optimize(lambda x, count: sum([x.sin() for _ in range(count)])), set()
    with pytest.warns(gs.FallbackWarning, match="changed so often"):
        for count in range(2, 60):
            assert_close(fast(torch.ones(1), count), count * torch.ones(1).sin(), 1e-5)
            graphs.update(fast.gs_report.graphs)
    assert len(graphs) < 20


def test_a_number_that_changes_is_an_input():
    fast, graphs = gs.optimize(lambda x, scale: ((x.sin() + x.sin()) * scale).clamp(max=scale / 2) - scale), set()
    for scale in range(20):
        assert_close(fast(torch.ones(1), scale), fast._gs_engine.fn(torch.ones(1), scale))
        graphs.update(fast.gs_report.graphs)
    assert len(graphs) == 2 and ran_a_graph(fast)


def test_a_new_shape_is_traced_once_it_comes_back():
    fast = gs.optimize(lambda x: x.sin() + x.sin())
    for size in (3, 4, 5):
        fast(torch.ones(size))
    assert kernels_run_by(lambda: fast(torch.ones(2)))["sin"] == 2
    assert "come back" in fast.gs_report.refused[0]
    fast(torch.ones(2))
    assert kernels_run_by(lambda: fast(torch.ones(2)))["sin"] == 1


def test_rewrites_stack_and_can_be_traced():
    module, twin = (each.eval() for each in pair("rewrite"))
    stacked = gs.partial(gs.optimize(gs.rewrite(module, gs.insert_after("norm", nn.PReLU()))), shift=1.0)
    twin.norm = nn.Sequential(twin.norm, nn.PReLU())
    x = torch.randn(3, 4)
    assert_close(stacked(x), twin(x, 1.0), 1e-6)
    assert_close(gs.trace(stacked, -x).rerun({0: x}).output, twin(x, 1.0), 1e-6)
    assert [key for key in stacked.state_dict() if "gs_edits" in key] == ["gs_edits.0.head.delta", "gs_edits.1.weight"]


def test_an_outer_rewrite_follows_what_the_inner_one_reaches():
    net, options, x = mlp(4, 4, 4), {"scale": 1}, torch.randn(2, 4)
    inner = gs.partial(lambda settings, x: net(x) * settings["scale"] + net(x), options)
    for outer in (gs.optimize(inner), gs.optimize(nn.Sequential(*gs.split(inner, x, at=net[1])))):
        for scale in (1, 2):
            options["scale"] = scale
            assert_close(outer(x), net(x) * (options["scale"] + 1), 1e-6)


@every_kind
def test_under_torch_compile(kind):
    torch.compiler.reset()
    module, twin = pair(kind)
    assert_close(train(torch.compile(module, backend="aot_eager")), train(twin), 1e-5)


@every_kind
def test_under_accelerate(kind):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, mixed_precision="bf16")
    assert_close(*(train(model, prepare=accelerator.prepare) for model in pair(kind)), 0.05)


def _train_distributed(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for kind in ("optimize", "partial", "rewrite"):
        module, twin = pair(kind)
        assert_close(*(train(nn.parallel.DistributedDataParallel(model), seed=rank) for model in (module, twin)), 1e-5)
        assert ran_a_graph(module) == (kind != "rewrite") and module.gs_report.changed
    dist.destroy_process_group()


def test_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(_train_distributed, (tmp_path / "store",), nprocs=2)


def test_while_a_shape_waits_the_report_says_so_and_keeps_the_last_graphs():
    fast = gs.optimize(lambda x: x.sin() + x.sin())
    for size in (1, 2, 3):
        fast(torch.ones(size))
    graphs, picture = fast.gs_report.graphs, gs.draw(fast).source
    assert_close(fast(torch.ones(4)), 2 * torch.ones(4).sin())
    assert "have come back" in fast.gs_report.refused[0] and not fast.gs_report.changed
    assert graphs and fast.gs_report.graphs == graphs
    assert gs.draw(fast).source == picture
    assert not ran_a_graph(fast)


def test_a_rewrite_may_take_the_place_of_its_method():
    net, x = Model().eval(), rand(2, 4)
    keys, expected = list(net.state_dict()), -net(x)
    net.forward = gs.rewrite(net.forward, gs.insert_after("head", torch.neg))
    assert_close([net(x), copy.deepcopy(net)(x)], [expected] * 2)
    assert list(net.state_dict()) == keys
