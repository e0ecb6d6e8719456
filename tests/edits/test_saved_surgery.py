"""Edited models on disk: rebuilt by `gs.load`, or loaded by `from_pretrained` from a config that has followed."""

import copy
import json

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.edits.test_fold_and_prune import NormAndChild, NormAndFunction, conv
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
X = torch.randn(2, 3, 4, 4)
IDS = torch.tensor([[3, 7, 1, 9, 4], [8, 2, 6, 11, 19]])


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.arange(8.0).view(8, 1, 1), persistent=False)

    def forward(self, x):
        return (x * self.gain).tanh()


def cnn(width=8):
    layers = [conv(3, 8, bias=False), nn.BatchNorm2d(8), Gain(), conv(8, 8, groups=2, bias=False), NormAndChild(8)]
    net = nn.Sequential(*layers, conv(8, width), NormAndFunction(width), nn.Softplus(), conv(width, 2))
    net(X)
    return net.eval()


def operated():
    net = gs.prune(cnn(), X, channels={"0": [0, 5], "5": 0.25})
    gs.apply(gs.fold_batch_norm(net, X), gs.remove("7"), gs.remove(gs.op("tanh", within=Gain)))
    return gs.prune(net, X, channels={"3": 0.25})


def test_one_call_rebuilds_a_model_that_can_be_saved_again(tmp_path, device):
    net = operated()
    gs.save(copy.deepcopy(net), tmp_path / "first")
    gs.save(gs.load(cnn(), tmp_path / "first"), tmp_path / "second")
    fresh = gs.load(cnn().to(device), tmp_path / "second")
    assert_close(fresh(X.to(device)).cpu(), net(X), 1e-3)
    assert repr(fresh) == repr(net)
    assert sorted(file.name for file in (tmp_path / "first").iterdir()) == ["model.safetensors", "surgery.json"]


def test_surgery_on_a_part_is_saved_with_the_whole(tmp_path):
    gs.save(net := nn.Sequential(operated()), tmp_path)
    assert_close(gs.load(nn.Sequential(cnn()), tmp_path)(X), net(X), 0)


def test_a_module_is_told_its_version(tmp_path):
    versions, net = [], cnn()
    net[1].register_load_state_dict_pre_hook(lambda _, __, ___, metadata, *rest: versions.append(metadata["version"]))
    gs.save(cnn(), tmp_path)
    gs.load(net, tmp_path)
    assert versions == [2]


def changed(index, layer):
    net = cnn()
    net[index] = layer.eval()
    return net


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cnn(10), r"`5`: its `weight` has the shape \[10, 8, 3, 3\]"),
        (lambda: changed(7, nn.ELU()), "`7`: it is a ELU"),
        (lambda: changed(8, conv(8, 2, bias=False)), "`8`: the model has no `8.bias`"),
        (lambda: cnn()[:8], "`8`: the model has no such layer"),
    ],
)
def test_a_record_that_does_not_fit_changes_nothing(build, message, tmp_path):
    gs.save(operated(), tmp_path)
    twin = copy.deepcopy(net := build())
    with pytest.raises(gs.GraphSurgeonError, match=message):
        gs.load(net, tmp_path)
    assert repr(net) == repr(twin)
    assert_close([net(X), net.state_dict()], [twin(X), twin.state_dict()], 0)


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "Upgrade"), ("{", "Cannot read"), ('{"format": 1}', "Cannot read")]
)
def test_a_record_that_cannot_be_read(text, message, tmp_path):
    gs.save(cnn(), tmp_path)
    (tmp_path / "surgery.json").write_text(text)
    with pytest.raises(gs.GraphSurgeonError, match=message):
        gs.load(cnn(), tmp_path)


@pytest.mark.parametrize(
    ("edit", "layer"), [(gs.replace("7", nn.ELU()), "7"), (gs.replace(gs.op("tanh", within=Gain), torch.sin), "2")]
)
def test_an_edit_that_holds_code_has_to_be_made_first(edit, layer, tmp_path):
    gs.save(net := gs.prune(gs.apply(cnn(), edit), X, channels={"0": 0.25}), tmp_path)
    with pytest.raises(gs.GraphSurgeonError, match=f"`{layer}`.*gs.apply first"):
        gs.load(cnn(), tmp_path)
    assert_close(gs.load(gs.apply(cnn(), edit), tmp_path)(X), net(X), 0)


