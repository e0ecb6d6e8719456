"""Edited models under a trainer that assigns its own `forward`, which calls the backbone and reads the head."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.edits.test_fused_paths import _as_subclass
from tests.oracle import assert_close
from tests.trainers.tiny import llama, logged, text, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
IDS = torch.tensor([[3, 7, 9]])


def _sft(model, folder, lora=False, **settings):
    generator = torch.Generator().manual_seed(0)
    rows = [{"text": text(generator, 5 + number)} for number in range(16)]
    options = {"peft_config": pytest.importorskip("peft").LoraConfig()} if lora else {}
    return logged(train("SFT", model, rows, folder, {"learning_rate": 0.01, **settings}, **options), "loss")


def _pair(folder):
    twin = llama(folder)
    for layer in twin.model.layers:
        layer.mlp.act_fn.register_forward_hook(lambda _, __, h: -3 * h)
    return gs.apply(llama(folder), gs.insert_after(gs.op("silu"), lambda h: -3 * h)), twin


@pytest.mark.parametrize("lora", [False, True])
def test_sft_trains_with_an_edit_that_the_whole_model_owns(tmp_path, lora):
    model, twin = _pair(tmp_path)
    torch.testing.assert_close(_sft(model, tmp_path, lora), _sft(twin, tmp_path, lora))
    assert_close(model.eval()(IDS).logits, twin.eval()(IDS).logits, 1e-5)


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
@pytest.mark.parametrize("tied", [False, True])
def test_sft_does_not_pass_by_an_edit_of_the_head(tmp_path, way, tied):
    model = llama(tmp_path)
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    expected, model = 2 * model(IDS).logits, way(model, gs.wrap("lm_head", _as_subclass))
    assert_close(model(IDS).logits, expected, 1e-6)
    with pytest.raises(gs.GraphSurgeonError, match="`lm_head`: its parent uses its weights without calling it"):
        _sft(model, tmp_path)


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
def test_the_advice_for_an_edit_after_the_head_works(tmp_path, way):
    with pytest.raises(gs.GraphSurgeonError, match=r"`lm_head`: its parent uses.*the layer before it") as caught:
        _sft(way(llama(tmp_path), gs.insert_after("lm_head", lambda h: h / 2)), tmp_path)
    assert caught.type is gs.GraphSurgeonError
    model, twin = way(llama(tmp_path), gs.insert_after("model.norm", lambda h: h / 2)), llama(tmp_path)
    twin.model.norm.register_forward_hook(lambda _, __, h: h / 2)
    torch.testing.assert_close(_sft(model, tmp_path), _sft(twin, tmp_path))


def test_the_first_call_of_an_assigned_forward_has_the_edits(tmp_path):
    model, twin = _pair(tmp_path)
    model = copy.deepcopy(model)
    model.forward = types.MethodType(lambda self, ids: self.model(ids)[0], model)
    assert_close(model.forward(IDS), twin.model(IDS)[0], 1e-6)


class Plain(nn.Module):
    def forward(self, x):
        return x.relu()


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_edits_stay_around_whichever_forward_is_assigned(copied, stacked):
    model = gs.apply(Plain(), gs.replace(gs.op("relu"), torch.tanh))
    model, x = copied(gs.apply(model, gs.insert_after(Plain, torch.exp))), torch.randn(5)
    assert type(model) is Plain
    model = gs.rewrite(model) if stacked else model
    first = model.forward
    for forward, expected in [
        (lambda x: first(x + 1), (x + 1).tanh().exp()),
        (types.MethodType(lambda _, x: (2 * x).relu(), model), (2 * x).tanh().exp()),
        (first, x.tanh().exp()),
    ]:
        model.forward = forward
        assert_close((model(x), model.forward(x)), (expected, expected))
    model.forward = torch.sin
    del model.forward
    assert_close(model(x), x.tanh().exp())


def test_other_instances_of_an_owners_class_are_as_before():
    gs.apply(Plain(), gs.replace(gs.op("relu"), torch.tanh))
    other = Plain()
    other.forward, other.child = torch.sin, nn.ReLU()
    assert other.forward is torch.sin and list(other.children()) == [other.child]
    del other.forward, other.child
    assert "forward" not in vars(other) and not list(other.children())


def test_a_model_that_owns_an_edit_exports(tmp_path):
    model, twin = _pair(tmp_path)
    exported = torch.export.export(model, (IDS,), {"use_cache": False}).module()
    assert_close(exported(IDS, use_cache=False).logits, twin(IDS).logits, 1e-6)


def test_accelerate_wraps_and_unwraps_an_owner(tmp_path, request):
    accelerate, (model, twin) = pytest.importorskip("accelerate"), _pair(tmp_path)
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(reset_partial_state=True))
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    assert_close(*(accelerator.prepare(each).eval()(IDS).logits for each in (model, twin)), 0)
    unwrapped = (accelerator.unwrap_model(each, keep_fp32_wrapper=False) for each in (model, twin))
    assert_close(*(each(IDS).logits for each in unwrapped), 0)


class Recursive(nn.Module):
    def forward(self, x, depth=2):
        return (self(x, depth - 1) if depth else x).sin()


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
def test_an_owner_that_calls_itself_applies_its_edit_once(way):
    x, edit = torch.randn(3), gs.insert_after(gs.op("sin", within=Recursive), lambda h: h + 1)
    assert_close(way(Recursive(), edit)(x), ((x.sin() + 1).sin() + 1).sin() + 1)
