"""Small awkward models. Every feature is run over all of them.

Building a case twice gives twins, so that one can be handed to eager PyTorch and the other to the library.
"""

import contextlib
import copy
import functools
import itertools
import os
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


@dataclass
class Case:
    model: nn.Module
    args: tuple
    kwargs: dict = field(default_factory=dict)
    fn: Any = None  # What is traced, if not the model itself.
    mode: Any = contextlib.nullcontext
    order: int = 2  # The highest derivative that eager PyTorch has for it.
    tolerance: float = 1e-8
    splices: bool = True  # False where an equal input still needs real work: an inner `autograd.grad`.

    def __post_init__(self):
        self.fn = self.fn or self.model

    def call(self, first=None):
        torch.manual_seed(1)
        with self.mode():
            return self.fn(self.args[0] if first is None else first, *self.args[1:], **self.kwargs)

    def other_input(self):
        """Another value for the first argument."""
        first = self.args[0].detach()
        other = first.flip(-1) * 0.9 + 0.1 if first.is_floating_point() else first.flip(-1)
        return other.clone().requires_grad_(self.args[0].requires_grad)

    def leaves(self, *more):
        return [*self.model.parameters(), *(a for a in (*self.args, *more) if isinstance(a, torch.Tensor))]


BUILDERS = {}


def case(builder):
    BUILDERS[builder.__name__] = builder
    return builder


class Name(str):
    """A case's name, with where and how precisely it runs."""

    device, precision = "cpu", "float64"

    def on(self, device, precision):
        name = Name(self)
        name.device, name.precision = device, precision
        return name


def build(name):
    name = name if isinstance(name, Name) else Name(name)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64 if name.precision == "float64" else torch.float32)
    try:
        with contextlib.nullcontext() if name.device == "cpu" else torch.device(name.device):
            made = BUILDERS[name]()
    finally:
        torch.set_default_dtype(torch.float32)
    if name.precision != "float64" or (name.device != "cpu" and name == "lstm"):
        made.order = 1  # Fused attention and cuDNN have no second derivative.
        made.tolerance = max(made.tolerance, 2e-1 if name.precision == "bfloat16" else 1e-2)
    if name.precision == "bfloat16":
        made.mode = functools.partial(_under_autocast, made.mode, name.device)
    return made


@contextlib.contextmanager
def _under_autocast(mode, device):
    with mode(), torch.autocast(device, torch.bfloat16):
        yield


def random_state():
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_available() else ())])


def rand(*shape):
    return torch.randn(*shape, requires_grad=True)


def mlp(*widths):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Around(nn.Module):
    """Two layers, and a forward given as a function of `(self, x)`."""

    def __init__(self, body, **more):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body
        for name, value in more.items():
            self.register_buffer(name, value) if isinstance(value, torch.Tensor) else setattr(self, name, value)

    def forward(self, x):
        return self.body(self, x)


def around(body=None, *, more=dict, **options):
    if body is None:
        return lambda body: around(body, more=more, **options)
    BUILDERS[body.__name__] = lambda: Case(Around(body, **more()), (rand(3, 4),), **options)
    return body


@case
def closure():
    encoder, decoder = mlp(4, 8, 8), mlp(8, 8, 2)

    def f(x, query):
        return {"y": decoder(encoder(x) * query), "extra": [query.sum(), None]}

    return Case(nn.ModuleList([encoder, decoder]), (rand(3, 4), rand(3, 8)), fn=f)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        largest = x.argmax(-1)
        ctx.mark_non_differentiable(largest)
        return x @ weight, largest

    @staticmethod
    def backward(ctx, grad, _):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


straight_through = StraightThrough.apply


@around
def custom_functions(self, x):
    h = Reverse.apply(straight_through(self.first(x) * 3), 0.5)
    h, largest = Product.apply(DoubleInPlace.apply(Exp.apply(h).sin()), self.first.weight)
    return self.second(h), largest


@around
def no_grad_block(self, x):
    h = self.first(x)
    with torch.no_grad():
        mean = h.mean(0)
        target = self.second(h)
    return self.second(h - mean) * target


