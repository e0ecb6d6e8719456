"""Rewritten modules, warm, with what their first call costs and how many calls repay it."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.models import distilgpt2, resnet18, t5
from benchmarks.timing import Row, Settings, Work, peer, ratio
from graphsurgeon._show.command.demo.ray_field import RayField, rays, two_forwards


def compare(title: str, base: Work, ours: Work, settings: Settings, **peers: Work) -> Iterator[Row]:
    base()
    start = time.perf_counter()
    ours()
    first_call = time.perf_counter() - start
    yield (row := ratio(title, "speedup", base, ours, settings))
    for name, other in peers.items():
        yield from peer(title, f"speedup of {name}", base, other, settings)
    slow, fast = row.seconds
    repaid = f"repaid after {math.ceil((first_call - fast) / (slow - fast))} calls" if slow > 1.05 * fast else ""
    yield Row(title, "first call, seconds", first_call, note=repaid)


def signed_distance(settings: Settings) -> Iterator[Row]:
    layers = [layer for i in range(8) for layer in (nn.Linear(256 if i else 3, 256), nn.Softplus(100))]
    net = nn.Sequential(*layers, nn.Linear(256, 1)).to(settings.device)
    x = torch.randn(settings.size(32, 4096, 200_000), 3, device=settings.device, requires_grad=True)

    def loss(x: Tensor, share: bool = False) -> Tensor:
        value = net(x)
        (normal,) = torch.autograd.grad((value if share else net(x)).sum(), x, create_graph=True)
        return value.abs().mean() + (normal.norm(dim=-1) - 1).square().mean()

    def step(fn: Callable[[Tensor], Tensor]) -> Work:
        return lambda: torch.autograd.grad(fn(x), list(net.parameters()))

    peers = {"hand": step(partial(loss, share=True)), "compile": step(torch.compile(loss))}
    yield from compare("optimize: SDF training step", step(loss), step(gs.optimize(loss)), settings, **peers)


def ray_field(settings: Settings) -> Iterator[Row]:
    for count in settings.size((8,), (4096, 256), (200_000,)):
        field, (d, x) = RayField().to(settings.device), rays(count, settings.device)
        both = partial(two_forwards, field)
        fast = gs.optimize(both, assume_equal=[gs.input_of(field.net)])
        title = f"optimize: ray field, {count} rays, forward"
        yield from compare(title, partial(both, d, x), partial(fast, d, x), settings)


def translation(settings: Settings) -> Iterator[Row]:
    model = t5(settings)
    source, target = (torch.randint(32_000, (1, length), device=settings.device) for length in (256, 8))

    def logits(fn: Any, **kwargs: Any) -> Work:
        return torch.no_grad()(lambda: [fn(decoder_input_ids=target, use_cache=False, **kwargs).logits])

    with torch.no_grad():
        encoded = model.encoder(source)
    peers = {"compile": logits(torch.compile(model), encoder_outputs=encoded), "plain": logits(model, input_ids=source)}
    by_hand, ours = logits(model, encoder_outputs=encoded), logits(gs.partial(model, source))
    yield from compare("partial: t5-small, against encoder_outputs=", by_hand, ours, settings, **peers)


@torch.no_grad()
def _forward(fn: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
    output = fn(*args, **kwargs)
    return [getattr(output, "logits", output)]


def nothing_to_share(settings: Settings) -> Iterator[Row]:
    model, ids = distilgpt2(settings)
    calls = (partial(_forward, fn, ids, use_cache=False) for fn in (model, gs.optimize(model)))
    yield from compare("optimize: distilgpt2", next(calls), next(calls), settings)
    model, image = resnet18(settings).eval(), torch.randn(1, 3, 224, 224, device=settings.device)
    calls = (partial(_forward, fn, image) for fn in (model, gs.optimize(model)))
    yield from compare("optimize: resnet18", next(calls), next(calls), settings)


PARTS = (signed_distance, ray_field, translation, nothing_to_share)
