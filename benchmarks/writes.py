"""What it costs to notice writes that autograd does not count, and changes to a traced model's settings.

The other contender is the same code with the noticing taken out.
"""

import contextlib
import copy
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.losses import mlp
from benchmarks.models import gpt2
from benchmarks.timing import Row, Settings, Work, assert_agree
from graphsurgeon._base.seals import Seal
from graphsurgeon._runs.replay import settings as module_settings
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.run.outcome import Outcome
from graphsurgeon._train.memory import stash
from graphsurgeon._train.memory.overwrites import WriteGuard

_NOTHING = range(1)
_SETTINGS = [(module_settings.Settings, "problem", lambda self: None)]
_SEALS = [
    (Seal, "__init__", lambda self: vars(self).update(_escapes={}, _marks={}, _assigned={}, _differing=set())),
    (Seal, "add", lambda self, tensors: self),
    (Seal, "is_suspect", False),
    (Held, "hand_out", lambda self, slots: None),
    (Outcome, "_notice_writes", lambda self, watches, slots=None: None),
    (WriteGuard, "add", lambda self, spans: None),
    (stash, "span_of", lambda tensor: _NOTHING),
    (stash, "hull", lambda old, new: new),
]


@contextlib.contextmanager
def _without(part: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in part:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _seconds(work: Work, settings: Settings, count: int) -> float:
    """Of the process on a CPU, so that other processes disturb it less."""
    clock = time.process_time if settings.is_cpu else time.perf_counter
    if count > 1:
        work()  # Python specializes its code again after the patches.
    start = clock()
    for _ in range(count):
        work()
    if not settings.is_cpu:
        torch.accelerator.synchronize()
    return (clock() - start) / count


def _extra(title: str, build: Callable[[nn.Module], Work], net: nn.Module, settings: Settings) -> Iterator[Row]:
    work = build(net := copy.deepcopy(net))
    found = work()
    with _without(_SEALS + _SETTINGS):
        assert_agree(found, work())
    yield _share(title, "seals, % extra", work, _SEALS, settings)
    if title.startswith(("rerun", "sweep")):
        yield _share(title, "settings, % extra", work, _SETTINGS, settings)
    aliases = [weight.data for weight in net.parameters()]
    quarter = dataclasses.replace(settings, seconds=settings.seconds / 4)
    yield _share(title, f"seals with all {len(aliases)} weights escaped, % extra", work, _SEALS, quarter)


def _share(title: str, measure: str, work: Work, part: list[Any], settings: Settings) -> Row:
    """The time that `part` adds: the median over pairs of timings, which take turns to go first."""
    count = max(1, round(0.005 / _seconds(work, settings, 1)))
    pairs: list[tuple[float, float]] = []
    deadline = time.monotonic() + settings.seconds
    while len(pairs) < 6 or time.monotonic() < deadline:
        times = {}
        for notices in (True, False) if len(pairs) % 2 else (False, True):
            with contextlib.nullcontext() if notices else _without(part):
                times[notices] = _seconds(work, settings, count)
        pairs.append((times[True], times[False]))
    shares = sorted(100 * (slow / fast - 1) for slow, fast in pairs)
    outside = max(0, int(len(shares) / 2 - 0.98 * len(shares) ** 0.5))  # The sign test's interval.
    slow, fast = (statistics.median(each) for each in zip(*pairs, strict=True))
    note = f"{slow * 1e3:.2f} ms / {fast * 1e3:.2f} ms"
    return Row(title, measure, statistics.median(shares), shares[outside], shares[-1 - outside], note, (slow, fast))


def _rerun(call: Callable[..., Tensor], x: Tensor, site: str, net: nn.Module) -> Work:
    with torch.no_grad():
        run = gs.trace(partial(call, net), x)
        value = run[site] * 2
    return lambda: run.rerun({site: value}).output


def _sweep(call: Callable[..., Tensor], x: Tensor, site: str, net: nn.Module) -> Work:
    with torch.no_grad():
        run = gs.trace(partial(call, net), x)
        values = [run[site].index_fill(-2, torch.tensor(row, device=x.device), 0) for row in range(8)]
    return lambda: torch.stack(run.sweep([{site: value} for value in values]))


def _partial(call: Callable[..., Tensor], x: Tensor, site: str, net: nn.Module) -> Work:
    bound = gs.partial(lambda net, context, x: call(net, context) * call(net, x), net, x.flip(0, 1))
    return torch.no_grad()(lambda: bound(x))


def _step(call: Callable[..., Tensor], x: Tensor, net: nn.Module) -> Work:
    small, weights = gs.checkpoint(lambda x: call(net, x).square().mean(), budget=0.5), list(net.parameters())
    for weight in weights:
        weight.grad = torch.zeros_like(weight)

    def step() -> Tensor:
        (loss := small(x)).backward()
        return loss.detach()

    return step


def _rows(
    name: str, net: nn.Module, call: Callable[..., Tensor], x: Tensor, site: str, settings: Settings
) -> Iterator[Row]:
    for kind, build in {"rerun": _rerun, "sweep": _sweep, "partial": _partial}.items():
        yield from _extra(f"{kind}: {name}", partial(build, call, x, site), net, settings)


def perceptron(settings: Settings) -> Iterator[Row]:
    width = settings.size(16, 256)
    net, x = mlp(width, width, 8, 1, nn.Tanh).to(settings.device), torch.randn(64, width, device=settings.device)
    yield from _rows("MLP", net, lambda net, x: net(x), x, "net.7", settings)
    net, x = mlp(width, width, 16, 1, nn.Tanh).to(settings.device), x.repeat(8, 1)
    yield from _extra("checkpoint: MLP", partial(_step, lambda net, x: net(x), x), net, settings)


def _hidden(net: Any, ids: Tensor) -> Tensor:
    return net(ids, use_cache=False).last_hidden_state


def language(settings: Settings) -> Iterator[Row]:
    from transformers import GPT2Config, GPT2Model

    ids = torch.randint(50_000, (1, 16), device=settings.device)
    yield from _rows("distilgpt2", gpt2(settings).transformer, _hidden, ids, "net.h.2", settings)
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = GPT2Config(vocab_size=512, n_layer=6, n_embd=settings.size(16, 128), n_head=4, **rates)
    net, ids = GPT2Model(config).to(settings.device), torch.randint(512, (2, 128), device=settings.device)
    yield from _extra("checkpoint: small GPT-2", partial(_step, _hidden, ids), net, settings)


PARTS = (perceptron, language)
