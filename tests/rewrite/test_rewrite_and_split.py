"""`gs.rewrite` and `gs.split`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from tests.models import Net, by_hand
from tests.oracle import assert_close, assert_same_at_every_order, kernels_run_by
from tests.zoo import build, mlp, rand


@pytest.mark.parametrize(
    ("edit", "parts"),
    [
        (gs.replace(nn.ReLU, nn.GELU()), {"inner": F.gelu, "outer": F.gelu}),
        (gs.replace(gs.op("relu"), F.gelu), {"inner": F.gelu, "outer": F.gelu, "last": F.gelu}),
        (gs.replace("block.act#1", torch.tanh), {"outer": torch.tanh}),
        (gs.replace("%relu_2", torch.tanh), {"last": torch.tanh}),
        (gs.replace(gs.op("add", within="block"), lambda h, x: h + x / 2), {"join": lambda h, x: h + x / 2}),
        (
            gs.insert_after(gs.op("relu", within=nn.ReLU), torch.sin),
            dict.fromkeys(["inner", "outer"], lambda h: h.relu().sin()),
        ),
        (gs.insert_after("features", torch.sin), {"last": lambda h: h.relu().sin()}),
        (gs.insert_after(gs.input_of("block.act#0"), torch.neg), {"inner": lambda h: (-h).relu()}),
        (
            gs.wrap("block.act", lambda act: lambda h: 2 * act(h * 1)),
            dict.fromkeys(["inner", "outer"], lambda h: 2 * h.relu()),
        ),
    ],
)
def test_an_edit_equals_the_hand_edited_twin_and_spares_the_original(edit, parts):
    net, x = Net(), rand(3, 4)
    leaves = [x, *net.parameters()]
    assert_same_at_every_order(gs.rewrite(net, edit)(x), leaves, by_hand(net, x, **parts), leaves, tolerance=1e-5)
    assert_close(net(x), by_hand(net, x), 0)


def test_code_after_an_edit_branches_on_the_edited_value():
    layer = nn.Identity()
    edited = gs.rewrite(lambda x: x * 2 if layer(x).sum() > 0 else x * 3, gs.insert_after(layer, torch.neg))
    assert [edited(torch.tensor(value)).item() for value in (1.0, -1.0, 1.0)] == [3, -2, 3]


def test_edits_apply_where_no_graph_can_be_made():
    net, x = mlp(4, 4), torch.randn(4)
    edited = gs.rewrite(lambda x: net(torch.from_numpy(x.numpy())), gs.insert_after(net, torch.sin))
    assert_close(edited(x), net(x).sin())
    assert not edited.gs_report.graphs and "NumPy" in edited.gs_report.fallback


def test_an_edit_in_a_checkpointed_block_is_recomputed_too_or_refused():
    net, x = mlp(4, 4, 4), rand(2, 4)

    def edited(reentrant):
        return gs.rewrite(lambda x: checkpoint(net, x, use_reentrant=reentrant), gs.replace(nn.Tanh, torch.sin))

    assert_same_at_every_order(edited(False)(x), [x], net[2](net[0](x).sin()), [x], tolerance=1e-5)
    with pytest.raises(gs.GraphSurgeonError, match="use_reentrant=False"):
        edited(True)(x)


def test_generate_sees_the_edits():
    case, twin = build("gpt2_padded"), build("gpt2_padded")
    edited = gs.rewrite(case.model.eval(), gs.insert_after("lm_head", torch.neg))
    twin.model.eval().lm_head.register_forward_hook(lambda _, __, logits: -logits)
    options = {"max_new_tokens": 3, "pad_token_id": 0, **{"attention_mask": torch.ones(2, 5)}}
    assert torch.equal(edited.generate(*case.args, **options), twin.model.generate(*case.args, **options))
    assert edited.config is case.model.config


def test_extract_gives_values_as_they_were_and_runs_nothing_further():
    net, x = Net(), rand(3, 4)
    extractor = gs.rewrite(net, gs.extract("block.first", gs.input_of("block.second")))
    found = extractor(x)
    assert list(found) == ["block.first", "input_of('block.second')"]
    assert_same_at_every_order(found, [x], [net.block.first(x), net.block.first(x).relu()], [x], tolerance=1e-5)
    assert_close(extractor(x), found)
    assert kernels_run_by(lambda: extractor(x))["addmm"] == 1


def test_a_users_fx_pass():
    def tanh_to_sin(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sin
        return module

    net, x = mlp(4, 4, 4), rand(2, 4)
    assert_close(gs.rewrite(net, tanh_to_sin)(x), net[2](net[0](x).sin()))
    with pytest.raises(gs.GraphSurgeonError, match="trainable parameter"):
        gs.rewrite(net, copy.deepcopy)(x)


def test_sites_are_checked_before_any_factory_runs():
    made = []
    with pytest.raises(gs.GraphSurgeonError, match=r"Did you mean `block\.first`"):
        gs.rewrite(Net(), gs.wrap(nn.Linear, made.append), gs.wrap("block.frist", made.append))
    assert not made


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (gs.replace("1", nn.Linear(4, 3)), r"`2` fails after `1` gave \(5, 3\)"),
        (gs.replace("1", lambda: 0), "TypeError"),
        (gs.insert_after("1", lambda h: None), "returned None"),
        (gs.insert_after("typo", torch.sin), "no module or mark `typo`"),
        (gs.replace(gs.op("gelu"), torch.sin), "never reaches"),
    ],
)
def test_an_edit_that_cannot_apply_raises_and_changes_nothing(edit, message):
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    x, state = torch.randn(5, 4), copy.deepcopy(net.state_dict())
    with pytest.raises(gs.GraphSurgeonError, match=message):
        gs.rewrite(net, edit)(x)
    assert_close(net.state_dict(), state, 0)


def test_a_module_whose_parent_bypasses_it_is_refused():
    layer = nn.TransformerEncoderLayer(4, 1, 4)
    with pytest.raises(gs.GraphSurgeonError, match=r"self_attn\.out_proj.*without calling"):
        gs.rewrite(layer, gs.insert_after(nn.Linear, torch.sin))(torch.randn(2, 4))


def test_the_skip_crosses_a_cut_inside_a_block():
    net, x = Net(), rand(3, 4)
    front, back = gs.split(net, torch.randn(2, 4), at="block.second")
    features = front(x)
    assert set(features) == {"block.second", "x"}
    stored = {key: value.clone() for key, value in features.items()}
    assert_same_at_every_order(back(features), [x], net(x), [x], tolerance=1e-5)
    assert_close(features, stored, 0)


def test_back_runs_at_any_batch_size_without_front():
    case = build("bert_padded")
    model, (ids,), mask = case.model.eval(), case.args, case.kwargs["attention_mask"]
    front, _ = gs.split(model, ids, {"attention_mask": mask}, at="encoder.layer.0")
    _, back = gs.split(model, ids, {"attention_mask": mask}, at="encoder.layer.0")
    rows = [1, 0, 1]
    features = {key: value[rows] for key, value in front(ids, attention_mask=mask).items()}
    assert_close(back(features), model(ids[rows], attention_mask=mask[rows]))
    with pytest.raises(gs.GraphSurgeonError, match="same keys"):
        back({"other": ids})


def test_a_frozen_trunk_runs_once_a_sample():
    trunk, head = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).requires_grad_(False), nn.Linear(4, 1)
    mix, data = nn.Parameter(torch.randn(3)), torch.randn(12, 4)

    def model(x):
        total = 0
        for weight, layer in zip(mix.softmax(0), trunk, strict=True):
            x = layer(x).tanh()
            total = total + weight * x
        return head(total)

    front, back = gs.split(model, data[:2], at=gs.op("tanh"))
    stored, leaves = front(data), [mix, *head.parameters()]
    assert not any(value.requires_grad for value in stored.values())
    for _ in range(3):
        for rows in torch.randperm(12).split(4):
            batch = {key: value[rows] for key, value in stored.items()}
            assert_same_at_every_order(back(batch), leaves, model(data[rows]), leaves, tolerance=1e-5)
            assert kernels_run_by(lambda batch=batch: back(batch))["addmm"] == 1


def test_branches_on_either_side_of_a_cut():
    def late(x):
        h = gs.mark(x * 2, "h")
        return h + 1 if h.sum() > 0 else h - 1

    _, back = gs.split(late, torch.ones(1), at="h")
    assert [back({"h": torch.tensor([value])}).item() for value in (2.0, -2.0, 3.0)] == [3, -3, 4]

    def early(x):
        step = 1 if x.sum() > 0 else -1
        return gs.mark(x * 2, "h") + step

    front, _ = gs.split(early, torch.ones(1), at="h")
    with pytest.raises(gs.GraphSurgeonError, match="decides what happens after the cut"):
        front(-torch.ones(1))


def test_sizes_and_arguments_from_before_the_cut_are_not_taken_from_the_example():
    pool = nn.AdaptiveAvgPool1d(1)

    def f(x, scale=1.0):
        return pool(x).expand(-1, -1, x.shape[2]) * scale

    front, back = gs.split(f, (rand(2, 3, 4), 1.0), at=pool)
    x = rand(5, 3, 4)
    assert_close(back(front(x, 1.0)), f(x))
    for args in ((rand(2, 3, 6), 1.0), (rand(5, 3, 6), 1.0), (rand(2, 3, 4), 2.0)):
        with pytest.raises(gs.GraphSurgeonError, match="after the cut"):
            front(*args)


@pytest.mark.parametrize("training", [True, False])
def test_a_new_module_takes_the_mode_of_the_model(training):
    new = nn.Dropout()
    gs.rewrite(Net().train(training), gs.insert_after("block", new))
    assert new.training == training


def test_dead_code_elimination_in_a_pass_keeps_writes_draws_and_guards():
    norm, twin = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def f(norm, x):
        h = x.clone()
        h[0].mul_(2), norm(x), torch.rand(2), x.exp()
        return h + torch.rand(4) if x.sum() > 0 else h

    def prune(module):
        removed.append(module.graph.eliminate_dead_code())

    removed = []
    pruned = gs.rewrite(lambda x: f(norm, x), prune)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        found, expected = ((torch.manual_seed(0), call(x))[1] for call in (pruned, lambda x: f(twin, x)))
        assert_close([found, norm.state_dict()], [expected, twin.state_dict()])
    assert any(removed)


@pytest.mark.parametrize("site", ["transformer.h.0#2", "transformer.h.0#99"])
def test_an_edit_that_generate_never_reaches_raises(site):
    case = build("gpt2_padded")
    edited = gs.rewrite(case.model.eval(), gs.insert_after(site, lambda h: h))
    with pytest.raises(gs.GraphSurgeonError, match="never reaches"):
        edited.generate(*case.args, max_new_tokens=4, pad_token_id=0, attention_mask=torch.ones(2, 5))


def test_a_trace_of_an_extractor_takes_the_originals_sites():
    net, x = mlp(4, 4, 4, 4), rand(2, 4)
    run = gs.trace(gs.rewrite(net, gs.extract("0", "2")), x)
    assert_close(run.rerun({"0": x}).output, [x, net[2](net[1](x))])


def test_an_edited_checkpointed_block_may_have_a_backward_hook():
    net, x, seen = mlp(4, 4, 4), rand(2, 4), []
    net[2].register_full_backward_hook(lambda *_: seen.append(1))
    edited = gs.rewrite(lambda x: checkpoint(net, x, use_reentrant=False), gs.replace(gs.op("tanh"), torch.sin))
    assert_same_at_every_order(edited(x), [x], net[2](net[0](x).sin()), [x], order=1)
    assert len(seen) == 2


def test_extract_follows_a_loop_that_grows():
    net = Net()
    net.steps = 1
    extractor = gs.rewrite(lambda x: [net.head(x) for _ in range(net.steps)], gs.extract("net.head"))
    assert list(extractor(torch.ones(4))) == ["net.head"]
    net.steps = 2
    assert list(extractor(torch.ones(4))) == ["net.head#0", "net.head#1"]


def test_extracted_values_keep_the_history_between_them():
    net, x = mlp(4, 4, 4), rand(2, 4)
    found = gs.rewrite(net, gs.extract("0", "2"))(x)
    assert_close(torch.autograd.grad(found["2"].sum(), found["0"]), gs.grad(net, x, wrt="0"))
