"""Models that no test uses, against eager PyTorch: `python -m benchmarks.architectures [names] [--device cuda]`.

Each is traced, rerun on another input and optimized, in training and in eval mode. Outputs, gradients and buffers are
compared. In eval mode a sweep is compared too. Then features are combined, each against a model that was changed by
hand, and each combination is drawn and profiled. It prints a Markdown table and its counts, and fails if any result is
wrong or crashes. A warning or a refusal that gives its reason is counted apart.
"""

import argparse
import copy
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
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


class Idle(Exception):
    """The model gives the feature nothing to do."""


@dataclass
class Case:
    """Two copies of a model. What a feature does to `ours` is done to `eager` by hand."""

    ours: nn.Module
    eager: nn.Module
    x: Tensor
    kwargs: dict[str, Any]

    @property
    def other(self) -> Tensor:
        other = self.x.clone()
        other[0, ..., -2:] = other[1, ..., :2]
        return other

    def seeded(self, call: Callable[..., Any]) -> Any:
        torch.manual_seed(1)
        return call(self.x, **self.kwargs)

    def traced(self, module: nn.Module | None = None) -> gs.Run:
        torch.manual_seed(1)
        return gs.trace(self.ours if module is None else module, self.x, self.kwargs)

    def check(self, found: Any, plain: Callable[..., Any] | None = None) -> None:
        """`found` comes from the latest call, which was seeded."""
        random = torch.get_rng_state()
        expected = self.seeded(self.eager if plain is None else plain)
        if not torch.equal(random, torch.get_rng_state()):
            raise AssertionError("The random state differs")
        assert_agree(_observed(self.ours, found), _observed(self.eager, expected), 1e-4)
        assert_agree(_buffers(self.ours), _buffers(self.eager), 1e-4)

    def layers(self) -> list[str]:
        """The convolutions and linear layers that run, from the middle one on."""
        paths = {
            module: path for path, module in self.eager.named_modules() if isinstance(module, (nn.Conv2d, nn.Linear))
        }
        called: dict[str, None] = {}
        hooks = [each.register_forward_hook(lambda m, *_: called.setdefault(paths[m])) for each in paths]
        with torch.no_grad():
            self.seeded(self.eager)
        for hook in hooks:
            hook.remove()
        return list(called)[len(called) // 2 :]

    def edit(self) -> None:
        """One layer gets a successor, and the op inside an earlier one gets another."""
        first, second = self.layers()[:2]
        op = "linear" if isinstance(self.ours.get_submodule(first), nn.Linear) else "conv2d"
        gs.apply(self.ours, gs.insert_after(second, nn.Softsign()), gs.insert_after(gs.op(op, within=first), torch.sin))
        self.eager.get_submodule(second).register_forward_hook(lambda _, __, h: nn.functional.softsign(h))
        self.eager.get_submodule(first).register_forward_hook(lambda _, __, h: h.sin())

    def prune(self) -> None:
        """Two channels of the first of four layers that allows it. `gs.prune` checks the result itself."""
        refusals = []
        for layer in self.layers()[:4]:
            try:
                gs.prune(self.ours, self.x, self.kwargs, channels={layer: [0, 1]})
            except gs.GraphSurgeonError as refusal:
                refusals.append(refusal)
                continue
            if _size(self.ours) >= _size(self.eager):
                raise AssertionError("The pruned model is no smaller")
            self.eager = copy.deepcopy(self.ours)
            return
        raise refusals[0]

    def modes(self) -> Iterator[None]:
        for training in (False, True):
            self.ours.train(training)
            self.eager.train(training)
            yield


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _trace(case: Case) -> None:
    for _ in case.modes():
        case.check(case.traced().output)


def _rerun(case: Case) -> None:
    for _ in case.modes():
        found = case.traced().rerun({0: case.other}).output
        torch.manual_seed(1)
        assert_agree(_observed(case.ours, found), _observed(case.eager, case.eager(case.other, **case.kwargs)), 1e-4)


def _optimize(case: Case) -> None:
    for _ in case.modes():
        case.check(case.seeded(gs.optimize(case.ours)))


@torch.no_grad()
def _sweep(case: Case) -> None:
    (found,) = case.traced().sweep([{0: case.other}])
    torch.manual_seed(1)
    assert_agree(_first(found), _first(case.eager(case.other, **case.kwargs)), 1e-4)


def _compile(case: Case) -> nn.Module:
    """Two calls on one input, as in R-Drop. With one, `gs.compile` would find nothing to gain and step aside."""

    def twice(model: nn.Module) -> Callable[..., Tensor]:
        return lambda x, **kwargs: _first(model(x, **kwargs)) + _first(model(x, **kwargs)).sin()

    step, plain = gs.compile(twice(case.ours)), twice(case.eager)
    for _ in case.modes():
        case.check(case.seeded(step), plain)
        if not (step.gs_report.changed or step.gs_report.fallback or case.ours.training):
            raise Idle(step.gs_report.refused[0])
    return step


def _compile_pruned(case: Case) -> None:
    case.prune()
    _look_at(case, _compile(case), case.ours)


def _checkpoint_edited(case: Case) -> None:
    """The budget is halfway to the lowest peak. Gradients exist already, or they would be most of that."""
    case.edit()
    for parameter in case.ours.parameters():
        parameter.grad = torch.zeros_like(parameter)
    case.ours.train()
    case.eager.train()
    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        case.check(case.seeded(lowest := gs.checkpoint(case.ours, budget=0.01, strict=False)))
    small = gs.checkpoint(case.ours, budget=(lowest.gs_report.peak_bytes + lowest.gs_report.plain_bytes) // 2)
    for _ in range(2):  # The first call plans, and the second follows the plan.
        case.check(case.seeded(small))
    if not small.gs_report.recomputed:
        raise Idle("no plan lowers the peak")
    _look_at(case, small, small)


def _fold(case: Case) -> None:
    """A new norm is all but the identity, so each first gets the statistics of the example."""
    norms = [module for module in case.ours.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        raise Idle("no batch norm")
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        case.seeded(case.ours.train())
    case.eager.load_state_dict(case.ours.eval().state_dict())
    for model in (case.ours, case.eager):  # In float32 the rounding grows from norm to norm.
        model.double()
    case.x = case.x.double()
    gs.fold_batch_norm(case.ours, case.x, case.kwargs)
    found, expected = (_first(model(case.other, **case.kwargs)) for model in (case.ours, case.eager))
    assert_agree(found, expected, 1e-6)
    if set(norms) <= set(case.ours.modules()):
        raise Idle("no norm follows a layer")
    _look_at(case, None, case.ours)


def _sweep_edited(case: Case) -> None:
    case.edit()
    _sweep(case)
    _look_at(case, None, case.ours)


def _look_at(case: Case, rewritten: nn.Module | None, module: nn.Module) -> None:
    """A picture of what a rewrite did, and a picture, a page and a profile of a run."""
    run = case.traced(module)
    state = [torch.get_rng_state(), *_buffers(module)]
    for thing in (run,) if rewritten is None or rewritten.gs_report.fallback else (run, rewritten):
        if b"<svg" not in gs.draw(thing).pipe("svg"):
            raise AssertionError("The picture is no SVG")
    with tempfile.TemporaryDirectory() as folder:
        gs.draw(run, Path(folder, "run.html"))
    if gs.profile(run, repeats=1).total["flops"] != run.report.flops:
        raise AssertionError("The profile has other FLOPs than the run")
    assert_agree([torch.get_rng_state(), *_buffers(module)], state, 0)


CHECKS: dict[str, Callable[[Case], Any]] = {
    "trace": _trace,
    "rerun": _rerun,
    "optimize": _optimize,
    "sweep": _sweep,
    "compile": _compile,
    "compile, pruned": _compile_pruned,
    "checkpoint, edited": _checkpoint_edited,
    "fold": _fold,
    "sweep, edited": _sweep_edited,
}


def verdict(check: Callable[[Case], Any], case: Case) -> str:
    """Its words before the colon are what is counted."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", gs.FallbackWarning)
        try:
            check(case)
        except Idle as reason:
            return f"idle: {reason}"
        except gs.GraphSurgeonError as error:
            return f"refuses: {str(error).splitlines()[0]}"
        except Exception as error:
            traceback.print_exc()
            return f"{'WRONG' if isinstance(error, AssertionError) else 'RAISES'}: {first_line(error)}"
    return f"warns: {str(caught[0].message).splitlines()[0]}" if caught else "exact"


def _print_row(*cells: str, is_heading: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * is_heading, flush=True)


def _print_counts(rows: dict[str, list[str]], columns: list[str]) -> None:
    _print_row("Library", *columns, is_heading=True)
    for library in (*dict.fromkeys(name.split()[0] for name in rows), ""):
        cells = zip(*(row for name, row in rows.items() if name.startswith(library)), strict=True)
        counts = (Counter(cell.partition(":")[0] for cell in column).most_common() for column in cells)
        _print_row(library or "all", *(", ".join(f"{count} {word}" for word, count in each) for each in counts))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models whose names contain one of these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check", action="append", choices=CHECKS, help="only this column; may be repeated")
    options, rows = parser.parse_args(), {}
    columns = options.check or list(CHECKS)
    _print_row("Model", *columns, is_heading=True)
    for name, build in MODELS.items():
        if not options.names or any(part in name for part in options.names):
            torch.manual_seed(0)
            model, x, kwargs = build()
            model, x = model.eval().to(options.device), x.to(options.device)
            kwargs = {key: v.to(options.device) if isinstance(v, Tensor) else v for key, v in kwargs.items()}
            rows[name] = [
                verdict(CHECKS[column], Case(copy.deepcopy(model), copy.deepcopy(model), x, kwargs))
                for column in columns
            ]
            _print_row(name, *rows[name])
    print()
    _print_counts(rows, columns)
    return any(cell.startswith(("WRONG", "RAISES")) for row in rows.values() for cell in row)


if __name__ == "__main__":
    sys.exit(main())
