"""Language models that have lost a block: decoding with a cache, saving, loading and resuming."""

import copy
import pickle

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
both_ways = pytest.mark.parametrize("way", [gs.apply, gs.rewrite])

TOKENS = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.5}
SIZES = {"hidden_size": 8, "num_hidden_layers": 3, "intermediate_size": 16, **TOKENS}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, **SIZES}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**HEADS),
    "gpt2": lambda **more: hf.GPT2Config(n_embd=8, n_layer=3, n_head=2, n_positions=16, **TOKENS, **more),
    "windows": lambda: hf.Gemma2Config(head_dim=4, **HEADS, **WINDOWS),
    "mamba": lambda: hf.MambaConfig(state_size=2, **SIZES),
}
BLOCKS = {"llama": "model.layers", "gpt2": "transformer.h", "windows": "model.layers", "mamba": "backbone.layers"}
IDS = torch.tensor([[3, 7, 1, 9, 4, 12, 5], [8, 2, 6, 11, 19, 3, 1]])


def build(family="llama", **options):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(CONFIGS[family](**options)).eval()


def without(family, *numbers):
    model = build(family)
    for number in numbers:
        model.get_submodule(f"{BLOCKS[family]}.{number}").register_forward_hook(lambda _, args, __: args[0])
    return model


def decoded(model, name="past_key_values"):
    outputs = [model(IDS[:, :4], use_cache=True)]
    for position in range(4, 7):
        outputs.append(model(IDS[:, position, None], use_cache=True, **{name: outputs[-1][name]}))
    return torch.cat([output.logits for output in outputs], 1)


@both_ways
@pytest.mark.parametrize("numbers", [(0,), (1,), (0, 2)])
@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_a_cache_gives_what_the_whole_sequence_does(way, family, numbers):
    model = way(build(family), gs.remove([f"{BLOCKS[family]}.{number}" for number in numbers]))
    found = decoded(model, "cache_params" if family == "mamba" else "past_key_values")
    assert_close(found, without(family, *numbers)(IDS, use_cache=False).logits, 1e-4)


@both_ways
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_on_a_padded_batch(way, options):
    model, mask = way(build(), gs.remove("model.layers.0")), (torch.arange(7) >= torch.tensor([[0], [2]])).long()
    given = {"attention_mask": mask, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = without("llama", 0).generate(IDS, **given, **options)
    assert_close(model.generate(IDS, **given, **options).logits, expected.logits, 1e-4)


class Skip(nn.Module):
    def forward(self, hidden, **_):
        return hidden.tanh()


@both_ways
@pytest.mark.parametrize(
    "edit",
    [
        gs.replace("model.layers.0", lambda hidden, **_: hidden.tanh()),
        gs.replace(["model.layers.0", "model.layers.2"], Skip()),
        gs.replace("model.layers.0.self_attn", lambda hidden_states, **_: (hidden_states, None)),
        gs.remove("model.layers.0#0"),
        gs.wrap("model.layers.0", lambda block: lambda *args, **kwargs: 2 * block(*args, **kwargs)),
    ],
)
@torch.no_grad()
def test_whatever_takes_a_blocks_place_keeps_the_cache_in_step(way, edit):
    model = way(build(), copy.deepcopy(edit))
    assert_close(decoded(model), model(IDS, use_cache=False).logits, 1e-4)


@both_ways
def test_a_block_that_would_write_to_anothers_slot_raises(way):
    model = build()
    model = way(model, gs.replace("model.layers.0", copy.deepcopy(model.model.layers[1])))
    assert model(IDS, use_cache=False).logits.isfinite().all()
    with pytest.raises(gs.GraphSurgeonError, match=r"`model.layers.0` uses slot 1.*`layer_idx` 0"):
        decoded(model)


@both_ways
@pytest.mark.parametrize("family", CONFIGS)
def test_a_saved_model_loads_without_the_block(way, family, tmp_path):
    model, expected = way(build(family), gs.remove(f"{BLOCKS[family]}.0")), without(family, 0)(IDS).logits
    keys = list(model.state_dict())
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "copy")
    model.save_pretrained(tmp_path / "given", state_dict=model.state_dict())
    for folder in ("copy", "given"):
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert loaded.config.num_hidden_layers == 2
        assert_close(loaded(IDS).logits, expected, 1e-5)
    assert list(model.state_dict()) == keys and model.config.num_hidden_layers == 3
    assert_close(model(IDS).logits, expected, 1e-5)


