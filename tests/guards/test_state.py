"""Warm rewritten modules beside eager PyTorch, while Python state changes."""

import dis
import gc
import os
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from graphsurgeon._capture.builder import Escaped
from graphsurgeon._guards import code, observer
from graphsurgeon._guards.reach import StateFinder
from tests.guards.programs import REWRITES, generated, outcome
from tests.oracle import assert_close, kernels_run_by
from tests.searches import share_of

# Each has what sets the state up, what forward multiplies by, and what changes between calls.
GUARDED = {
    "slots": ("class S:\n    __slots__ = ('v',)\nnet.s = S()\nnet.s.v = 1", "self.s.v", "net.s.v = k"),
    "class defaults": ("class S:\n    v = 1\nnet.s = S()", "self.s.v", "net.s.v = k"),
    "empty namespace": ("ns = types.SimpleNamespace()", "getattr(ns, 'v', 1)", "ns.v = k"),
    "dict subclass": ("class D(dict): pass\nnet.d = D()\nnet.d.v = 1", "self.d.v", "net.d.v = k"),
    "function attribute": ("def f(): pass\nf.v = 1", "f.v", "f.v = k"),
    "parameter attribute": ("net.b.bias.v = 1", "self.b.bias.v", "net.b.bias.v = k"),
    "settings module": ("net.s = types.ModuleType('s')\nnet.s.v = 1", "self.s.v", "net.s.v = k"),
    "weak reference": ("class S: v = 1\ns = S()\nnet.s = weakref.ref(s)", "self.s().v", "s.v = k"),
    "renamed key": ("d = {'a': 1}", "len(next(iter(d)))", "d['a' * k] = d.popitem()[1]"),
    "reordered keys": ("d = collections.OrderedDict(a=1, b=2, c=3)", "[*d.values()][0]", "d.move_to_end([*d][0])"),
    "global in __init__": ("V = [1]\nclass H:\n    def __init__(s): s.v = V[0]", "H().v", "V[0] = k"),
    "global in __getitem__": ("V = 1\nclass H:\n    __getitem__ = lambda s, i: V\nh = H()", "h[0]", "global V; V = k"),
    "context variable": ("v = contextvars.ContextVar('v', default=1)", "v.get()", "v.set(k)"),
    "thread-local": ("local = threading.local()\nlocal.v = 1", "local.v", "local.v = k"),
    "environment": ("os.environ['GS_V'] = '1'", "int(os.getenv('GS_V'))", "os.environ['GS_V'] = str(k)"),
    "learning rate": (
        "o = torch.optim.SGD(net.parameters(), 1)",
        "o.param_groups[0]['lr']",
        "o.param_groups[0]['lr'] = k",
    ),
    "cleared cache": ("V = [1]\nf = functools.lru_cache(lambda: V[0])", "f()", "V[0] = k; f.cache_clear()"),
    "patched class": (
        "nn.Softsign.forward = lambda s, x: x\nnet.act = nn.Softsign()",
        "self.act(x)",
        "nn.Softsign.forward = lambda s, x: x * k",
    ),
    "reloaded function": ("f = lambda: 1", "f()", "f.__code__ = eval(f'lambda: {k}').__code__"),
    "backend flag": (
        "torch.backends.cudnn.benchmark = False",
        "1 + torch.backends.cudnn.benchmark",
        "torch.backends.cudnn.benchmark = k == 4",
    ),
    "log level": (
        "import logging\nlog = logging.Logger('a')",
        "1 + log.isEnabledFor(10)",
        "log.setLevel(k * 2); log._cache.clear()",
    ),
    "context decorator": (
        "import contextlib\nV = 1\n@contextlib.contextmanager\ndef c():\n    yield\nf = c()(lambda: V)",
        "f()",
        "global V; V = k",
    ),
    "name in a variable": (
        "def get(a, b):\n    return getattr(a, b, 'no')\nnet.v1 = [1]",
        "get(self, 'v%d' % (len(x) - 1))[0]",
        "net.v1[0] = k",
    ),
    "name from a call's result": (
        "def pick(_): return net\ndef get(n):\n    return getattr(pick('a'), n)\nnet.v1 = [1]",
        "get('v%d' % (len(x) - 1))[0]",
        "net.v1[0] = k",
    ),
    "getattr by another name": (
        "def get(a, b):\n    read = getattr\n    return read(a, b)\nnet.v1 = [1]",
        "get(self, 'v%d' % (len(x) - 1))[0]",
        "net.v1[0] = k",
    ),
    "annotated class": (
        "import typing\nT = typing.TypeVar('T')\nclass S(typing.Generic[T]):\n    v: T = 1\nnet.s = S()",
        "self.s.v * bool(T)",
        "net.s.v = k",
    ),
    "deep write": (
        "c = types.SimpleNamespace(a=[[[[types.SimpleNamespace(n=torch.zeros(3))]]]])",
        "c.a[0][0][0][0].n.add_(1).clone()",
    ),
    "large list": ("net.v = [1] * 3000", "self.v[-1]", "net.v[-1] = k"),
    "large array": ("net.v = np.ones(3000)", "float(self.v[-1])", "net.v[-1] = k"),
    "new global": (
        "def keep(x):\n    global K\n    K = x\n    return 1\nseen = lambda: K",
        "keep(x * self.b.bias)",
        "net.b.bias.detach().add_(k)",
    ),
    "kept in a namespace": (
        "ns = types.SimpleNamespace()\nseen = lambda: ns.v",
        "setattr(ns, 'v', x.exp() * self.b.bias) or 1",
        "net.b.bias.detach().add_(k)",
    ),
    "unread iterator": ("net.other = itertools.count()\nnet.v = 1", "self.v", "net.v = k; next(net.other)"),
    "generator on another branch": (
        "net.r = np.random.default_rng(0)",
        "self.r.random() if x.ndim > 2 else 2",
        "net.r.random()",
    ),
    "hostile tuple": (
        "class T(tuple):\n    __len__ = __iter__ = __bool__ = None\nnet.t = T((1,))",
        "self.t[0]",
        "net.t = T((k,))",
    ),
    "hostile object": (
        "class S:\n    __class__ = property(lambda s: 1 / 0)\n    def __getattr__(s, name): 1 / 0\n"
        "s = S()\ns.v = 1\nvars(net)['s'] = s",
        "self.s.v",
        "s.v = k",
    ),
}
UNGUARDABLE = {
    "NumPy generator": ("net.r = np.random.default_rng(0)", "self.r.random()"),
    "NumPy's global generator": ("np.random.seed(0)", "np.random.beta(1, 1)"),
    "Python generator": ("r = random.Random(0)", "r.random()"),
    "Python's global generator": ("random.seed(0)", "random.uniform(1, 2)"),
    "unseeded generator": ("", "np.random.default_rng().random() * 0 + 1"),
    "counter": ("c = itertools.count(1)", "next(c)"),
    "generator": ("net.g = (i for i in range(99))", "next(self.g)"),
    "array element": ("a = np.zeros(1)\ndef step():\n    a[0] += 1\n    return float(a[0])", "step()"),
    "weak proxy": ("class S: v = 1\ns = S()\nnet.s = weakref.proxy(s)", "self.s.v", "s.v = k"),
    "clock": ("", "time.time() > 0"),
    "file": ("def get():\n    with open(__file__) as f:\n        return len(f.readline())", "get()"),
    "printing": ("", "print(end='') or 1"),
    "fork_rng": ("def draw():\n    with torch.random.fork_rng():\n        return torch.rand(3)", "draw()"),
    "late seed": ("", "(torch.rand(3), torch.manual_seed(1))[0]"),
    "imported seed": ("", "(manual_seed(1), torch.rand(3))[1]"),
    "huge list": ("net.v = [1] * 60_000", "self.v[-1]", "net.v[-1] = k"),
}
SKIPS_PYTHON = ("optimize", "compile", "partial")


