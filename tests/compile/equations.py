"""Generated networks under generated differential operators, and the comparison of forward mode with eager PyTorch."""

import contextlib
import functools
import math
import random
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from graphsurgeon._train.compile import direction
from graphsurgeon._train.forward import forward_plan
from tests.compile.twins import always_compiled, assert_same_step


def slope(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def mlp(*widths, activation=nn.Tanh):
    layers = [(nn.Linear(widths[i], widths[i + 1]), activation()) for i in range(len(widths) - 1)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1]).double()


def points(*shape):
    return (torch.rand(shape, dtype=torch.float64) + 0.2).requires_grad_()


def is_carried(step):
    return any("in forward mode" in line for line in step.gs_report.changed)


@contextlib.contextmanager
def whatever_it_costs():
    """Tiny networks have nothing to gain."""
    smallest = forward_plan.smallest_basis
    with (
        mock.patch.object(direction, "_CLEAR_WIN", math.inf),
        mock.patch.object(direction, "_Forward", unlimited(direction._Forward)),
        mock.patch.object(forward_plan, "smallest_basis", lambda wanted, limit: smallest(wanted, 1000)),
    ):
        yield


def unlimited(make):
    def made(script, plan, eager):
        plan.limit = 1000
        return make(script, plan, eager)

    return made


def compared(fn, args, weights):
    """Returns the compiled step, once it has given eager's results and gradients."""
    step = always_compiled(fn)
    with whatever_it_costs():
        for _ in range(3):
            assert_same_step(step, fn, args, [*weights, *args])
    assert step.gs_report.served_by == "graph"
    return step


