"""Generated programs with views, writes, randomness and shared values, and an eager oracle for changes to them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn

import graphsurgeon as gs
from tests.oracle import gradients
from tests.zoo import StraightThrough


def _no_grad(a, b, weight):
    with torch.no_grad():
        return a * 0.5 + b


def _set_row(a, b, weight):
    a[1] = b[2] * 2
    return a


def _inner_grad(a, b, weight):
    if not (a.requires_grad and torch.is_grad_enabled()):
        return a + 1
    return torch.autograd.grad((a * b).sin().sum(), a, create_graph=True)[0]


def _slope(a, b, weight):
    """Of a small network, at a leaf of its own."""
    with torch.enable_grad():
        point = a.detach().clone().requires_grad_()
        return torch.autograd.grad(F.linear(point, weight).tanh().mul(b).sum(), point, create_graph=True)[0] * 1


def _curvature(a, b, weight):
    if not (a.requires_grad and torch.is_grad_enabled()):
        return a - 1
    height = F.linear(F.linear(a, weight).tanh(), weight).sin()
    slopes = [torch.autograd.grad(height[:, i].sum(), a, create_graph=True)[0] for i in range(2)]
    return sum(torch.autograd.grad(slope[:, 0].sum(), a, create_graph=True)[0] for slope in slopes) * b


# Every value is 3 x 3, so that any step can take any two.
STEPS = {
    "add": lambda a, b, weight: a + b,
    "mul": lambda a, b, weight: a * b,
    "sin": lambda a, b, weight: a.sin(),
    "round": lambda a, b, weight: (a * 0.1).round(),
    "linear": lambda a, b, weight: F.linear(a, weight),
    "clone": lambda a, b, weight: a.clone(),
    "transpose": lambda a, b, weight: a.t(),
    "reshape": lambda a, b, weight: a.reshape(9).view(3, 3),
    "contiguous": lambda a, b, weight: a.contiguous(),
    "detach": lambda a, b, weight: a.detach(),
    "no_grad": _no_grad,
    "dropout": lambda a, b, weight: F.dropout(a, 0.4),
    "noise": lambda a, b, weight: a + torch.rand(3, 3, dtype=a.dtype),
    "function": lambda a, b, weight: StraightThrough.apply(a * 2),
    "branch": lambda a, b, weight: a + 1 if a.sum() > 0 else b - 1,
    "inner_grad": _inner_grad,
    "add_": lambda a, b, weight: a.add_(b + 0),
    "scale_": lambda a, b, weight: a.mul_(1.5),
    "column_": lambda a, b, weight: (a[:, 0].sub_(1), a)[1],
    "set_row": _set_row,
    "relu_": lambda a, b, weight: a.relu_(),
}
INNER_GRADIENTS = {"slope": _slope, "curvature": _curvature}
EDITS = {
    "scale": lambda value: value * 2,
    "copy": lambda value: value,
    "transposed": lambda value: value.t().clone(memory_format=torch.contiguous_format).t(),
    "nudged": lambda value: value * (1 + 1e-13),  # Assumed equal, where it is a rerun's only change.
    "detached": lambda value: value.detach(),
    "constant": None,  # A value instead of a function.
}
_index = st.integers(0, 30)
steps = st.lists(
    st.tuples(st.sampled_from([*STEPS, "mark", "mark", "mark", "linear"]), _index, _index), min_size=2, max_size=14
)
training_steps = st.lists(
    st.tuples(st.sampled_from([*STEPS, *INNER_GRADIENTS, *INNER_GRADIENTS, "linear", "mul", "add"]), _index, _index),
    min_size=2,
    max_size=10,
)
edits = st.lists(st.tuples(_index, st.sampled_from(list(EDITS))), max_size=2)


class Program(nn.Module):
    """`hooks` stands in for forward hooks: it edits the value at an input or a mark, for that name's users only."""

    def __init__(self, steps):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(torch.randn(3, 3, generator=generator, dtype=torch.float64))
        self.register_buffer("state", torch.randn(3, 3, generator=generator, dtype=torch.float64))
        self.steps, self.hooks = steps, {}
        self.sites = ["x", "y", *(f"m{i}" for i, step in enumerate(steps) if step[0] == "mark")]

    def _hooked(self, name, value):
        for hook in self.hooks.get(name, ()):
            value = hook(value.clone())
        return value

    def forward(self, x, y):
        pool = [self.state, self._hooked("y", y), self._hooked("x", x) * 1]
        for i, (name, first, second) in enumerate(self.steps):
            a, b = pool[-1 - first % min(len(pool), 4)], pool[second % len(pool)]
            step = (STEPS | INNER_GRADIENTS).get(name)
            pool.append(gs.mark(self._hooked(f"m{i}", a), f"m{i}") if name == "mark" else step(a, b, self.weight))
        return pool[-1] * 1, pool[-2], pool[len(pool) // 2].sum()


@dataclass
class Setup:
    program: Program
    x: torch.Tensor
    y: torch.Tensor
    constant: torch.Tensor

    @classmethod
    def of(cls, steps):
        values = torch.randn(18, 3, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        x, y, constant = values[0], values[1], values[2:]
        return cls(Program(steps), x.clone().requires_grad_(), y.clone(), constant.clone().requires_grad_())

    @property
    def leaves(self):
        return [self.program.weight, self.x, self.constant]

    def eager_output(self):
        """The example is discarded unless eager PyTorch itself can run and differentiate it."""
        try:
            output = self.call()
            gradients(output, self.leaves)
        except RuntimeError:
            assume(False)
        return output

    def changes(self, edits):
        sites = self.program.sites
        return {
            sites[-1 - index % len(sites)]: EDITS[kind] or self.constant[index % len(sites)] for index, kind in edits
        }

    def hook(self, edits):
        for site, change in self.changes(edits).items():
            hook = change if callable(change) else lambda _, value=change: value.clone()
            self.program.hooks.setdefault(site, []).append(hook)

    def call(self):
        torch.manual_seed(0)
        return self.program(self.x, self.y)
