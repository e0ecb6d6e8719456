"""Rewritten modules of every kind that a release can store.

`save(path)` stores them with the graphsurgeon that is installed. `format_1.pt` is from commit 48bfc01 and `format_2.pt`
from f70a863, both under Python 3.11. They must never be written again.
"""

import torch
from torch import nn

import graphsurgeon as gs


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, shift=0.0):
        h = gs.mark(self.first(x).relu() + self.first(x), "hidden")
        return self.second(h) + shift


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.delta = base, nn.Parameter(torch.randn(3))

    def forward(self, x):
        return self.base(x) + self.delta


def unchanged(module):
    return module


def modules():
    net = Net()
    edits = (
        gs.wrap("second", Adapter),
        gs.replace(gs.op("relu"), nn.PReLU()),
        gs.insert_after(gs.input_of("first#1"), nn.LayerNorm(3)),
        gs.insert_after("hidden", torch.tanh),
    )
    return {
        "optimize": gs.optimize(Net(), assume_equal=[gs.input_of("first")]),
        "partial": gs.partial(Net(), shift=torch.ones(3)),
        "split": nn.Sequential(*gs.split(Net(), torch.ones(2, 3), at="hidden")),
        "edits": gs.rewrite(Net(), *edits),
        "fx name": gs.rewrite(Net(), gs.insert_after("%relu", nn.Linear(3, 3))),
        "extract": gs.rewrite(Net(), gs.extract("hidden", gs.op("relu"))),
        "pass": gs.rewrite(Net(), unchanged),
        "stacked": gs.partial(gs.optimize(gs.rewrite(Net(), gs.wrap("first", Adapter))), shift=2.0),
        "closure": gs.optimize(lambda x: net(x) * net(x)),
    }


def save(path):
    torch.manual_seed(0)
    x, made = torch.randn(2, 3), modules()
    with torch.no_grad():
        outputs = {name: module(x) for name, module in made.items()}
    states = {name: module.state_dict() for name, module in made.items()}
    values = [gs.extract("hidden"), gs.op("relu"), gs.input_of("first"), gs.trace, gs.rewrite, gs.replace, gs.op]
    torch.save({"x": x, "modules": made, "outputs": outputs, "states": states, "values": values}, path)
