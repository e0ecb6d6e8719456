"""A step whose peak the logits set: `gs.checkpoint` on an unchanged model, beside a loss that is chunked by hand."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from benchmarks.timing import Row, Settings, Work


def measure(settings: Settings) -> Iterator[Row]:
    from transformers import LlamaConfig, LlamaForCausalLM

    words, width, shape = settings.size((4000, 16, (2, 64)), (50_000, 64, (2, 256)), (128_000, 1024, (4, 2048)))
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    with torch.device(settings.device):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=words, use_cache=False, **sizes))
        ids = torch.randint(words, shape)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)

    def plain(ids: Tensor) -> Tensor:
        return model(ids, labels=ids).loss

    def piece(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden), labels, reduction="sum")

    def by_hand(ids: Tensor) -> Tensor:
        hidden, labels = model.model(ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
        pieces = zip(hidden.chunk(10), labels.chunk(10), strict=True)
        return sum(checkpoint(piece, *each, use_reentrant=False) for each in pieces) / len(labels)

    def step(loss: Work) -> Work:
        return lambda: loss(ids).backward()

    def gradients(loss: Work) -> list[Tensor]:
        model.zero_grad(set_to_none=False)
        step(loss)()
        return [weight.grad.clone() for weight in model.parameters()]

    expected, title = gradients(plain), f"{words} words, width {width}, {shape[0]} x {shape[1]} tokens"
    for name, loss in {"budget=0.2": gs.checkpoint(plain, budget=0.2), "chunks by hand": by_hand}.items():
        torch.testing.assert_close(gradients(loss), expected, atol=1e-5, rtol=1e-3)
        result = gs.benchmark(step(plain), step(loss), seconds=settings.seconds, check=False, device=settings.device)
        share, peaks = 100 * result.peak_bytes[1] / result.peak_bytes[0], result.peak_bytes
        yield Row(title, f"{name}: peak, % of plain", share, peak_bytes=peaks)
        yield Row(title, f"{name}: time, over plain", 1 / result.speedup, *sorted(1 / each for each in result.interval))