@pytest.fixture(autouse=True)
def _ambient(monkeypatch):
    monkeypatch.setattr(nn.Softsign, "forward", nn.Softsign.forward)
    monkeypatch.setenv("GS_V", "0")


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("name", GUARDED)
def test_state_that_guards_follow(name, rewrite, tmp_path):
    assert outcome(tmp_path, rewrite, *GUARDED[name]) == ("saved" if rewrite in SKIPS_PYTHON else "same")


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("name", UNGUARDABLE)
def test_state_that_no_guard_can_follow(name, rewrite, tmp_path):
    expected = {"optimize": "warned", "partial": "warned", "pass": "refused", "split": "refused"}.get(rewrite, "same")
    assert outcome(tmp_path, rewrite, *UNGUARDABLE[name]) == expected


@pytest.mark.search
@pytest.mark.parametrize("seed", range(max(100, share_of(100))))
def test_generated_state(seed, tmp_path):
    chooser = random.Random(seed)
    rewrite, program = chooser.choice(list(REWRITES)), generated(chooser)
    assert outcome(tmp_path, rewrite, *program) == ("saved" if rewrite in SKIPS_PYTHON else "same"), program


@pytest.mark.parametrize("name", ["global in __init__", "function attribute", "slots", "name in a variable"])
def test_unknown_opcodes_leave_nothing_unguarded(name, tmp_path, monkeypatch):
    def renamed(function):
        steps = dis.get_instructions(function)
        if not function.co_filename.startswith(str(tmp_path)):
            return steps
        return [types.SimpleNamespace(opname="NEW", opcode=-1, arg=step.arg, argval=None) for step in steps]

    monkeypatch.setattr(code, "dis", types.SimpleNamespace(get_instructions=renamed, hasname=dis.hasname))
    code.mentions_of.cache_clear()
    try:
        assert outcome(tmp_path, "optimize", *GUARDED[name]) == "saved"
    finally:
        code.mentions_of.cache_clear()


