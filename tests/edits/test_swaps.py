"""Modules that are swapped after an edit, as PEFT does."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close

X = torch.linspace(-1, 1, 8).view(2, 4)


def _block():
    return nn.Sequential(OrderedDict(up=nn.Linear(4, 4), act=nn.Tanh()))


def _net():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), block=_block()))


def _lora(model, *targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets), init_lora_weights=False))


def _step(model):
    (output := model(X)).sum().backward()
    return output, [p.grad for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    ("edit", "target"),
    [
        (lambda: gs.replace("fc", nn.Linear(4, 4)), "fc"),
        (lambda: gs.replace("fc#0", nn.Linear(4, 4)), "fc"),
        (lambda: gs.wrap("fc", lambda m: lambda x: m(x).tanh()), "fc"),
        (lambda: gs.replace("block", _block()), "block.up"),
        (lambda: gs.wrap("block", lambda m: nn.Sequential(m.up, nn.ReLU())), "block.up"),
    ],
)
@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy])
def test_an_adapter_that_would_never_run_raises(edit, target, copied):
    model = _lora(copied(gs.rewrite(_net(), edit())), target)
    with pytest.raises(gs.GraphSurgeonError, match=rf"`{target}(#0)?` was swapped.*gs.apply"):
        model(X)


def test_a_trainable_module_at_a_removed_site_raises():
    model = gs.rewrite(_net(), gs.remove("fc"))
    model.fc = nn.Linear(4, 4)
    with pytest.raises(gs.GraphSurgeonError, match="`fc` was swapped"):
        model(X)


@pytest.mark.parametrize(("way", "target"), [(gs.apply, "fc"), (gs.rewrite, "gs_edits.0")])
def test_an_adapter_on_the_replacement_trains(way, target):
    new, twin = nn.Linear(4, 4), _net()
    twin.fc = copy.deepcopy(new)
    assert_close(_step(_lora(way(_net(), gs.replace("fc", new)), target)), _step(_lora(twin, "fc")))


def test_an_adapter_inside_a_wrapped_block_trains():
    model, twin = gs.rewrite(_net(), gs.wrap("block", lambda m: nn.Sequential(m, nn.Tanh()))), _net()
    twin.block = nn.Sequential(twin.block, nn.Tanh())
    assert_close(_step(_lora(model, "up")), _step(_lora(twin, "up")))


@pytest.mark.parametrize("way", [gs.apply, gs.rewrite])
@pytest.mark.parametrize("site", ["encoder.block.0", "decoder.block.1"])
def test_the_advice_for_a_block_that_returns_a_tuple_works(way, site):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=3, num_heads=2, decoder_start_token_id=0, eos_token_id=None
    )
    twin = copy.deepcopy(model := transformers.T5ForConditionalGeneration(config).eval())
    twin.get_submodule(site).register_forward_hook(lambda _, args, output: (args[0], *output[1:]))
    with pytest.raises(gs.GraphSurgeonError, match="returns a tuple") as caught:
        way(model, gs.remove(site))
    model = way(model, eval(str(caught.value).rpartition("items: ")[2].rstrip(".")))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(each.generate(torch.tensor([[3, 4, 5]]), **options).logits for each in (model, twin)), 1e-5)
