"""What edits cost in training, and on how many architectures folding, pruning and loading work."""

import contextlib
import copy
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.models import llama
from benchmarks.scale import Block
from benchmarks.timing import Row, Settings, assert_agree, first_line, ratio

TORCHVISION = (
    "resnet18 resnext50_32x4d mobilenet_v2 mobilenet_v3_small efficientnet_b0 regnet_y_400mf mnasnet0_5 densenet121 "
    "shufflenet_v2_x0_5 googlenet"
)
TIMM = (
    "resnet10t seresnet18 resnest14d res2net50_26w_4s skresnet18 ghostnet_050 lcnet_035 tinynet_e mobilevit_xxs "
    "repvgg_a0 dla34 mobilenetv4_conv_small_035"
)
LANGUAGE_MODELS = "gpt2 llama mistral qwen2 qwen3 gemma2 phi gpt_neox opt bloom"
# What a new process does with each folder. It imports this library only for those that no config describes.
_RELOAD = """
import sys, pathlib, torch
def is_plain(folder):
    return (folder / "config.json").exists() and "graphsurgeon" not in (folder / "config.json").read_text()
def load(folder):
    if is_plain(folder):
        import transformers
        assert "graphsurgeon" not in sys.modules
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    from benchmarks.surgery import build, gs
    if (folder / "config.json").exists():
        import transformers
        config = transformers.AutoConfig.from_pretrained(folder)
        return gs.load(transformers.AutoModelForCausalLM.from_config(config), folder)
    if (folder / "surgery.json").exists():
        return gs.load(build(folder.name), folder)
    model = build(folder.name)
    import torch_pruning
    torch_pruning.DependencyGraph().build_dependency(model.eval(), example_inputs=x).load_pruning_history(history)
    model.load_state_dict(torch.load(folder / "state.pt"))
    return model
for folder in sorted(pathlib.Path(sys.argv[1]).glob("*/*"), key=lambda each: not is_plain(each)):
    try:
        x, expected, history = torch.load(folder / "check.pt")
        found = load(folder).eval()(x)
        torch.testing.assert_close(getattr(found, "logits", found), expected, rtol=1e-4, atol=1e-5)
        print("loaded", folder.parent.name, folder.name)
    except Exception as error:
        print(folder, repr(error)[:200], file=sys.stderr)
"""


class Gain(nn.Module):
    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) * 0.5


def _step(model: nn.Module, ids: Tensor) -> None:
    model(ids, labels=ids).loss.backward()
    model.zero_grad()


def varying_lengths(settings: Settings) -> Iterator[Row]:
    """Each batch has a new length. Contenders take turns batch by batch, and their first calls count."""
    model, edit = llama(settings), gs.wrap("*.layers.*.mlp", Gain)
    twin = copy.deepcopy(model)
    for layer in twin.model.layers:
        layer.mlp = Gain(layer.mlp)
    applied = gs.apply(copy.deepcopy(model), edit)
    models = {"by hand": twin, "gs.apply": applied, "gs.rewrite": gs.rewrite(model, edit)}
    models |= {"gs.optimize": gs.optimize(twin), "gs.compile": gs.compile(twin)}
    count, seconds = settings.size(4, 200), dict.fromkeys(models, 0.0)
    batches = [torch.randint(100, (2, 16 + int(n)), device=settings.device) for n in torch.randperm(count)]
    _step(twin, batches[0])
    for ids in batches:
        for name, each in sorted(models.items(), key=lambda _: torch.rand(())):
            start = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
                _step(each, ids)
            if not settings.is_cpu:
                torch.accelerator.synchronize()
            seconds[name] += time.perf_counter() - start
    for name in list(models)[1:]:
        note = f"{seconds['by hand']:.1f} s / {seconds[name]:.1f} s"
        yield Row(
            f"Llama, a first epoch of {count} lengths",
            f"speed of {name}",
            seconds["by hand"] / seconds[name],
            note=note,
        )
    steps = (lambda each=each: _step(each, batches[0]) for each in (twin, applied))
    yield ratio("Llama, one step", "speed of gs.apply", *steps, settings, None)


def build(name: str) -> nn.Module:
    import timm
    import torchvision

    builder = torchvision.models.get_model if name in TORCHVISION.split() else timm.create_model
    return builder(name, num_classes=5, **{"init_weights": False} if name == "googlenet" else {})


def _architectures(settings: Settings) -> Iterator[tuple[str, nn.Module]]:
    for name in f"{TORCHVISION} {TIMM}".split()[: settings.size(1, 99)]:
        model = build(name)
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.momentum = 1.0
            nn.init.uniform_(norm.weight, 0.5, 1)
            nn.init.normal_(norm.bias, std=0.2)
        with torch.no_grad():
            model(torch.randn(8, 3, 64, 64))  # With true statistics, every layer matters to the result.
        yield name, model.to(settings.device).eval()