@around
def detach(self, x):
    h = self.first(x)
    return self.second(h.detach() * h + h.data.sign())


@around(splices=False)
def inner_grad(self, x):
    energy = self.second(self.first(x).tanh()).norm(dim=-1).sum()
    return energy, torch.autograd.grad(energy, x, create_graph=True)[0]


@around(splices=False)
def inner_grad_of_a_detached_value(self, x):
    h = self.first(x).detach().requires_grad_()
    (slope,) = torch.autograd.grad(self.second(straight_through(h)).square().sum(), h)
    return slope * self.first(x)


@around(more=lambda: {"drop": nn.Dropout(0.3)})
def dropout(self, x):
    h = self.drop(self.first(x)) + torch.randn(3, 4, dtype=x.dtype, device=x.device)
    return F.dropout(self.second(h), 0.5, self.training), self.drop(x)


@around
def writes_through_views(self, x):
    h = self.first(x)
    early = h + 1
    row = h[0]
    h[:, :2].mul_(2)
    out = x.new_zeros(3, 8)
    out[:, 4:] = self.second(h.clone())
    out.view(-1)[:4] += row
    return out.t().unsqueeze_(0), early


@around(more=lambda: {"skip": nn.Identity(), "off": nn.Dropout(0.0), "relu": nn.ReLU(inplace=True)})
def modules_that_return_their_input(self, x):
    h = self.first(x)
    g = self.second(h)
    return self.skip(h) * h + self.off(h).sin(), self.relu(g) + g


class Remembering(nn.Linear):
    def forward(self, x):
        self.seen, self.made = x, super().forward(x)
        return self.made


@around(more=lambda: {"memory": Remembering(4, 4)})
def values_kept_in_attributes(self, x):
    h = self.first(x)
    return self.memory(h) * self.memory.made + self.memory.seen.cos() * h


@around(more=lambda: {"norm": nn.BatchNorm1d(4), "average": torch.zeros(4), "last": torch.ones(4)})
def state_updates(self, x):
    h = self.norm(self.first(x))
    self.average.lerp_(h.detach().mean(0), 0.5)
    scale, self.last = self.last, h.detach()[0]
    return self.norm(self.second(h - self.average) * scale)


@around
def data_dependent_shape(self, x):
    h = self.first(x)
    return self.second(h)[h > 0].sum(), h.topk(2).values


@around(tolerance=1e-6)
def checkpointed(self, x):
    return checkpoint(lambda h: self.second(F.dropout(h, 0.2).tanh()), self.first(x), use_reentrant=False)


@around
def chosen_attention_backend(self, x):
    query = self.first(x).view(1, 1, 3, 4)
    with sdpa_kernel(SDPBackend.MATH):  # The default has no second derivative.
        return self.second(F.scaled_dot_product_attention(query, query, query, is_causal=True))


@case
def autocast():
    def body(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            h = self.first(self.first(x).tanh())
            with torch.autocast(x.device.type, enabled=False):
                g = self.second(h.float())
            return self.second(g), g

    return Case(Around(body).float(), (torch.randn(3, 4).float().requires_grad_(),), tolerance=5e-2)


@case
def tied_and_parametrized():
    model = nn.Sequential(nn.Embedding(7, 4), *mlp(4, 4, 4), nn.Linear(4, 7, bias=False))
    parametrizations.weight_norm(model[1])
    parametrizations.spectral_norm(model[3])
    model[4].weight = model[0].weight
    return Case(model, (torch.tensor([[1, 2, 3], [6, 0, 2]]),))


@case
def lstm():
    dropout = 0.3 if torch.get_default_device().type == "cpu" else 0.0  # cuDNN's masks cannot be drawn again.
    return Case(nn.LSTM(4, 5, num_layers=2, dropout=dropout, bidirectional=True), (rand(6, 2, 4),))


@case
def fused_lstm():
    return Case(nn.LSTM(4, 5, 2).float(), (torch.randn(6, 2, 4).float().requires_grad_(),), tolerance=1e-4, order=1)


class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 5), nn.Linear(5, 2)

    def forward(self, x):
        h, outputs = x.new_zeros(x.shape[1], 5), []
        for step in x:
            h = self.cell(step, h)
            outputs.append(self.head(h))
        return torch.stack(outputs)