@pytest.mark.parametrize("second", [gs.apply, gs.rewrite])
def test_removals_add_up_also_from_inside_a_model(second, tmp_path):
    gs.apply((model := build()).model, gs.remove("layers.0"))
    second(model, gs.remove("model.layers.2")).save_pretrained(tmp_path)
    assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path)(IDS).logits, without("llama", 0, 2)(IDS).logits, 1e-5)


@both_ways
def test_keys_load_with_and_without_gaps(way, tmp_path):
    model, load = way(build(), gs.remove("model.layers.0")), pytest.importorskip("safetensors.torch").load_file
    for parameter in model.parameters():
        parameter.detach().mul_(1.5)
    model.save_pretrained(tmp_path)
    for state in (model.state_dict(), saved := load(tmp_path / "model.safetensors")):
        (fresh := way(build(), gs.remove("model.layers.0"))).load_state_dict(state)
        assert_close(fresh(IDS).logits, model(IDS).logits, 0)
    with pytest.raises(gs.GraphSurgeonError, match="Load all blocks in one call"):
        fresh.load_state_dict({key: value for key, value in saved.items() if ".0." in key}, strict=False)


@both_ways
@pytest.mark.parametrize(
    ("options", "edit"),
    [
        ({"scale_attn_by_inverse_layer_idx": True}, gs.remove("transformer.h.0")),
        ({}, gs.remove("transformer.h.0.mlp")),
        ({}, gs.replace("transformer.h.0.mlp.act", nn.Tanh())),
        ({}, gs.insert_after(gs.op("add", within="transformer.h.0"), torch.tanh)),
    ],
)
def test_what_no_config_can_state_does_not_load_as_another_model(way, options, edit, tmp_path):
    way(build("gpt2", **options), edit).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"graphsurgeon edited `.*transformer\.h\.0.*transformers_weights=None"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path, transformers_weights=None).config.n_layer == 3


def test_edits_that_leave_what_the_class_builds_still_load(tmp_path):
    model = gs.apply(build("gpt2"), gs.remove(nn.Dropout), gs.replace("transformer.ln_f", nn.LayerNorm(8)))
    model.save_pretrained(tmp_path)
    assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits, 1e-6)


@both_ways
def test_the_trainer_resumes_from_a_checkpoint_without_the_block(way, tmp_path, request):
    state = pytest.importorskip("accelerate.state")
    request.addfinalizer(lambda: state.AcceleratorState._reset_state(reset_partial_state=True))

    def trained(folder, resume=None):
        options = {"per_device_train_batch_size": 2, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
        arguments = hf.TrainingArguments(tmp_path / folder, max_steps=4, learning_rate=0.01, report_to=[], **options)
        model = way(build(), gs.remove("model.layers.0"))
        hf.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train(resume)
        return model.eval()(IDS).logits

    expected = trained("first")
    assert_close(trained("second", str(tmp_path / "first/checkpoint-2")), expected, 1e-4)
    assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path / "first/checkpoint-4")(IDS).logits, expected, 1e-5)


def test_a_folded_model_does_not_load_with_new_norms(tmp_path):
    model = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")).eval()
    gs.fold_batch_norm(model, torch.randn(1, 3, 16, 16)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"graphsurgeon edited `embedder\.embedder\.normalization`"):
        hf.ResNetModel.from_pretrained(tmp_path)
