"""Per-sample gradients beside vmap, batched autograd, Opacus and a loop; and TCAV beside Captum."""

import copy
import itertools
import math
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import graphsurgeon as gs
from benchmarks.models import distilgpt2, resnet18
from benchmarks.timing import Row, Settings, once, peer, ratio


class CellModel(nn.Module):
    """The log-probability of a sequence of bits."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(2, 64), nn.Linear(64, 2)

    def forward(self, x: Tensor) -> Tensor:
        state, previous, total = torch.zeros(len(x), 64, device=x.device), torch.zeros_like(x[:, 0]), 0
        for step in x.unbind(1):
            state = self.cell(previous, state)
            total, previous = total + (self.head(state).log_softmax(1) * step).sum(1), step
        return total


class Classifier(nn.Module):
    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.body(x)
        features = features[0] if isinstance(features, tuple) else features
        return self.head(features.mean(1) if features.ndim == 3 else features).log_softmax(1)[:, 0]


def models() -> dict[str, tuple[nn.Module, Tensor]]:
    convolutions = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))
        for a, b in ((3, 32), (32, 64), (64, 128))
    ]
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    return {
        "GRU cell loop": (CellModel(), F.one_hot(torch.randint(2, (256, 32))).float()),
        "LSTM": (Classifier(nn.LSTM(64, 128, batch_first=True), 128), torch.randn(64, 32, 64)),
        "CNN": (Classifier(nn.Sequential(*convolutions, nn.Flatten()), 2048), torch.randn(64, 3, 32, 32)),
        "transformer": (
            Classifier(nn.Sequential(nn.Embedding(1000, 128), *blocks), 128),
            torch.randint(1000, (32, 32)),
        ),
    }


def by_loop(model: nn.Module, x: Tensor) -> list[Tensor]:
    rows = [torch.autograd.grad(model(sample[None]), list(model.parameters())) for sample in x]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def by_vmap(model: nn.Module, x: Tensor) -> list[Tensor]:
    slope = torch.func.grad(lambda weights, sample: torch.func.functional_call(model, weights, (sample[None],))[0])
    return list(torch.vmap(slope, (None, 0))({n: p.detach() for n, p in model.named_parameters()}, x).values())


def by_batched_autograd(model: nn.Module, x: Tensor) -> Any:
    return torch.autograd.grad(
        model(x), list(model.parameters()), torch.eye(len(x), device=x.device), is_grads_batched=True
    )


def by_opacus(model: nn.Module, x: Tensor, mode: str) -> Any:
    """Opacus swaps in recurrent and attention layers of its own, so its results are not compared."""
    wrapped: list[Any] = []

    def work() -> Any:
        if not wrapped:
            from opacus.grad_sample import wrap_model
            from opacus.layers.dp_rnn import DPGRUCell
            from opacus.validators import ModuleValidator

            twin = ModuleValidator.fix(copy.deepcopy(model))
            if isinstance(twin, CellModel):
                twin.cell = DPGRUCell(2, 64, True).to(x.device)
            wrapped.append(wrap_model(twin, mode, loss_reduction="sum"))
        wrapped[0].zero_grad(set_to_none=True)
        wrapped[0](x).sum().backward()
        return [parameter.grad_sample for parameter in wrapped[0].parameters()]

    return work


def per_sample(settings: Settings) -> Iterator[Row]:
    warnings.simplefilter("ignore", UserWarning)  # The peers' own.
    warnings.simplefilter("error", gs.FallbackWarning)
    for name, (model, x) in models().items():
        x = x[: settings.size(4, None)]
        model, x, title = model.to(settings.device), x.to(settings.device), f"per-sample gradients, {name}"

        def ours(model: nn.Module = model, x: Tensor = x) -> list[Tensor]:
            return list(gs.per_sample_grads(model, x).values())

        def plain(model: nn.Module = model, x: Tensor = x) -> Any:
            return torch.autograd.grad(model(x).sum(), list(model.parameters()))

        def matrix(model: nn.Module = model, x: Tensor = x) -> Tensor:
            return gs.per_sample_grads(model, x).matrix()

        plain()
        start = time.perf_counter()
        ours()
        yield Row(title, "first call, seconds", time.perf_counter() - start)
        yield ratio(title, "matrix, in plain passes", matrix, plain, settings, None)
        yield ratio(title, "speedup over a loop", partial(by_loop, model, x), ours, settings)
        yield from peer(title, "speedup over vmap(grad)", partial(by_vmap, model, x), ours, settings)
        yield from peer(title, "speedup over is_grads_batched", partial(by_batched_autograd, model, x), ours, settings)
        for mode in ("hooks", "functorch", "ew"):
            yield from peer(title, f"speedup over Opacus, {mode}", by_opacus(model, x, mode), ours, settings, None)


def token_losses(model: nn.Module, ids: Tensor) -> Tensor:
    logits = model(ids, use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none").view(len(ids), -1).sum(1)


def memory_of_norms(settings: Settings) -> Iterator[Row]:
    model, _ = distilgpt2(settings)
    for shape in ((8, 32), (4, 128)):
        ids = torch.randint(50_000, shape, device=settings.device)

        def losses(ids: Tensor = ids) -> Tensor:
            return token_losses(model, ids)

        found = gs.benchmark(
            lambda losses=losses, ids=ids: gs.per_sample_grads(losses, ids).norms(),
            lambda losses=losses: torch.autograd.grad(losses().sum(), list(model.parameters())),
            seconds=0,
            check=False,
        )
        title, (ours, plain) = f"norms on distilgpt2, {shape[0]} x {shape[1]} tokens", found.peak_bytes
        yield Row(
            title,
            "peak memory, in plain steps",
            ours / plain,
            note=f"{ours / 1e6:.0f} MB / {plain / 1e6:.0f} MB",
        )
        yield Row(title, "time, in plain steps", found.speedup, *found.interval)


def memory_of_gram(settings: Settings) -> Iterator[Row]:
    model, _ = distilgpt2(settings)
    ids = torch.randint(50_000, (settings.size(4, 16), 32), device=settings.device)

    def grads() -> Any:
        return gs.per_sample_grads(partial(token_losses, model), ids, params=model)

    def by_matrix() -> Tensor:
        matrix = grads().matrix()
        return matrix @ matrix.T

    ours, expected = grads().gram(), by_matrix()
    # The tolerance is for the matrix, whose product sums 82 million terms in float32.
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-2 * float(expected.max()))
    found = gs.benchmark(lambda: grads().gram(), by_matrix, seconds=0, check=False)
    title, (peak, whole) = f"gram on distilgpt2, {len(ids)} x 32 tokens", found.peak_bytes
    yield Row(title, "peak memory, of the matrix's", peak / whole, note=f"{peak / 1e6:.0f} MB / {whole / 1e6:.0f} MB")
    yield Row(title, "time, of the matrix's", found.speedup, *found.interval)


def concepts(settings: Settings) -> Iterator[Row]:
    from torch.utils.data import DataLoader

    if not settings.peers:
        return
    model, sites = resnet18(settings).eval(), ["layer3", "layer4"]
    inputs, own, *random = torch.randn(270, 3, 224, 224, device=settings.device).split([30, 40, *[40] * 5])

    def ours() -> Any:
        return gs.tcav(model, inputs, concepts={"c": own}, random=random, sites=sites, target=3, progress=False)

    def captum() -> Any:
        from captum.concept import TCAV, Concept

        sets = [Concept(i, f"set{i}", DataLoader(data, 20)) for i, data in enumerate((own, *random))]
        with tempfile.TemporaryDirectory() as folder:
            return TCAV(model, sites, save_path=folder).interpret(inputs, [[sets[0], other] for other in sets[1:]], 3)

    yield once("TCAV on resnet18", "speedup over Captum", captum, ours, None)


def false_positives(settings: Settings) -> Iterator[Row]:
    model, found = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 2)).to(settings.device), 0
    count = 20 if settings.quick else 1000
    for seed in range(count):
        inputs, concept, random = torch.randn(100, 16).split([20, 20, 60])
        options: dict[str, Any] = {"sites": "0", "target": 0, "seed": seed, "runs": 2, "progress": False}
        found += gs.tcav(model, inputs, concepts={"c": concept}, random=random, **options)["c", "0"].p_value < 0.05
    yield Row(f"TCAV, {count} meaningless concepts", "percent with p < 0.05", 100 * found / count)


def planted_concepts(settings: Settings) -> Iterator[Row]:
    """The class reads feature 0 of 200. A concept moves that, and feature 1 by far more, in standard deviations."""
    model, count = nn.Sequential(nn.Identity(), nn.Linear(200, 1)), 5 if settings.quick else 200
    model.get_parameter("1.weight").data = torch.eye(200)[:1]
    for shift in (0, 0.5, 1, 2):
        found = 0
        for seed in range(count):
            inputs, concept, random = torch.randn(100, 200).split([20, 20, 60])
            concept[:, :2] += torch.tensor([shift, 30])
            options: dict[str, Any] = {"sites": "0", "target": 0, "seed": seed, "runs": 2, "progress": False}
            found += gs.tcav(model, inputs, concepts={"c": concept}, random=random, **options)["c", "0"].p_value < 0.05
        yield Row(f"TCAV, {count} planted concepts, shift {shift}", "percent with p < 0.05", 100 * found / count)


def _stripes(count: int) -> Tensor:
    angle, frequency, phase = torch.rand(3, count, 1, 1, 1)
    rows, columns = torch.meshgrid(*[torch.arange(224.0)] * 2, indexing="ij")
    along = rows * (math.pi * angle).sin() + columns * (math.pi * angle).cos()
    return 1.5 * (along * (0.2 + 0.4 * frequency) + 2 * math.pi * phase).sin().sign().expand(-1, 3, -1, -1)


def _blobs(count: int) -> Tensor:
    return F.interpolate(torch.randn(count, 3, 7, 7), 224, mode="bicubic")


def zebra(settings: Settings) -> Iterator[Row]:
    """Stripes plainly raise a pretrained resnet18's logit for the zebra, which is class 340."""
    if settings.offline or settings.small:
        return
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).to(settings.device).eval()
    concepts = {"stripes": _stripes(30), "other blobs": _blobs(30)}
    options: dict[str, Any] = {"random": _blobs(90), "sites": ["layer3", "layer4"], "target": 340, "progress": False}
    found = gs.tcav(model, (_stripes(20) + _blobs(20)) / 2, concepts=concepts, **options)
    for name, site in itertools.product(concepts, options["sites"]):
        result = found[name, site]
        yield Row(f"TCAV for the zebra: {name}, {site}", "p", result.p_value, note=f"score {result.score:.2f}")


PARTS = (per_sample, memory_of_norms, memory_of_gram, concepts, false_positives, planted_concepts, zebra)