def _count_norms(model: nn.Module) -> int:
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def _fuse_by_fx(model: nn.Module, x: Tensor) -> nn.Module:
    from torch.fx.experimental.optimization import fuse

    fused = fuse(model)
    fused.delete_all_unused_submodules()
    return fused


def _prune_by_peer(model: nn.Module, x: Tensor, path: str) -> None:
    import torch_pruning

    graph = torch_pruning.DependencyGraph().build_dependency(model, example_inputs=x)
    graph.get_pruning_group(model.get_submodule(path), torch_pruning.prune_conv_out_channels, idxs=[0, 1]).prune()


def _folds(fold: Callable[..., Any], model: nn.Module, x: Tensor) -> bool:
    folded = fold(copy.deepcopy(model), x)
    assert_agree(folded(x), model(x), 1e-2)
    left = sum(
        getattr(node, "target", None) is nn.functional.batch_norm
        for node in getattr(getattr(folded, "graph", None), "nodes", ())
    )
    return _count_norms(folded) + left < _count_norms(model)


def _prunes(prune: Callable[..., Any], model: nn.Module, x: Tensor) -> bool:
    """Two channels go from each of three convolutions, evenly spaced, and the model still runs."""
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Conv2d)]
    pruned = copy.deepcopy(model)
    for path in (paths[len(paths) * quarter // 4] for quarter in (1, 2, 3)):
        width = len(pruned.get_submodule(path).weight)
        prune(pruned, x, path)
        if len(pruned.get_submodule(path).weight) >= width:
            return False
    return pruned(x).shape == model(x).shape


def architectures(settings: Settings) -> Iterator[Row]:
    trials = {
        "gs.fold_batch_norm": (_folds, gs.fold_batch_norm),
        "gs.prune": (_prunes, lambda model, x, path: gs.prune(model, x, channels={path: [0, 1]})),
    }
    if settings.peers:
        trials |= {"torch.fx's fuser": (_folds, _fuse_by_fx), "Torch-Pruning": (_prunes, _prune_by_peer)}
    failed, count = {name: [] for name in trials}, 0
    for architecture, model in _architectures(settings):
        count += 1
        for name, (trial, tool) in trials.items():
            failed[name].append(architecture)
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # It counts as a failure.
                if trial(tool, model, torch.randn(2, 3, 64, 64, device=settings.device)):
                    failed[name].pop()
    for name, names in failed.items():
        yield Row(f"{count} architectures", f"on which {name} works", count - len(names), note=" ".join(names))


def _language_models(settings: Settings) -> Iterator[tuple[str, nn.Module]]:
    import transformers

    for name in LANGUAGE_MODELS.split()[: settings.size(1, 99)]:
        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
        more = {"intermediate_size": 256, "ffn_dim": 256, "word_embed_proj_dim": 64, "num_key_value_heads": 2}
        defaults = transformers.AutoConfig.for_model(name)
        sizes |= {key: n for key, n in (more | {"head_dim": 16}).items() if key in vars(defaults)}
        yield name, transformers.AutoModelForCausalLM.from_config(type(defaults)(**sizes)).eval()


def _inner_layers(model: nn.Module) -> list[str]:
    """The convolutions of a vision model, or the layers that widen a language model's MLPs."""
    if not hasattr(model, "config"):
        return [path for path, module in model.named_modules() if isinstance(module, nn.Conv2d)]
    widths = {path: getattr(m, "out_features", getattr(m, "nf", 0)) for path, m in model.named_modules()}
    return [path for path, width in widths.items() if width == 4 * model.config.hidden_size]


def _quarter(model: nn.Module, x: Tensor, folder: Path) -> None:
    gs.save(gs.prune(model, x, channels={nn.Conv2d if x.ndim == 4 else tuple(_inner_layers(model)): 0.25}), folder)


def _quarter_by_peer(model: nn.Module, x: Tensor, folder: Path) -> Any:
    """It rebuilds a vision model from its history. A language model gets the config that its user would write."""
    import torch_pruning

    layers = [model.get_submodule(path) for path in _inner_layers(model)]
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    if not hasattr(model, "config"):
        heads = [module for module in model.modules() if isinstance(module, nn.Linear)] or layers[-1:]
        pruner = torch_pruning.pruner.BasePruner(model, x, importance, pruning_ratio=0.25, ignored_layers=heads)
        pruner.step()
        torch.save(model.state_dict(), folder / "state.pt")
        return [(name, is_output, list(map(int, gone))) for name, is_output, gone in pruner.pruning_history()]
    graph, width = torch_pruning.DependencyGraph(), 4 * model.config.hidden_size
    graph.build_dependency(model, x, forward_fn=lambda model, x: model(x, use_cache=False).logits)
    for layer in (layer for layer in layers if len(layer.weight) == width):  # One that is tied has shrunk by its turn.
        group = graph.get_pruning_group(layer, torch_pruning.prune_linear_out_channels, list(range(width)))
        group.prune(importance(group).argsort()[: width // 4].tolist())
    for field in {"intermediate_size", "ffn_dim", "n_inner"} & vars(model.config).keys():
        setattr(model.config, field, width * 3 // 4)
    model.save_pretrained(folder)
    return None


def _count_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def round_trips(settings: Settings) -> Iterator[Row]:
    """A quarter of the channels go. A new process then loads the model, and has to get the same outputs."""
    tools = {"gs.prune": _quarter} | ({"Torch-Pruning": _quarter_by_peer} if settings.peers else {})
    names, kept = [], {tool: {} for tool in tools}
    with tempfile.TemporaryDirectory() as root:
        for name, original in (*_architectures(settings), *_language_models(settings)):
            names.append(name)
            x = torch.randint(100, (2, 7)) if hasattr(original, "config") else torch.randn(2, 3, 64, 64)
            for tool, prune in tools.items():
                (folder := Path(root, tool, name)).mkdir(parents=True)
                try:
                    with warnings.catch_warnings(action="ignore"):
                        history = prune(model := copy.deepcopy(original).cpu(), x, folder)
                    output = model.eval()(x)
                except Exception as error:  # It counts as a failure.
                    print(tool, name, first_line(error), file=sys.stderr)
                    continue
                kept[tool][name] = _count_weights(model) / _count_weights(original)
                if kept[tool][name] < 1:
                    torch.save((x, getattr(output, "logits", output).detach(), history), folder / "check.pt")
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        loaded = subprocess.check_output([sys.executable, "-c", _RELOAD, root], env=environment, text=True).splitlines()
    for tool in tools:
        failed = [name for name in names if f"loaded {tool} {name}" not in loaded]
        work = f"{len(names)} models, pruned by a quarter"
        yield Row(work, f"that load again after {tool}", len(names) - len(failed), note=" ".join(failed))
        if shares := {name: share for name, share in kept[tool].items() if name not in failed}:
            note = " ".join(f"{name} {share:.2f}" for name, share in shares.items())
            yield Row(work, f"median share of weights left by {tool}", statistics.median(shares.values()), note=note)


def perplexity(settings: Settings) -> Iterator[Row]:
    """The text is the Python Software Foundation's language reference, which ships with Python for `help`."""
    from pydoc_data.topics import topics

    import transformers

    if settings.offline or settings.small or settings.quick:
        return
    original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(settings.device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    paragraphs = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    rows = [ids[:64] for ids in tokenizer(list(paragraphs))["input_ids"] if len(ids) >= 64]
    rows = torch.tensor(rows, device=settings.device)[torch.randperm(len(rows), generator=torch.manual_seed(0))]
    batches, held_out = [{"input_ids": ids, "labels": ids} for ids in rows[:16].split(2)], rows[16:48].split(4)

    def row(name: str, model: nn.Module) -> Row:
        with torch.no_grad():
            loss = torch.stack([model(ids, labels=ids).loss for ids in held_out]).mean()
        return Row("distilgpt2, without a quarter of its MLP channels", f"perplexity {name}", float(loss.exp()))

    yield row("before", original)
    random = {f"transformer.h.{i}.mlp.c_fc": torch.rand(3072) for i in range(6)}
    for name in ("taylor", "activation", "magnitude", "random"):
        options = {"channels": {"*.c_fc": 0.25}, "importance": random if name == "random" else name, "batches": batches}
        yield row(f"by {name}", gs.prune(copy.deepcopy(original), rows[:1, :8], **options))


def folding_time(settings: Settings) -> Iterator[Row]:
    def seconds(depth: int) -> float:
        net, x = nn.Sequential(*(Block(16) for _ in range(depth))).eval(), torch.randn(4, 16, 256)
        gc.collect()
        start = time.process_time()
        gs.fold_batch_norm(net, x)
        return time.process_time() - start

    depth = settings.size(2, 20)
    few, many = zip(*((seconds(depth), seconds(10 * depth)) for _ in range(settings.size(1, 5))), strict=True)
    few, many = statistics.median(few), statistics.median(many)
    yield Row("Folding ten times the layers", "times as long", many / few, note=f"{many:.2f} s / {few:.2f} s")


PARTS = (varying_lengths, architectures, round_trips, perplexity, folding_time)