@pytest.mark.parametrize("error", [ValueError, Escaped])
def test_guards_that_fail_at_any_function_leave_no_patch_on(error, monkeypatch):
    """The guards run inside a profiler hook, so what they raise can land in any `__exit__`."""
    model, x, enter = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2), StateFinder.enter
    edited, call = gs.rewrite(model, gs.replace("1", torch.tanh)), nn.Module._call_impl
    expected, failed = edited(x), []

    def fail_somewhere_new(self, function, namespace):
        if function not in failed:
            failed.append(function)
            raise error("no such opcode")
        enter(self, function, namespace)

    monkeypatch.setattr(StateFinder, "enter", fail_somewhere_new)
    kept = []  # A notebook keeps the traceback, and the frames in it.
    while True:
        try:
            front, back = gs.split(edited, x, at="0")
            break
        except gs.GraphSurgeonError as refusal:
            assert "no such opcode" in str(refusal)
            kept.append(refusal)
        assert nn.Module._call_impl is call and gc.isenabled()
        assert_close([edited(x), model(x)], [expected, model[0](x).relu()])
    assert len(kept) == len(failed) > 3
    assert_close(back(front(x)), expected)


@pytest.fixture
def unseen(monkeypatch):
    """State that the guards miss: the native functions of `os` pass for pure."""
    monkeypatch.setattr(observer, "_PURE", observer._PURE | {"posix", "nt", "os"})


def test_a_second_recording_has_to_agree(unseen):
    fast = gs.optimize(lambda x: (x.sin() + x.sin()) * os.urandom(6).__hash__())
    with pytest.warns(gs.FallbackWarning, match=r"test_state.py:\d+ does not do the same in two recordings"):
        assert fast(torch.ones(1)) != fast(torch.ones(1))


def test_a_recording_is_checked_again_at_growing_intervals(unseen, tmp_path):
    folder, x = str(tmp_path), torch.ones(1)
    fast = gs.optimize(lambda x: (x.sin() + x.sin()) * len(os.listdir(folder)))
    extra = [call for call in range(300) if kernels_run_by(lambda: fast(x))["sin"] > 1]
    assert extra == [0, 64, 128, 256]
    (tmp_path / "new").touch()
    with pytest.warns(gs.FallbackWarning, match="Up to 256 earlier results may be stale"):
        results = [fast(x) for _ in range(300)]
    assert_close(results[-1], 2 * x.sin())


def test_a_counter_stops_the_tracing_early():
    layer = nn.Tanh()
    layer.calls = 0

    def counted(x):
        layer.calls += 1
        return layer(x) + layer(x)

    fast = gs.optimize(counted)
    with pytest.warns(gs.FallbackWarning, match=r"`Tanh\.calls` changed so often"):
        for _ in range(6):
            fast(torch.ones(1))
    assert layer.calls == 6


def test_counting_flops_costs_no_new_trace():
    layer, x = nn.Linear(4, 4), torch.ones(1, 4)
    fast = gs.optimize(lambda x: layer(x) + layer(x))
    fast(x)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 32


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rewrite", [gs.optimize, gs.compile, lambda fn: gs.rewrite(fn, gs.extract("output"))])
def test_a_dry_run_inside_another_leaves_no_draw_behind(rewrite, threads, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    model, x = nn.Sequential(nn.Dropout(), nn.ReLU()), torch.ones(99)
    torch.manual_seed(0)
    expected = nn.functional.dropout(x).tanh(), torch.rand(3)
    torch.manual_seed(0)
    found = rewrite(gs.rewrite(model, gs.replace(nn.ReLU, nn.Tanh())))(x)
    assert_close((found["output"] if isinstance(found, dict) else found, torch.rand(3)), expected, 0)


@pytest.mark.parametrize("rewrite", [gs.optimize, gs.compile, lambda fn: gs.rewrite(fn, gs.extract("output"))])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()])
def test_another_threads_generator_is_never_rewound(rewrite, draw):
    drawn = []

    class Meanwhile(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.cos:
                thread = threading.Thread(target=lambda: drawn.append(draw()))
                thread.start(), thread.join()
            return func(*args, **(kwargs or {}))

    fast, idle = rewrite(lambda x: torch.cos(nn.functional.dropout(x)) + x.exp() + x.exp()), threading.Event()
    (other := threading.Thread(target=idle.wait)).start()
    try:
        with Meanwhile():
            fast(torch.ones(3))
    finally:
        idle.set(), other.join()
    drawn += [draw() for _ in range(20)]
    assert len(set(drawn)) == len(drawn) > 20