def language_model(family, **more):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 8, "initializer_range": 0.2}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 48, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model(family, vocab_size=20, bos_token_id=0, eos_token_id=0, **sizes | more)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "channels", "fields"),
    [
        ("llama", {"*.gate_proj": 0.25}, {"intermediate_size": 36, "hidden_size": 48}),
        ("llama", {"*.q_proj": 0.25}, {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 6}),
        ("qwen2", {"*.q_proj": 0.5, "*.act_fn": 0.5}, {"num_key_value_heads": 1, "head_dim": 6}),
        ("gpt2", {"*.c_fc": 0.25}, {"n_inner": 144}),
    ],
)
def test_the_config_follows(family, channels, fields, tmp_path):
    model = gs.prune(language_model(family), IDS, channels=channels)
    before = {name: getattr(model.config, name, None) for name in fields}
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()).items() >= fields.items()
    assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits, 1e-5)
    assert {name: getattr(model.config, name, None) for name in fields} == before


def test_the_config_follows_depth_and_width_together(tmp_path):
    model = language_model("llama", num_hidden_layers=3)
    gs.prune(model, IDS, channels={"*.up_proj": 0.5})
    gs.prune(model, IDS, blocks={"model.layers.*": 0.3}, importance={f"model.layers.{i}": i for i in range(3)})
    gs.save(model, tmp_path)
    for loaded in (
        type(model).from_pretrained(tmp_path),
        gs.load(language_model("llama", num_hidden_layers=3), tmp_path),
    ):
        assert_close(loaded(IDS).logits, model(IDS).logits, 1e-5)


@pytest.mark.parametrize(
    ("family", "channels"), [("llama", {"model.layers.0.mlp.up_proj": 0.25}), ("gpt2", {"*.c_attn": 0.25})]
)
def test_sizes_that_no_config_can_state_load_only_by_their_record(family, channels, tmp_path):
    model = gs.prune(language_model(family), IDS, channels=channels)
    model.save_pretrained(tmp_path, max_shard_size="40kB")
    with pytest.raises(ValueError, match=r"graphsurgeon edited `.*\.0\..*gs\.load"):
        type(model).from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    assert_close(gs.load(language_model(family), tmp_path)(IDS).logits, model(IDS).logits, 0)


@pytest.mark.parametrize("swap", [nn.Tanh(), nn.Sequential(nn.Softplus(), nn.Tanh())], ids=["leaf", "parts"])
def test_a_weightless_layer_that_was_swapped_by_hand_is_missed(swap, tmp_path):
    net, fresh = cnn(), cnn()
    net[7] = swap
    gs.save(net, tmp_path)
    with pytest.raises(gs.GraphSurgeonError, match=r"does not fit `7`.*Make it before gs.load"):
        gs.load(fresh, tmp_path)
    fresh[7] = swap
    assert_close(gs.load(fresh, tmp_path)(X), net(X))


@pytest.mark.parametrize(
    ("family", "more", "blocks"),
    [
        ("gpt_neox", {}, "gpt_neox.layers.*"),  # Its head is saved under another name.
        ("mixtral", {"num_local_experts": 2}, "model.layers.*"),  # Its experts are saved one by one.
        ("bloom", {}, "transformer.h.*"),  # Its blocks give tuples.
    ],
)
def test_a_pretrained_model_loads_both_ways(family, more, blocks, tmp_path):
    (first := language_model(family, **more)).save_pretrained(tmp_path / "first")
    load = type(first).from_pretrained
    model = gs.prune(load(tmp_path / "first"), IDS, blocks={blocks: 0.5})
    model.save_pretrained(tmp_path / "pruned")
    block = first.get_submodule(*model.gs_report.removed)
    block.register_forward_hook(lambda _, args, out: (args[0], *out[1:]) if isinstance(out, tuple) else args[0])
    for each in (model, load(tmp_path / "pruned"), gs.load(language_model(family, **more), tmp_path / "pruned")):
        assert_close(each(IDS).logits, first(IDS).logits, 1e-5)


def test_the_config_follows_beside_a_parametrized_layer(tmp_path):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.Wav2Vec2Config(conv_dim=[4], conv_stride=[2], conv_kernel=[2], num_conv_pos_embeddings=4, **sizes)
    model, sound = hf.Wav2Vec2Model(config).eval(), torch.randn(1, 40)
    gs.prune(model, sound, blocks={"encoder.layers.*": 0.5}).save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(sound)[0], model(sound)[0], 1e-5)
