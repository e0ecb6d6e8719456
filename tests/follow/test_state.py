"""Warm rewritten modules beside eager PyTorch, while Python state changes."""

import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from tests.follow.programs import REWRITES, generated, load, outcome
from tests.oracle import assert_close
from tests.searches import share_of

# Each has what sets the state up, what forward multiplies by, and what changes between calls.
SETTINGS = {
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
ACTIONS = {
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
SAVES = ("optimize", "compile", "partial")


@pytest.fixture(autouse=True)
def _ambient(monkeypatch):
    monkeypatch.setattr(nn.Softsign, "forward", nn.Softsign.forward)
    monkeypatch.setenv("GS_V", "0")


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("name", SETTINGS | ACTIONS)
def test_python_behaves_as_in_eager(name, rewrite, tmp_path):
    assert outcome(tmp_path, rewrite, *(SETTINGS | ACTIONS)[name]) == ("saved" if rewrite in SAVES else "same")


@pytest.mark.search
@pytest.mark.parametrize("seed", range(max(100, share_of(100))))
def test_generated_state(seed, tmp_path):
    chooser = random.Random(seed)
    rewrite, program = chooser.choice(list(REWRITES)), generated(chooser)
    assert outcome(tmp_path, rewrite, *program) == ("saved" if rewrite in SAVES else "same"), program


@pytest.mark.parametrize("rewrite", [name for name in REWRITES if name != "split"])
def test_each_call_runs_the_code_once(rewrite, tmp_path):
    program, x = load(tmp_path, "calls = itertools.count()", "next(calls) * 0 + 1", "pass"), torch.ones(2, 3)
    fn = REWRITES[rewrite](program.net, x)
    for _ in range(6):
        fn(x, x + 1)
    assert next(program.calls) == 6


def test_counting_flops_costs_no_new_trace():
    layer, x = nn.Linear(4, 4), torch.ones(1, 4)
    fast = gs.optimize(lambda x: layer(x) + layer(x))
    fast(x)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 32


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rewrite", [gs.optimize, gs.compile, lambda fn: gs.rewrite(fn, gs.extract("output"))])
def test_a_rewrite_inside_another_leaves_no_draw_behind(rewrite, threads, monkeypatch):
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
        with Meanwhile(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*under the function mode `Meanwhile`", gs.FallbackWarning)
            fast(torch.ones(3))
    finally:
        idle.set(), other.join()
    drawn += [draw() for _ in range(20)]
    assert len(set(drawn)) == len(drawn) > 20
