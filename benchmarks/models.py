"""The models that benchmarks use: pretrained, or offline with random weights, and tiny for a trial run."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.timing import Settings


def gpt2(settings: Settings, layers: int = 6) -> Any:
    """distilgpt2 has six blocks, and GPT-2 twelve."""
    from transformers import GPT2Config, GPT2LMHeadModel

    if settings.offline or settings.small:
        model = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=settings.size(24, 768)))
    else:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2" if layers == 6 else "openai-community/gpt2")
    return model.to(settings.device).eval()


def distilgpt2(settings: Settings) -> tuple[Any, Tensor]:
    return gpt2(settings), torch.randint(50_000, (1, 16), device=settings.device)


def t5(settings: Settings) -> Any:
    from transformers import T5Config, T5ForConditionalGeneration

    if settings.offline or settings.small:
        return T5ForConditionalGeneration(T5Config(d_model=settings.size(16, 512))).to(settings.device).eval()
    return T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").to(settings.device).eval()


def llama(settings: Settings) -> Any:
    """On a GPU it has a billion parameters, in bf16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, heads, words = settings.size((32, 2, 4, 100), (256, 4, 8, 4000), (2048, 16, 32, 32_000))
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        use_cache=False,
    )
    with torch.device(settings.device):
        return LlamaForCausalLM(config).to(torch.float32 if settings.is_cpu else torch.bfloat16)


class _Residual(nn.Module):
    def __init__(self, first: int, last: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(first, last, 3, last // first, 1, bias=False), nn.BatchNorm2d(last)
        self.conv2, self.bn2 = nn.Conv2d(last, last, 3, 1, 1, bias=False), nn.BatchNorm2d(last)
        shrink = nn.Conv2d(first, last, 1, 2, bias=False), nn.BatchNorm2d(last)
        self.downsample = nn.Sequential(*shrink if first != last else ())

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


def resnet18(settings: Settings) -> nn.Module:
    """With random weights. It is written out, since a machine with a GPU may lack torchvision."""
    widths = [settings.size(4, 64) * factor for factor in (1, 1, 2, 4, 8)]
    stem = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0]), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential()
    model.add_module("stem", nn.Sequential(*stem))
    for i in range(1, 5):
        model.add_module(f"layer{i}", nn.Sequential(_Residual(*widths[i - 1 : i + 1]), _Residual(widths[i], widths[i])))
    model.add_module("head", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[4], 1000)))
    return model.to(settings.device)
