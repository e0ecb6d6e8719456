"""TRL's and PEFT's own trainers on rewritten models, each beside a twin that is edited by hand."""

import pytest
import torch

import graphsurgeon as gs
from tests.trainers.tiny import llama, logged, text, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
with_and_without_lora = pytest.mark.parametrize("lora", [False, True])


def _sft(model, folder, lora=False, length=5, **settings):
    generator = torch.Generator().manual_seed(0)
    rows = [{"text": text(generator, length + number)} for number in range(16)]
    options = {"peft_config": pytest.importorskip("peft").LoraConfig()} if lora else {}
    return logged(
        train("SFT", model, rows, folder, {"learning_rate": 0.01, **settings}, **options), "loss", "grad_norm"
    )


@with_and_without_lora
def test_sft_trains_the_edited_model(tmp_path, lora):
    twin = llama(tmp_path)
    for layer in twin.model.layers:
        layer.mlp.register_forward_hook(lambda module, args, out: -3 * out)
    expected = _sft(twin, tmp_path, lora)
    edited = gs.rewrite(llama(tmp_path), gs.insert_after("*.mlp", lambda out: -3 * out))
    torch.testing.assert_close(_sft(edited, tmp_path, lora), expected)
    assert not torch.allclose(_sft(llama(tmp_path), tmp_path, lora), expected, rtol=0.01)


def test_sft_refuses_an_edit_of_the_head_that_it_never_calls(tmp_path):
    edited = gs.rewrite(llama(tmp_path), gs.insert_after("lm_head", lambda out: 2 * out))
    edited(torch.tensor([[3, 4]]))
    with pytest.raises(gs.GraphSurgeonError, match="Cannot edit `lm_head`"):
        _sft(edited, tmp_path)
