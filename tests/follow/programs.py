"""Programs that read Python state, as source. Each is run twice over: once for eager, and once for a rewrite."""

import importlib.util
import itertools
import sys
import textwrap

import torch

import graphsurgeon as gs
from tests.oracle import assert_close, kernels_run_by

HEAD = """
import collections, contextvars, dataclasses, functools, itertools, os, random, threading, time, types, weakref
import numpy as np
import torch
from torch import manual_seed, nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, y):
        return gs.mark(self.a(x) * self.a(x), "cut") + self.b(y) * ({read})

net = Net()
def seen():
    return None
"""
REWRITES = {
    "optimize": lambda net, x: gs.optimize(net),
    "compile": lambda net, x: gs.compile(net),
    "partial": lambda net, x: (lambda bound: lambda _, y: bound(y))(gs.partial(net, x)),
    "edit": lambda net, x: gs.rewrite(net, gs.insert_after("b", lambda h: h * 1)),
    "extract": lambda net, x: (lambda f: lambda *both: f(*both)["output"])(gs.rewrite(net, gs.extract("output"))),
    "pass": lambda net, x: gs.rewrite(net, lambda module: module),
    "split": lambda net, x: (lambda front, back: lambda *both: back(front(*both)))(
        *gs.split(net, (x, x + 1), at="cut")
    ),
}
_numbers = itertools.count()


def load(folder, setup, read, change):
    name = f"program_{next(_numbers)}"
    source = "import graphsurgeon as gs" + HEAD.format(read=read) + textwrap.dedent(setup)
    (path := folder / f"{name}.py").write_text(f"{source}\ndef change(k):\n    {change}\n")
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    torch.manual_seed(0)
    spec.loader.exec_module(module)
    return module


def _calls(program, fn, x, y):
    found = []
    for call in range(8):
        if call in (4, 6):
            program.change(call)
        found.append([fn(x, y), program.seen(), torch.rand(())])
    return found


def outcome(folder, rewrite, setup, read, change="pass"):
    """Asserts eager's results. Gives whether work was "saved" at the end."""
    x, y = torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(1))
    found = []
    for is_rewritten in (False, True):
        program = load(folder, setup, read, change)
        fn = REWRITES[rewrite](program.net, x) if is_rewritten else program.net
        if rewrite == "split":  # It calls the model to find the cut, so that both start afresh from here.
            fn(x, y)
            torch.manual_seed(0)
            exec(textwrap.dedent(setup), vars(program))
        found.append(_calls(program, fn, x, y))
    assert_close(*found, 1e-5)
    return "saved" if kernels_run_by(lambda: fn(x, y))["addmm"] < 3 else "same"


# Where a value lives: what makes the place, and the expression for it.
HOMES = [
    ("held = {new}", "held"),
    ("net.held = {new}", "self.held"),
    ("Net.held = {new}", "self.held"),
    ("net.a.weight.held = {new}", "self.a.weight.held"),
    ("def make(v):\n    return lambda: v\nget = make({new})", "get()"),
    ("def get(v={new}):\n    return v", "get()"),
    ("class Helper:\n    def __init__(self):\n        self.v = held\nheld = {new}", "Helper().v"),
    ("class Helper:\n    def __getitem__(self, _):\n        return held\nheld = {new}\nnet.h = Helper()", "self.h[0]"),
    ("Net.held = property(lambda self: held)\nheld = {new}", "self.held"),
    ("net.held_1 = {new}", "getattr(self, f'held_{{len(x) - 1}}')"),
    ("get = functools.partial(lambda v: v, {new})", "get()"),
    ("var = contextvars.ContextVar('var')\nvar.set({new})", "var.get()"),
    ("settings = types.ModuleType('settings')\nsettings.held = {new}\nnet.s = settings", "self.s.held"),
]
# What holds a value: its declarations, a new one around {v}, and the place inside of {h}.
HOLDERS = [
    ("", "[{v}]", "{h}[0]"),
    ("", "dict(k={v})", "{h}['k']"),
    ("", "collections.deque([{v}])", "{h}[0]"),
    ("", "collections.OrderedDict(a=0, k={v})", "{h}['k']"),
    ("", "types.SimpleNamespace(k={v})", "{h}.k"),
    ("", "(0, [{v}])", "{h}[1][0]"),
    ("@dataclasses.dataclass(slots=True)\nclass Slots:\n    k: object", "Slots({v})", "{h}.k"),
    ("", "type('Defaults', (), dict(k={v}))()", "{h}.k"),
    ("class Table(dict):\n    pass", "having(Table(), {v})", "{h}.k"),
    ("class Items(list):\n    pass", "having(Items(), {v})", "{h}.k"),
    ("", "having(lambda: 0, [{v}])", "{h}.k[0]"),
    ("", "having(threading.local(), {v})", "{h}.k"),
    ("", "having(nn.Identity(), {v})", "{h}.k"),
    ("", "having(torch.zeros(1), {v})", "{h}.k"),
]
# The value, how forward turns it into a number, and how it changes.
LEAVES = [
    ("1.5", "{p}", "{p} = k / 2"),
    ("True", "2 if {p} else 3", "{p} = k > 4"),
    ("'sin'", "getattr(x, {p})()", "{p} = 'cos' if k > 4 else 'exp'"),
    ("np.ones(2)", "float({p}[1])", "{p}[1] = k"),
    ("torch.ones(3)", "{p}", "{p} = torch.full((3,), k / 2)"),
    ("torch.ones(3)", "{p}", "{p}.add_(k)"),
    ("{{1}}", "len({p})", "{p}.add(k)"),
    ("dict(a=1)", "len(next(iter({p})))", "{p}['a' * k] = {p}.popitem()[1]"),
    ("torch.sin", "{p}(x)", "{p} = torch.cos if k > 4 else torch.exp"),
    ("bytearray(b'a')", "{p}[0]", "{p}[0] = k"),
]
HAVING = "def having(holder, value):\n    holder.k = value\n    return holder\n"


def generated(random):
    """The setup, the read and the change of one program."""
    (home, place), (new, read, change) = random.choice(HOMES), random.choice(LEAVES)
    holders = random.choices(HOLDERS, k=random.randint(1, 3))
    new, place = new.format(), place.format()
    for _, around, _ in reversed(holders):
        new = around.format(v=new)
    for _, _, inside in holders:
        place = inside.format(h=place)
    setup = "\n".join([HAVING, *dict.fromkeys(declared for declared, _, _ in holders), home.format(new=new)])
    return setup, read.format(p=place), "self, x = net, [0, 0]; " + change.format(p=place)
