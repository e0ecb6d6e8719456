"""Where the recording does not cover a rerun, the full call runs, with one warning."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from tests.oracle import assert_close, assert_same_at_every_order
from tests.zoo import build, mlp, rand


def falls_back(run, changes, match):
    with pytest.warns(gs.FallbackWarning, match=match) as caught:
        new = run.rerun(changes)
    (warning,) = [w for w in caught if w.category is gs.FallbackWarning]
    assert warning.filename == __file__
    assert new.report.fallback in str(warning.message)
    assert new.report.flops_saved == 0
    return new


def closes_over_a_value(x):
    scale = x.detach().exp()

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * scale)

    return Scaled.apply(x)


def hook_closes_over_a_value(x):
    h = x * 2
    h.register_hook(lambda grad: grad * h.detach())
    return h.sin()


def catches_an_error(x):
    try:
        return torch.linalg.cholesky(torch.diag(-x))
    except RuntimeError:
        return x * 2


def catches_an_error_later(x):
    try:
        return torch.linalg.cholesky(torch.diag(x))
    except RuntimeError:
        return x * 2


def uses_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result() * 2


def uses_torchscript(x):
    return torch.jit.CompilationUnit("def f(x):\n  return x.sin() * 2\n").f(x)


def uses_a_backward_hook(x):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    return layer(x)


def writes_to_sparse_values(x):
    sparse = x.detach().to_sparse()
    sparse.values().mul_(2)
    return sparse.to_dense() * x


def reuses_an_array(x):
    array = np.zeros(1, "f")
    for i in range(3):
        array[:] = i
        x = x + torch.from_numpy(array) + torch.as_tensor(array)
    return x


PROGRAMS = {
    "deepcopy": (lambda x: copy.deepcopy(x.detach()) * x, "deepcopy"),
    "sparse write": (writes_to_sparse_values, "sparse"),
    "array write": (reuses_an_array, "NumPy array"),
    "branch": (lambda x: x.sin() if x.sum() > 0 else x.cos(), "`bool`"),
    "item": (lambda x: x * x.max().item(), "`item`"),
    "tolist": (lambda x: x * sum(x.tolist()), "`tolist`"),
    "data-dependent shape": (lambda x: x * len(x[x > 0]), "`len`"),
    "data-dependent count": (lambda x: sum(x[x > 0].unbind(), x.sum()), "another structure"),
    "rrelu": (lambda x: F.rrelu(x, training=True) + torch.rand(3), "random numbers"),
    "numpy": (lambda x: x * torch.from_numpy(np.sin(x.detach().numpy())), "NumPy"),
    "Variable": (lambda x: x * torch.autograd.Variable(x.detach()), "Variable"),
    "vmap": (lambda x: torch.vmap(torch.sin)(x), "torch.func"),
    "func.grad": (lambda x: torch.func.grad(lambda x: x.sin().sum())(x), "torch.func"),
    "inner trace": (lambda x: gs.trace(torch.sin, x).output * 2, "gs.trace"),
    "TorchScript": (uses_torchscript, "TorchScript"),
    "backward closure": (closes_over_a_value, "closes over"),
    "hook closure": (hook_closes_over_a_value, "closes over"),
    "backward hook": (uses_a_backward_hook, "backward hook"),
    "caught error": (catches_an_error, "catches an error"),
    "new error": (catches_an_error_later, "raised"),
    "thread": (uses_a_thread, "another thread"),
}


@pytest.mark.parametrize("name", list(PROGRAMS))
def test_what_cannot_be_replayed_falls_back_and_names_the_line(name):
    fn, reason = PROGRAMS[name]
    first, second = torch.tensor([1.0, 2, 3], requires_grad=True), torch.tensor([-1.0, -2, -4], requires_grad=True)
    torch.manual_seed(1)
    run = gs.trace(fn, first)
    state = torch.get_rng_state()
    new = falls_back(run, {0: second}, reason)
    assert re.search(r"test_fallback\.py:\d+", new.report.fallback)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert_same_at_every_order(new.output, [second], fn(second), [second], tolerance=1e-6)


def test_a_guard_that_holds_costs_no_fallback():
    run = gs.trace(PROGRAMS["branch"][0], torch.ones(3))
    assert_close(run.rerun({0: torch.full((3,), 2.0)}).output, torch.full((3,), 2.0).sin())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.step = nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, log):
        log.append(x)
        self.total = self.total + x.detach().mean(0)
        h = self.step(self.drop(self.norm(x)) + self.total)
        return self.step(h) * len(log) if x.sum() > 0 else h


def test_the_full_call_sees_the_recorded_state_and_leaves_no_mark():
    model, log, x = Gated(), [], rand(3, 4)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    run = gs.trace(model, (x - 5, log))
    buffers, state = list(model.buffers()), copy.deepcopy(model.state_dict())
    new = falls_back(run, {"x": x + 5, "step": lambda h: h * 2}, "`bool`")
    assert_close(model.state_dict(), state, 0)
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    assert len(log) == 1
    twin.step.register_forward_hook(lambda _, __, h: h * 2)  # Also on the call that the recording did not make.
    torch.manual_seed(1)
    expected = twin(x + 5, [])
    assert_same_at_every_order(new.output, [x, *model.parameters()], expected, [x, *twin.parameters()], tolerance=1e-4)


def test_a_write_that_only_the_new_branch_makes_goes_to_a_copy():
    y = torch.ones(2)
    run = gs.trace(lambda x, y: y.mul_(3) if x > 0 else y, (torch.tensor(-1.0), y))
    assert falls_back(run, {"x": torch.tensor(1.0)}, "`bool`").output.tolist() == [3, 3]
    assert y.tolist() == [1, 1]


def test_tensors_hung_on_the_result_are_kept():
    def f(x):
        y = x * 2
        y.aux = x + 1
        return y

    assert falls_back(gs.trace(f, torch.ones(1)), {0: torch.zeros(1)}, "attributes").output.aux == 1


def test_a_fallback_is_a_run_like_any_other():
    net = mlp(4, 4, 4)

    def f(x):
        h = gs.mark(net(x), "h")
        return h.sin() if x.sum() > 0 else h.cos()

    x = torch.ones(2, 4)
    new = falls_back(gs.trace(f, x).rerun({gs.op("tanh"): lambda h: h * 2}), {"x": -x}, "`bool`")

    def hidden(x):
        return net[2](net[:2](x) * 2)

    assert_close(new["h"], hidden(-x))
    assert new.rerun({"h": lambda h: h + 1}).report.flops == 0
    assert_close(new.rerun({"x": -2 * x}).output, hidden(-2 * x).cos())
    assert_close(falls_back(new, {"x": 2 * x}, "`bool`").output, hidden(2 * x).sin())


def test_a_cache_does_not_grow_when_the_padding_changes():
    case, twin = build("gpt2_cached"), build("gpt2_cached")
    case.kwargs["attention_mask"] = torch.ones(2, 6, dtype=torch.long)
    ids = case.args[0][:, :1]
    run = gs.trace(case.fn, ids, {**case.kwargs, "attention_mask": torch.ones(2, 5, dtype=torch.long)})
    mask = twin.kwargs["attention_mask"][:, :5]
    with pytest.warns(gs.FallbackWarning):
        new = run.rerun({"attention_mask": mask})
    assert case.kwargs["past_key_values"].get_seq_length() == 5
    assert_close(new.output, twin.fn(ids, **{**twin.kwargs, "attention_mask": mask}))


def test_a_hook_that_keeps_tensors_fires_again_and_one_that_counts_does_not():
    net, kept, calls = mlp(4, 4, 4), [], []
    net[0].register_forward_hook(lambda _, __, out: kept.append(out.detach()))
    net[2].register_forward_hook(lambda *_: calls.append(1))
    run = gs.trace(net, torch.randn(2, 4))
    run.rerun({"1": torch.zeros(2, 4)})
    assert (len(kept), len(calls)) == (1, 1)
    falls_back(run, {0: (x := torch.randn(2, 4))}, "hook on `0`")
    assert_close(kept[1], net[0](x))


def test_one_tensor_passed_twice_can_be_changed_once():
    x = torch.ones(2)
    new = falls_back(gs.trace(lambda a, b: a - b, (x, x)), {"a": x * 3}, "same tensor")
    assert_close(new.output, x * 2)


def test_a_reentrant_checkpoint():
    net = mlp(4, 4, 4)
    run = gs.trace(lambda x: checkpoint(net, x, use_reentrant=True), rand(2, 4))
    falls_back(run, {0: (x := rand(2, 4))}, "custom Function").output.sum().backward()
    assert_close(x.grad, torch.autograd.grad(net(x).sum(), x))


def test_a_lazy_module_is_initialized_by_the_trace():
    net = nn.LazyLinear(2)
    run = gs.trace(net, torch.randn(2, 4))
    assert_close(falls_back(run, {0: (x := torch.randn(2, 4))}, "lazy").output, net(x))


def test_a_full_call_leaves_a_deeply_nested_tensor_alone():
    nest = [[[[[[torch.zeros(1)]]]]]]

    def fn(x):
        return (x if x.sum() > 0 else -x) * nest[0][0][0][0][0][0].add_(1)

    assert falls_back(gs.trace(fn, torch.ones(1)), {0: -torch.ones(1)}, "bool").output == 1 == nest[0][0][0][0][0][0]
