"""Models that no test uses, against eager PyTorch: `python -m benchmarks.architectures [names] [--device cuda]`.

Each is traced, rerun on another input and optimized, in training and in eval mode. Outputs, gradients and buffers are
compared. In eval mode a sweep is compared too. It prints a Markdown table, and fails if any result is wrong.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.timing import assert_agree, first_line

Built = tuple[nn.Module, Tensor, dict[str, Any]]
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def _image(size: int = 64, channels: int = 3) -> Tensor:
    return torch.randn(2, channels, size, size)


def _ids() -> Tensor:
    return torch.randint(3, 50, (2, 8))


def _vision(name: str, **options: Any) -> Callable[[], Built]:
    return lambda: (torchvision.models.get_model(name, num_classes=5, **options), _image(), {})


def _timm(name: str, **options: Any) -> Callable[[], Built]:
    return lambda: (timm.create_model(name, num_classes=5, **options), _image(), {})


def _hf(kind: str, **options: Any) -> nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))


def _text(kind: str, **options: Any) -> Callable[[], Built]:
    mask = torch.tensor([[1] * 8, [1] * 6 + [0] * 2])
    return lambda: (_hf(kind, **TOKENS | SIZES | options), _ids(), {"attention_mask": mask})


MODELS: dict[str, Callable[[], Built]] = {
    **{
        f"torchvision {name}": _vision(name)
        for name in (
            "squeezenet1_1",
            "mobilenet_v2",
            "mobilenet_v3_small",
            "shufflenet_v2_x0_5",
            "efficientnet_b0",
            "regnet_y_400mf",
            "mnasnet0_5",
            "densenet121",
        )
    },
    "torchvision googlenet": _vision("googlenet", init_weights=False),
    "torchvision swin": lambda: (
        torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=5),
        _image(),
        {},
    ),
    "torchvision lraspp": lambda: (
        torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
        _image(),
        {},
    ),
    **{
        f"timm {name}": _timm(name)
        for name in (
            "convnext_atto",
            "ghostnet_050",
            "mobilevit_xxs",
            "pvt_v2_b0",
            "edgenext_xx_small",
            "test_nfnet",
            "poolformerv2_s12",
        )
    },
    "timm xcit": _timm("xcit_nano_12_p16_224", img_size=64),
    "timm eva02": _timm("eva02_tiny_patch14_224", img_size=64, patch_size=16, depth=2),
    "timm mlp-mixer": lambda: (
        timm.models.MlpMixer(5, 64, num_blocks=2, embed_dim=32, drop_path_rate=0.2),
        _image(),
        {},
    ),
    **{
        f"transformers {kind}": _text(kind)
        for kind in ("roberta", "albert", "deberta-v2", "electra", "gpt_neox", "bloom", "falcon", "phi")
    },
    "transformers opt": _text("opt", ffn_dim=48, word_embed_proj_dim=32, layerdrop=0.0),
    "transformers mistral": _text("mistral", num_key_value_heads=2, sliding_window=4),
    "transformers qwen3": _text("qwen3", num_key_value_heads=2, head_dim=8),
    "transformers gemma2": _text("gemma2", num_key_value_heads=2, head_dim=8, sliding_window=4),
    "transformers mixtral": _text("mixtral", num_key_value_heads=2, num_local_experts=4),
    "transformers mamba": _text("mamba", state_size=4),
    "transformers bart": lambda: (_hf("bart", **TOKENS, **SEQ2SEQ), _ids(), {"decoder_input_ids": _ids()}),
    "transformers whisper": lambda: (
        _hf("whisper", **TOKENS, **SEQ2SEQ, num_mel_bins=8, max_source_positions=8),
        torch.randn(2, 8, 16),
        {"decoder_input_ids": _ids()},
    ),
    "transformers clip": lambda: (_hf("clip_vision_model", **SIZES, image_size=32, patch_size=8), _image(32), {}),
    "diffusers unet": lambda: (
        diffusers.UNet2DModel(
            16,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            **BLOCKS,
        ),
        _image(16),
        {"timestep": torch.tensor([3, 500])},
    ),
    "diffusers conditional unet": lambda: (
        diffusers.UNet2DConditionModel(
            16,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **BLOCKS,
        ),
        _image(16, 4),
        {"timestep": 7, "encoder_hidden_states": torch.randn(2, 3, 8)},
    ),
    "diffusers vae": lambda: (
        diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **BLOCKS
        ),
        _image(16),
        {"sample_posterior": True},
    ),
    "diffusers dit": lambda: (
        diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8, num_embeds_ada_norm=10),
        _image(8, 4),
        {"timestep": torch.tensor([3, 5]), "class_labels": torch.tensor([1, 2])},
    ),
}


def _first(output: Any) -> Tensor:
    while not isinstance(output, Tensor):
        output = next(iter(output.values())) if isinstance(output, dict) else output[0]
    return output


def _observed(model: nn.Module, output: Any) -> list[Tensor]:
    result = _first(output)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = (result.flatten() * torch.linspace(-1, 2, result.numel(), device=result.device)).sum()
    grads = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return [result, torch.cat([grad.flatten() for grad in grads])]


def _buffers(model: nn.Module) -> list[Tensor]:
    return [buffer.double().nan_to_num() for buffer in model.buffers()]


def compare(feature: str, model: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> None:
    ours, eager, other = copy.deepcopy(model), copy.deepcopy(model), x.clone()
    other[0, ..., -2:] = other[1, ..., :2]
    torch.manual_seed(1)
    if feature == "sweep":
        with torch.no_grad():
            (found,) = gs.trace(ours, x, kwargs).sweep([{0: other}])
            torch.manual_seed(1)
            assert_agree(_first(found), _first(eager(other, **kwargs)), 1e-4)
        return
    found = gs.optimize(ours)(x, **kwargs) if feature == "optimize" else gs.trace(ours, x, kwargs)
    found = found.rerun({0: other}).output if feature == "rerun" else found.output if feature == "trace" else found
    torch.manual_seed(1)
    expected = eager(other if feature == "rerun" else x, **kwargs)
    assert_agree(_observed(ours, found), _observed(eager, expected), 1e-4)
    if feature != "rerun":
        assert_agree(_buffers(ours), _buffers(eager), 1e-4)


def verdict(feature: str, model: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", gs.FallbackWarning)
        for training in (False,) if feature == "sweep" else (False, True):
            try:
                compare(feature, model.train(training), x, kwargs)
            except Exception as error:
                return f"{'WRONG' if isinstance(error, AssertionError) else 'RAISES'}: {first_line(error)}"
    return f"falls back: {str(caught[0].message).partition(': ')[2]}" if caught else "exact"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models whose names contain one of these")
    parser.add_argument("--device", default="cpu")
    options, features, rows = parser.parse_args(), ("trace", "rerun", "optimize", "sweep"), []
    print(f"| Model | {' | '.join(features)} |\n{'|---' * (len(features) + 1)}|")
    for name, build in MODELS.items():
        if not options.names or any(part in name for part in options.names):
            torch.manual_seed(0)
            model, x, kwargs = build()
            kwargs = {key: v.to(options.device) if isinstance(v, Tensor) else v for key, v in kwargs.items()}
            rows.append([verdict(each, model.to(options.device), x.to(options.device), kwargs) for each in features])
            print(f"| {name} | {' | '.join(rows[-1])} |", flush=True)
    print(f"\n{sum(set(row) == {'exact'} for row in rows)} of {len(rows)} are exact throughout, without a fallback.")
    return any(cell.startswith(("WRONG", "RAISES")) for row in rows for cell in row)


if __name__ == "__main__":
    sys.exit(main())
