"""Activation patching and occlusion by `sweep`, tracing included, beside hooks, nnsight and torchlens."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from benchmarks.models import distilgpt2, gpt2, llama, resnet18
from benchmarks.timing import Row, Settings, Work, once, ratio

RIGHT, WRONG = 1757, 5335
HOOK_BATCH = 16


@dataclass
class Patching:
    """Puts each block's output at each position from a run on `source` into a run on `ids`."""

    model: Any
    blocks: nn.ModuleList
    ids: Tensor
    source: Tensor
    is_causal: bool = True
    words: tuple[int, int] = RIGHT, WRONG

    def __post_init__(self) -> None:
        self.places = [(layer, t) for layer in range(len(self.blocks)) for t in range(self.ids.shape[1])]
        self.options = {"use_cache": False} if self.is_causal else {}
        self.saved: list[Tensor] = []
        hooks = [block.register_forward_hook(lambda _, __, output: self.saved.append(output)) for block in self.blocks]
        self.model(self.source, **self.options)
        for hook in hooks:
            hook.remove()

    def difference(self, ids: Tensor, **options: Any) -> Tensor:
        logits = self.model(ids, **self.options, **options).logits
        return (
            logits[:, -1, self.words[0]] - logits[:, -1, self.words[1]]
            if self.is_causal
            else logits[:, 0] - logits[:, 1]
        )

    def patched(self, layer: int, positions: Any, hidden: Tensor) -> Tensor:
        rows = torch.arange(len(hidden), device=hidden.device)
        return hidden.index_put((rows, positions), self.saved[layer][0, positions])

    def by_hooks(self, size: int = 1, **options: Any) -> Tensor:
        found = []
        for layer, block in enumerate(self.blocks):
            for positions in torch.arange(self.ids.shape[1], device=self.ids.device).split(size):
                with block.register_forward_hook(lambda _, __, h, at=(layer, positions): self.patched(*at, h)):
                    found.append(self.difference(self.ids.expand(len(positions), -1), **options))
        return torch.cat(found)

    def by_batched_hooks(self) -> Tensor:
        return self.by_hooks(HOOK_BATCH, **({"logits_to_keep": 1} if self.is_causal else {}))

    def by_sweep(self) -> Tensor:
        def patch(layer: int, t: int, hidden: Tensor) -> None:
            hidden[0, t] = self.saved[layer][0, t]

        run = gs.trace(self.difference, self.ids)
        return torch.cat(run.sweep(({self.blocks[at[0]]: partial(patch, *at)} for at in self.places), progress=False))

    def by_nnsight(self) -> Tensor:
        from nnsight import NNsight

        wrapped, found = NNsight(self.model), []
        for layer, t in self.places:
            with wrapped.trace(self.ids, use_cache=False):
                wrapped.transformer.h[layer].output[0, t] = self.saved[layer][0, t]
                logits = wrapped.lm_head.output.save()
            found.append(logits[:, -1, RIGHT] - logits[:, -1, WRONG])
        return torch.cat(found)

    def by_torchlens(self) -> Work:
        """Its trace is left out, and it makes only one change for each block."""
        import torchlens

        from benchmarks.drawing import Logits

        options = torchlens.options.CaptureOptions(intervention_ready=True)
        log, position = torchlens.trace(Logits(self.model), self.ids, capture=options), self.ids.new_tensor([8])

        def work() -> None:
            for layer in range(len(self.blocks)):
                path = f"model.transformer.h.{layer}"
                log.fork().do(torchlens.module(path), self.patched(layer, position, log[path].out))

        return work


def _ids(length: int, device: str) -> tuple[Tensor, Tensor]:
    """Two prompts that differ at every position."""
    ids = torch.randint(1000, 20_000, (1, length), device=device)
    return ids, ids + 1


def language_models(settings: Settings) -> Iterator[Row]:
    from transformers import BertConfig, BertForSequenceClassification

    model, _ = distilgpt2(settings)
    blocks, title = model.transformer.h, "sweep: distilgpt2, 6 blocks x 16 positions"
    task = Patching(model, blocks, *_ids(16, settings.device))
    yield (ours := ratio(title, "speedup over a loop with hooks", task.by_hooks, task.by_sweep, settings))
    yield ratio(title, "speedup over batched hooks", task.by_batched_hooks, task.by_sweep, settings)

    one_name = task.ids.clone()
    one_name[0, 9] += 1
    bert = (
        BertForSequenceClassification(BertConfig(num_hidden_layers=6, hidden_size=settings.size(24, 768)))
        .to(settings.device)
        .eval()
    )
    for name, other in (
        ("distilgpt2, prompts that differ in one name", Patching(model, blocks, task.ids, one_name)),
        ("BERT, 6 blocks x 16 positions", Patching(bert, bert.bert.encoder.layer, *_ids(16, settings.device), False)),
    ):
        yield ratio(f"sweep: {name}", "speedup over batched hooks", other.by_batched_hooks, other.by_sweep, settings)
    long = Patching(model, blocks, *_ids(settings.size(8, 64), settings.device))
    yield once(
        "sweep: distilgpt2, 6 blocks x 64 positions",
        "speedup over batched hooks",
        long.by_batched_hooks,
        long.by_sweep,
    )
    yield from last_token(model, settings)
    yield from occlusion(settings)
    if settings.peers:  # These go last, since they patch PyTorch for good.
        yield once(title, "speedup over nnsight", task.by_nnsight, task.by_sweep)
        if importlib.util.find_spec("torchlens"):
            row = once(title, "speedup over torchlens", task.by_torchlens(), lambda: None, tolerance=None)
            yield replace(
                row, value=row.value and 16 * row.seconds[0] / ours.seconds[1], note=f"16 x {row.seconds[0]:.2f} s"
            )


