"""What edits cost in training, and on how many architectures folding and pruning work."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.models import llama
from benchmarks.timing import Row, Settings, assert_agree, ratio

TORCHVISION = (
    "resnet18 resnext50_32x4d mobilenet_v2 mobilenet_v3_small efficientnet_b0 regnet_y_400mf mnasnet0_5 densenet121 "
    "shufflenet_v2_x0_5 googlenet"
)
TIMM = (
    "resnet10t seresnet18 resnest14d res2net50_26w_4s skresnet18 ghostnet_050 lcnet_035 tinynet_e mobilevit_xxs "
    "repvgg_a0 dla34 mobilenetv4_conv_small_035"
)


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


def _architectures(settings: Settings) -> Iterator[tuple[str, nn.Module]]:
    import timm
    import torchvision

    builders = dict.fromkeys(TORCHVISION.split(), torchvision.models.get_model)
    for name, build in list((builders | dict.fromkeys(TIMM.split(), timm.create_model)).items())[
        : settings.size(1, 99)
    ]:
        model = build(name, num_classes=5, **{"init_weights": False} if name == "googlenet" else {})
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


PARTS = (varying_lengths, architectures)