class Rounded(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (4 * x).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * 2


def _in_place(h):
    h = h * 2
    h += h.detach().sin()
    return F.silu(h, inplace=True)


def _constant(h):
    with torch.no_grad():
        return h.cos()


ACTIVATIONS = {
    **{name: getattr(torch, name) for name in "tanh sigmoid sin cos erf atan abs relu square sinh".split()},
    **{
        name: getattr(F, name)
        for name in """silu gelu softplus elu selu celu mish leaky_relu logsigmoid softsign tanhshrink hardtanh
        hardswish relu6""".split()
    },
    "gelu by tanh": functools.partial(F.gelu, approximate="tanh"),
    "prelu": lambda h: F.prelu(h, torch.full((1,), 0.3, dtype=h.dtype)),
    "Gaussian": lambda h: (-h * h).exp(),
    "tan": lambda h: (h.tanh() / 2).tan(),
    "rational": lambda h: h / (1 + h**2),
    "power": lambda h: (h * h + 1) ** h.tanh(),
    "atan2": lambda h: torch.atan2(h, h.roll(1, -1) + 3),
    "maximum": lambda h: torch.maximum(h.sin(), h.flip(-1)),
    "where": lambda h: torch.where(h > 0, h.sin(), h * h).masked_fill(h > 0.5, 0.1),
    "in place": _in_place,
    "detach": lambda h: h.tanh() * h.detach(),
    "no_grad": lambda h: h.tanh() * _constant(h),
    "custom": Rounded.apply,
    "dropout": lambda h: F.dropout(h.tanh(), 0.3),
    "softmax": lambda h: h.softmax(-1),
    "log_softmax": lambda h: h.log_softmax(-1),
    "logsumexp": lambda h: h * h.logsumexp(-1, keepdim=True),
    "normalize": lambda h: F.normalize(h, dim=-1),
    "rms_norm": lambda h: F.rms_norm(h, h.shape[-1:]),
    "standardized": lambda h: (h - h.mean(-1, keepdim=True)) / (h.var(-1, keepdim=True) + 0.1).sqrt(),
    "glu": lambda h: F.glu(torch.cat([h, 1 - h], -1)),
    "product": lambda h: h * h[..., :2].prod(-1, keepdim=True),
    "padded": lambda h: F.pad(h.tanh()[..., 1:], (0, 1), value=2.0).cumsum(-1),
    "indexed": lambda h: h.sin()[..., list(range(h.shape[-1]))[::-1]],
    "outer": lambda h: (h[..., None] @ h.tanh()[..., None, :]).mean(-1),
    "transposed": lambda h: h.transpose(0, -1).tanh().transpose(0, -1),
}


class Network(nn.Module):
    def __init__(self, draw, inputs, outputs):
        super().__init__()
        self.is_fourier, self.is_constrained = draw.random() < 0.3, draw.random() < 0.3
        self.register_buffer("frequencies", torch.randn(inputs, 2))
        self.first, self.last = nn.Linear(4 if self.is_fourier else inputs, 5), nn.Linear(5, outputs)
        self.blocks = [(draw.choice(list(ACTIVATIONS)), draw.random() < 0.4) for _ in range(draw.randint(1, 3))]
        self.layers = nn.ModuleList(nn.Linear(5, 5, bias=draw.random() < 0.8) for _ in self.blocks)
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.double()

    def forward(self, x):
        phases = x @ self.frequencies
        h = self.first(torch.cat([phases.sin(), phases.cos()], -1) if self.is_fourier else x)
        for layer, (name, is_residual) in zip(self.layers, self.blocks, strict=True):
            h = layer(ACTIVATIONS[name](self.gain * h)) + (h if is_residual else 0)
        return self.last(h) * (x[..., :1] * (1 - x[..., -1:]) if self.is_constrained else 1)


def equation(seed):
    """A function, its arguments and its weights."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    inputs, outputs, is_apart = draw.randint(1, 3), draw.randint(1, 3), draw.random() < 0.4
    batch, net = draw.choice([(7,), (7,), (5,), (2, 3)]), Network(draw, inputs, outputs)
    args = [points(*batch, 1) for _ in range(inputs)] if is_apart else [points(*batch, inputs)]

    def fn(*given):
        draw, batch, weighting = random.Random(seed), given[0].shape[:-1], given[0].detach()[..., 0].cos()
        u = net(torch.cat(given, -1) if is_apart else given[0])

        def derivative(y, i):
            x, how = given[i if is_apart else 0], draw.random()
            y = y + 1e-3 * x.sin().sum(-1) if not _bends(net) else y
            seeds = torch.ones_like(y) if how < 0.5 else weighting if how < 0.6 else None
            total = y if seeds is not None else y.mean() if how < 0.65 else y.sum()
            g = torch.autograd.grad(total, x, seeds, create_graph=True)[0]
            column = 0 if is_apart else i
            return draw.choice(
                [lambda: g[..., column], lambda: g.unbind(-1)[column], lambda: g.split(1, -1)[column]]
            )().reshape(batch)

        def term(order):
            y = u[..., draw.randrange(outputs)]
            for _ in range(order):
                y = derivative(y, draw.randrange(inputs))
                y = y * u[..., 0] if draw.random() < 0.15 else y
            return y

        residuals = []
        for _ in range(draw.randint(1, 2)):
            residual = draw.choice([0, 1.5, u[..., 0] * 2])
            for _ in range(draw.randint(1, 3)):
                part, how = draw.choice([1, -1, 0.25]) * term(draw.choice([1, 1, 2, 2, 2, 3])), draw.random()
                if how < 0.3:
                    residual += part
                else:
                    residual = part - residual if how < 0.5 else torch.stack([part, part * 2]).sum(0) / 3 + residual
            residuals.append(residual)
        loss = sum(residual.square().mean() for residual in residuals)
        return draw.choice([loss, loss, (loss, u), residuals])

    return fn, args, list(net.parameters())


def _bends(net):
    """Otherwise eager may refuse a higher derivative, as the lower one no longer depends on the points."""
    return net.blocks[0][0] in ("tanh", "sigmoid", "sin", "cos", "erf", "atan", "silu", "gelu", "softplus", "mish")
