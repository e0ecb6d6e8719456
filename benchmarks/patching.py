"""distilgpt2 with 16 tokens: what tracing costs, and a patched rerun against the remaining layers run by hand."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import graphsurgeon as gs
from benchmarks.models import distilgpt2
from benchmarks.timing import Row, Settings, ratio


def by_hand(model: Any, block: int, hidden: Tensor) -> Tensor:
    for layer in model.transformer.h[block + 1 :]:
        hidden = layer(hidden)
    return model.lm_head(model.transformer.ln_f(hidden))


def rerun(run: gs.Run, block: int, hidden: Tensor) -> Tensor:
    return run.rerun({f"transformer.h.{block}": hidden}).output.logits


def measure(settings: Settings) -> Iterator[Row]:
    model, ids = distilgpt2(settings)
    options = {"use_cache": False}
    for mode, context in (("no_grad", torch.no_grad), ("with grad", torch.enable_grad)):
        with context():
            eager, trace = partial(model, ids, **options), partial(gs.trace, model, ids, options)
            yield ratio(f"distilgpt2, {mode}", "trace, in forwards", trace, eager, settings, None)
            run = gs.trace(model, ids, options)
            for block in range(len(model.transformer.h)):
                hidden = run[f"transformer.h.{block}"].detach()
                hidden = hidden + torch.randn_like(hidden)
                pair = partial(rerun, run, block, hidden), partial(by_hand, model, block, hidden)
                brief = replace(settings, seconds=settings.seconds / 2)
                yield ratio(f"distilgpt2, {mode}, block {block} patched", "rerun / by hand", *pair, brief)
