"""Rewritten modules of every kind that a release can store.

`save(path)` stores them with the graphsurgeon that is installed. `format_1.pt` is from commit 48bfc01,
`format_2.pt` and `format_2_more.pt` from f70a863, and `format_3.pt` from release 0.3.0, all under Python 3.11. They
must never be written again.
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


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x, scale=1.0):
        return self.layer(x) * scale


class Nested(nn.Module):
    """It has a block that takes two arguments, a batch norm, and a nested argument."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.pair, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), Pair(), nn.Linear(3, 3)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x, more=None):
        hidden = self.pair(self.norm(self.first(x)).relu(), 2.0)
        return self.last(hidden) + (0 if more is None else 0 * more["shifts"][0].sum())


def more_modules():
    """The kinds that format 2 added."""
    x, gate = torch.ones(2, 3), nn.Linear(3, 3)
    nested = {"more": {"shifts": [torch.ones(3), slice(1, 2)], "name": ("a", 1)}}
    return {
        "compile": gs.compile(Net(), assume_equal=[gs.input_of("first")], rtol=1e-3, atol=1e-3),
        "compiled method": gs.compile(Net().forward),
        "checkpoint": gs.checkpoint(Net(), budget=0.9, strict=False),
        "checkpoint in bytes": gs.checkpoint(Net(), budget="1GB"),
        "applied to modules": gs.apply(Net(), gs.wrap("second", Adapter), gs.insert_after("first", nn.PReLU())),
        "applied to ops": gs.apply(Net(), gs.replace(gs.op("relu"), nn.PReLU()), gs.insert_after("hidden", torch.tanh)),
        "applied to an input": gs.apply(Nested(), gs.insert_after(gs.input_of("last"), nn.LayerNorm(3))),
        "applied function": gs.apply(Net(), gs.replace("second", torch.tanh)),
        "applied closure": gs.apply(Net(), gs.replace("second", lambda x: gate(x).sin())),
        "removed": gs.apply(Nested(), gs.remove("pair"), gs.remove(gs.op("relu"))),
        "removed by rewrite": gs.rewrite(Nested(), gs.remove("pair")),
        "each": gs.rewrite(Nested(), gs.insert_after(nn.Linear, each=nn.PReLU)),
        "pruned": gs.prune(Nested(), x, channels={"first": [1]}),
        "folded": gs.fold_batch_norm(Nested(), x),
        "nested split": nn.Sequential(*gs.split(Nested(), x, at="pair")),
        "nested front": gs.split(Nested(), x, nested, at="pair")[0],
        "nested partial": gs.partial(Nested(), **nested),
    }


class Tupled(nn.Module):
    """Its blocks give pairs."""

    class Block(Pair):
        def forward(self, x, extra):
            return x + self.layer(x), extra

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([self.Block(), self.Block()])

    def forward(self, x):
        extra = x.sin()
        for block in self.blocks:
            x, extra = block(x, extra)
        return x + extra


def newest_modules():
    """The kinds that format 3 added."""
    net = Net()
    return {
        "skipped": gs.prune(
            Tupled(), torch.ones(2, 3), blocks={"blocks.*": 0.5}, importance={"blocks.0": 0, "blocks.1": 1}
        ),
        "share": gs.share(Net()),
        "auto budget": gs.checkpoint(Net(), budget="auto"),
        "tied closure": gs.apply(net, gs.insert_after("second", lambda x: x @ net.first.weight)),
    }


KINDS = {
    "format_1": [modules],
    "format_2": [modules],
    "format_2_more": [more_modules],
    "format_3": [modules, more_modules, newest_modules],
}


def made_in(file):
    return {name: module for make in KINDS[file] for name, module in make().items()}


def values_in(file):
    values = [gs.extract("hidden"), gs.op("relu"), gs.input_of("first"), gs.trace, gs.rewrite, gs.replace, gs.op]
    more = [gs.remove("first"), gs.compile, gs.checkpoint, gs.apply, gs.prune, gs.draw, gs.mark, gs.graft, gs.jacobian]
    return values + more * (more_modules in KINDS[file])


def save(path):
    torch.manual_seed(0)
    x, made = torch.randn(2, 3), made_in(path.stem)
    with torch.no_grad():
        outputs = {name: module(x) for name, module in made.items()}
    states = {name: module.state_dict() for name, module in made.items()}
    torch.save({"x": x, "modules": made, "outputs": outputs, "states": states, "values": values_in(path.stem)}, path)
