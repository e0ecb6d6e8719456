"""A small GPT that trains on eight answers to one prompt."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from graphsurgeon._show.command.demo.contest import Contest, training
from graphsurgeon._train.share.share import share

_WORDS, _HEADS, _ANSWERS, _PROMPT, _ANSWER = 1000, 4, 8, 112, 16


class Block(nn.Module):
    """Causal attention and an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        wide = 4 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """It gives the loss on the answers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(_WORDS, width), nn.Embedding(_PROMPT + _ANSWER, width)
        self.blocks, self.head = nn.Sequential(Block(width), Block(width)), nn.Linear(width, _WORDS)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.blocks(self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device)))
        return nn.functional.cross_entropy(self.head(hidden[:, _PROMPT - 1 : -1]).mT, ids[:, _PROMPT:])


def contests(_: int, device: str, is_check: bool) -> Iterator[Contest]:
    model = LanguageModel(16).to(device, torch.float64) if is_check else LanguageModel(384).to(device)
    prompts = torch.randint(_WORDS, (_PROMPT,)).expand(_ANSWERS, -1)
    ids = torch.cat([prompts, torch.randint(_WORDS, (_ANSWERS, _ANSWER))], 1).to(device)
    yield training(f"GPT, {_ANSWERS} answers", "gs.share", model, partial(model, ids), partial(share(model), ids))