def last_token(model: Any, settings: Settings) -> Iterator[Row]:
    ids, options = torch.randint(50_000, (1, 256), device=settings.device), {"use_cache": False, "logits_to_keep": 1}
    other = torch.cat([ids[:, :-1], ids[:, -1:] + 1], 1)
    run, cache = gs.trace(model, ids, options), model(ids).past_key_values

    def cached() -> Tensor:
        cache.crop(-1)
        return model(other[:, -1:], past_key_values=cache).logits

    def rerun() -> Tensor:
        return run.rerun({0: other}).output.logits

    title = "rerun: distilgpt2, last of 256 tokens changed"
    yield ratio(title, "speedup over a forward", lambda: model(other, **options).logits, rerun, settings)
    yield ratio(title, "cost in KV-cache steps", rerun, cached, settings)


def occlusion(settings: Settings) -> Iterator[Row]:
    model, image = resnet18(settings).eval(), torch.randn(1, 3, 224, 224, device=settings.device)

    def images() -> Iterator[Tensor]:
        for y, x in ((y, x) for y in range(0, 224, 32) for x in range(0, 224, 32)):
            covered = image.clone()
            covered[..., y : y + 32, x : x + 32] = 0
            yield covered

    def batched() -> Tensor:
        return torch.cat([model(batch)[:, 7] for batch in torch.cat(list(images())).split(HOOK_BATCH)])

    def swept() -> Tensor:
        return torch.cat(gs.trace(lambda x: model(x)[:, 7], image).sweep(({0: x} for x in images()), progress=False))

    yield ratio("sweep: resnet18, 7 x 7 occlusion map", "speedup over batches", batched, swept, settings)


def heads(settings: Settings) -> Iterator[Row]:
    """Each head's output from a run on another prompt, put into this run."""
    model, (ids, source) = gpt2(settings, 12), _ids(settings.size(4, 16, 64), settings.device)
    layers, saved = [block.attn.c_proj for block in model.transformer.h], []
    count = model.config.n_head

    def difference(ids: Tensor) -> Tensor:
        logits = model(ids, use_cache=False, logits_to_keep=1).logits[:, -1]
        return logits[:, RIGHT] - logits[:, WRONG]

    def patched(layer: int, chosen: Tensor, hidden: Tensor) -> Tensor:
        mask = chosen.repeat_interleave(hidden.shape[-1] // count, -1)
        return torch.where(mask[..., None, :], saved[layer], hidden)

    def by_hooks() -> Tensor:
        found = []
        for layer, module in enumerate(layers):
            with module.register_forward_pre_hook(lambda _, args, layer=layer: patched(layer, each, args[0])):
                found.append(difference(ids.expand(count, -1)))
        return torch.cat(found)

    def by_sweep() -> Tensor:
        changes = ({gs.input_of(m): partial(patched, i, head)} for i, m in enumerate(layers) for head in each)
        return torch.cat(gs.trace(difference, ids).sweep(changes, progress=False))

    other, each = gs.trace(difference, source), torch.eye(count, dtype=torch.bool, device=settings.device)
    saved += [other[gs.input_of(module)] for module in layers]
    yield ratio("sweep: GPT-2, 144 heads", "speedup over batched hooks", by_hooks, by_sweep, settings)


def large_model(settings: Settings) -> Iterator[Row]:
    model, length = llama(settings).eval(), settings.size(4, 16, 32)
    ids = torch.randint(90, (1, length), device=settings.device)
    task, tolerance = Patching(model, model.model.layers, ids, ids + 1, words=(1, 2)), 1e-3 if settings.is_cpu else 0.2
    title = f"sweep: Llama of {sum(p.numel() for p in model.parameters()) / 1e6:.0f}M, each block x {length} positions"
    yield ratio(title, "speedup over batched hooks", task.by_batched_hooks, task.by_sweep, settings, tolerance)


PARTS = [torch.no_grad()(part) for part in (heads, large_model, language_models)]