@case
def gru_cell_loop():
    return Case(CellLoop(), (rand(3, 2, 4),))


def _encoder(**options):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    return Case(model, (rand(2, 5, 8),), {"src_key_padding_mask": padding}, **options)


@case
def transformer_encoder():
    return _encoder()


@case
def transformer_encoder_fast_path():
    made = _encoder(mode=torch.no_grad, splices=False)
    made.model.eval()
    return made


def _resnet(training, **options):
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=3).train(training)
    for parameter in model.parameters():  # Comparing eleven million gradients would take most of the suite's time.
        parameter.requires_grad_(parameter.numel() < 10_000)
    return Case(
        model.float(), (torch.randn(4, 3, 33, 33).float().requires_grad_(),), order=1, tolerance=1e-3, **options
    )


@case
def resnet18_train():
    return _resnet(True)


@case
def resnet18_eval():
    return _resnet(False)


@case
def resnet18_inference_mode():
    return _resnet(False, mode=torch.inference_mode)


@case
def vit():
    model = pytest.importorskip("torchvision").models.VisionTransformer(8, 4, 2, 2, 8, 16, dropout=0.1, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return Case(model, (rand(2, 3, 8, 8),), order=1)


def _language_model(family):
    hf = pytest.importorskip("transformers")
    tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16, **tokens}
    if family == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=2, n_head=2, n_positions=16, **tokens))
    if family == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **sizes))
    if family == "bert":
        return hf.BertModel(hf.BertConfig(max_position_embeddings=16, **sizes))
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    )


def _padded(family):
    ids, mask = torch.randint(1, 20, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    kwargs = {"attention_mask": mask, "output_hidden_states": True}
    if family == "t5":
        kwargs["decoder_input_ids"] = ids[:, :3].clone()
    return Case(_language_model(family), (ids,), kwargs, order=1, tolerance=1e-5)


def _cached(family):
    model, prompt, ids = _language_model(family).eval(), torch.randint(1, 20, (2, 4)), torch.tensor([[3, 4], [5, 6]])
    with torch.no_grad():
        cache = model(
            prompt, **({"decoder_input_ids": prompt} if family == "t5" else {}), use_cache=True
        ).past_key_values
    args, kwargs = (ids,), {"attention_mask": torch.tensor([[1] * 6, [0] + [1] * 5])}
    if family == "t5":
        return Case(
            model,
            (ids, prompt, copy.deepcopy(cache)),
            fn=lambda ids, source, cache: model(source, decoder_input_ids=ids, past_key_values=cache),
            order=1,
            tolerance=1e-5,
        )
    return Case(model, args, {**kwargs, "past_key_values": copy.deepcopy(cache)}, order=1, tolerance=1e-5)


for _family in ("gpt2", "bert", "t5", "llama"):
    BUILDERS[f"{_family}_padded"] = lambda family=_family: _padded(family)
for _family in ("gpt2", "t5", "llama"):
    BUILDERS[f"{_family}_cached"] = lambda family=_family: _cached(family)

# A GPU also runs each case in float32 and under bf16 autocast. `GS_DEVICE=cpu` does so without one.
_DEVICE = os.environ.get("GS_DEVICE", "cuda" if torch.cuda.is_available() else None)
_FAIL_UNDER_AUTOCAST = ("custom_functions", "state_updates", "transformer_encoder_fast_path")  # In eager too.
_NAMES = [pytest.param(Name(name), id=name) for name in BUILDERS] + [
    pytest.param(Name(name).on(_DEVICE, precision), id=f"{name}-{_DEVICE}-{precision}")
    for name in BUILDERS
    for precision in (("float32", "bfloat16") if _DEVICE else ())
    if precision == "float32" or name not in _FAIL_UNDER_AUTOCAST
]
every_case = pytest.mark.parametrize("name", _NAMES)


# Some of their ops cannot be put off, so a followed call has several stretches.
IN_PARTS = "custom_functions", "data_dependent_shape", "checkpointed", "transformer_encoder_fast_path"
