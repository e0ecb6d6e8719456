"""Edited models under a trainer that assigns its own `forward`, which calls the backbone and reads the head."""

import copy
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


def test_a_call_before_the_edits_are_renewed_raises(tmp_path):
    model, twin = _pair(tmp_path)
    model = copy.deepcopy(model)
    model.forward = types.MethodType(lambda self, ids: self.model(ids)[0], model)
    assert model.model.embed_tokens(IDS).shape == (1, 3, 32) and model.lm_head(torch.ones(32)).shape == (64,)
    with pytest.raises(gs.GraphSurgeonError, match=r"replaced after gs.apply.*model.eval\(\)"):
        model(IDS)
    assert_close(model.eval()(IDS), twin.model(IDS)[0], 1e-6)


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
