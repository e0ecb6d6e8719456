"""Steps whose Python has to run at every call, beside eager PyTorch."""

import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from benchmarks.losses import slope
from tests.compile.twins import always_compiled, assert_same_step, first_order, flops_of
from tests.oracle import assert_close, assert_same_at_every_order
from tests.zoo import StraightThrough, mlp


def is_all_compiled(step):
    return step.gs_report.served_by == "graph" and "early" not in "".join(step.gs_report.refused)


class Trainer:
    """A whole step, with a NumPy sampler, an annealed weight, a log and the optimizer."""

    def __init__(self, middle=lambda h: h):
        torch.manual_seed(0)
        self.net, self.middle, self.log = mlp(2, 16, 16, 1), middle, []
        self.optimizer, self.sampler = torch.optim.Adam(self.net.parameters(), 0.01), np.random.default_rng(0)

    def step(self):
        x = torch.as_tensor(self.sampler.random((32, 2), np.float32)).requires_grad_()
        u = self.middle(self.net(x))
        loss = u.square().mean() + 0.9 ** len(self.log) * slope(self.net(x), x).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.log.append(loss.item())
        return u


def trained_alike(middle=lambda h: h, steps=6):
    ours, twin = Trainer(middle), Trainer(middle)
    found, step = [], always_compiled(ours.step)
    for call, trainer in ((step, ours), (twin.step, twin)):
        torch.manual_seed(1)
        found.append(
            [[call() for _ in range(steps)], trainer.net.state_dict(), torch.tensor(trainer.log), torch.rand(1)]
        )
    assert {type(u) for u in found[0][0]} == {torch.Tensor}
    assert_close(*found, 1e-4)
    return step, twin


def test_a_whole_step_is_one_program_whatever_its_python_does():
    step, twin = trained_alike()
    graphs = step.gs_report.graphs
    assert flops_of(step) < 0.85 * flops_of(twin.step)
    assert is_all_compiled(step) and step.gs_report.graphs[0] is graphs[0]
    assert "test_followed.py" in "".join(step.gs_report.changed)


def test_a_seeded_run_gives_the_same_bits_twice():
    trainers = [Trainer(), Trainer()]
    for step in (always_compiled(trainer.step) for trainer in trainers):
        [step() for _ in range(6)]
    assert trainers[0].log == trainers[1].log


def _hooked(h):
    h.register_hook(lambda gradient: 2 * gradient)
    return h


def _written_after_use(h):
    scale = torch.ones(32, 1)
    h = h + scale
    scale.add_(1), scale.data.mul_(2), scale.numpy().fill(7)
    return h


def _filled(h):
    table = torch.zeros(32, 2)
    table[:, 1:] = h
    assert table.requires_grad
    return table.sum(1, keepdim=True)


def _caught(h):
    try:
        return h[torch.tensor([int(torch.randint(64, ()))])] + h
    except IndexError:
        return h


def _in_a_thread(h):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, h).result() + h


def _own_leaf(h):
    leaf = h.detach().requires_grad_()
    (leaf * 3).sum().backward()
    return h * leaf.grad


_scripted = torch.jit.CompilationUnit("def f(h):\n    return h.sin() * h + 1\n").f
MIDDLES = {
    "a hook": _hooked,
    "dropout": lambda h: F.dropout(h) + torch.rand(32, 1),
    "a branch": lambda h: h * 2 if h.mean() > torch.randn(()) else h,
    "NumPy": lambda h: h * float(h.detach().numpy().sum()),
    "a mask": lambda h: h[h > h.mean()].sum() + h,
    "a mask of the input": lambda h: h[torch.arange(32) % 3 == 0].sum() + h,
    "a filled tensor": _filled,
    "batch norm": lambda h: F.batch_norm(h.sin() + h, torch.zeros(1), torch.ones(1)),
    "a custom Function": lambda h: StraightThrough.apply(h) + h,
    "a rare custom Function": lambda h: StraightThrough.apply(h) if torch.rand(()) < 0.4 else h,
    "a checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=False),
    "a reentrant checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=True),
    "TorchScript": _scripted,
    "vmap": torch.vmap(torch.sin),
    "autocast": torch.autocast("cpu")(lambda h: (h @ torch.ones(1, 1)).float()),
    "a write in place": lambda h: h.clone().add_(1).relu_(),
    "a write after use": _written_after_use,
    "an error that is caught": _caught,
    "another thread": _in_a_thread,
    "a backward pass of its own": _own_leaf,
    "a reseeded generator": lambda h: (F.dropout(h), torch.manual_seed(3))[0],
    "another rewrite": gs.optimize(lambda h: h.sin() + h.sin()),
    "shared rows": gs.share(lambda h: h * F.linear(torch.ones(32, 2), torch.ones(1, 2))),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_what_cannot_be_put_off_runs_in_its_place(name):
    trained_alike(MIDDLES[name], steps=7)


def test_a_value_that_is_read_early_keeps_the_history_that_later_gradients_need():
    net, log = mlp(2, 8, 1), []

    def loss(x):
        u = net(x) + net(x)
        total = u.square().mean()
        log.append(total.item())
        return total + torch.autograd.grad(total, u, create_graph=True)[0].sum() + slope(u, x).square().mean()

    step, x = always_compiled(loss), torch.randn(5, 2, requires_grad=True)
    for _ in range(3):
        assert_close(*([value, first_order(value, net.parameters())] for value in (step(x), loss(x))), 1e-5)
    assert is_all_compiled(step)


def test_the_report_names_what_ended_a_program():
    assert "`register_hook` (test_followed.py:" in "".join(trained_alike(MIDDLES["a hook"])[0].gs_report.refused)


WAITS = ["dropout", "a mask of the input", "a custom Function", "autocast", "a write in place", "a filled tensor"]
WAITS += ["a reseeded generator", "another rewrite", "batch norm"]


@pytest.mark.parametrize("name", WAITS)
def test_what_leaves_the_step_in_one_program(name):
    assert is_all_compiled(trained_alike(MIDDLES[name])[0])


def test_an_error_names_the_users_line():
    weight = nn.Parameter(torch.ones(3))
    step = gs.compile(lambda index: (weight * 2)[index].sum())
    step(torch.tensor([0]))
    with pytest.raises(IndexError) as caught:
        step(torch.tensor([5]))
    assert caught.traceback[-1].path.name == "test_followed.py"
    assert not torch.overrides._get_current_function_mode_stack() and step(torch.tensor([1])) == 2


def test_a_write_through_numpy_reaches_only_the_later_ops():
    weight, array = nn.Parameter(torch.ones(3)), np.zeros(3, np.float32)

    def step():
        array[:], tensor, total = 0, torch.from_numpy(array), weight * 1
        for number in range(3):
            total = total * 2 + (tensor if number % 2 else torch.from_numpy(array))
            array[number] += 1
        return total, tensor.clone()

    compiled = always_compiled(step)
    assert_close([compiled() for _ in range(4)], [step()] * 4, 0)


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the copies that are taken of arrays."""
    sizes, string_at = [], ctypes.string_at
    monkeypatch.setattr(ctypes, "string_at", lambda address, size: sizes.append(size) or string_at(address, size))
    return sizes


def _mapped(net, folder):
    torch.save(net.state_dict(), folder / "weights")
    net.load_state_dict(torch.load(folder / "weights", mmap=True), assign=True)
    return net


def test_weights_that_are_mapped_from_a_checkpoint_are_not_copied(tmp_path, copied):
    net, x = _mapped(mlp(2, 8, 8, 1), tmp_path), torch.randn(5, 2)
    step = always_compiled(lambda: net(x).sum())
    for _ in range(3):
        copied.clear()
        step().backward()
    assert step.gs_report.served_by == "graph" and copied == []


def test_a_write_to_a_mapped_weight_reaches_only_the_later_ops(tmp_path):
    net, x = _mapped(mlp(2, 8, 1), tmp_path), torch.randn(5, 2)
    array = net[0].weight.detach().numpy()

    @torch.no_grad()
    def step():
        array[:] = 1
        first = net(x)
        array[:] = 2
        return first, net(x)

    compiled = always_compiled(step)
    assert_close([compiled() for _ in range(4)], [step()] * 4, 0)


def test_an_array_is_compared_only_where_it_is_read(copied):
    tensors, weight = [torch.from_numpy(np.ones(4, np.float32)) for _ in range(30)], nn.Parameter(torch.ones(4))
    assert always_compiled(lambda: sum(weight * tensor for tensor in tensors).sum())() == 120
    assert 30 <= len(copied) <= 5 * 30


@pytest.mark.parametrize("pick", [lambda data, at: data[at], lambda data, at: data[8:13], torch.take])
def test_a_dataset_in_numpy_is_not_copied_to_pick_a_batch(pick, copied):
    data, net = torch.from_numpy(np.random.default_rng(0).random((200_000, 1), np.float32)), mlp(1, 8, 1)

    def loss(at):
        x = pick(data, at).reshape(5, 1).clone().requires_grad_()
        return net(x).mean() + slope(net(x), x).square().mean()

    step = always_compiled(loss)
    for at in torch.randint(len(data), (4, 5)):
        assert_close(step(at), loss(at))
    assert step.gs_report.served_by == "graph" and sum(copied) < 1000


def test_an_annealed_float_is_an_input():
    net, x = mlp(2, 8, 1), torch.randn(5, 2, requires_grad=True)

    def loss(x, weight):
        return net(x).mean() + slope(net(x), x).square().mean() * weight

    step, programs = always_compiled(loss), set()
    for number in range(20):
        results = [fn(x, 1 / (1 + number)) for fn in (step, loss)]
        assert_close(*([each, first_order(each, net.parameters())] for each in results), 1e-5)
        programs.update(step.gs_report.graphs[:1])
    assert step.gs_report.served_by == "graph" and len(programs) == 2
    assert_close(copy.deepcopy(step)(x, 2.0), loss(x, 2.0), 1e-5)


def test_where_following_would_cost_more_than_it_saves_it_rests():
    modes, step = [], gs.compile(lambda x: modes.append(torch._C._len_torch_function_stack()) or x.sin())
    for _ in range(200):
        step(torch.ones(3, requires_grad=True))
    assert step.gs_report.served_by == "original" and sum(map(bool, modes)) < 25


def test_stock_deepxde_with_its_resampler(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    pytest.importorskip("deepxde")
    from benchmarks import stock

    losses = []
    for wrap in (always_compiled, lambda step: step):
        model = stock.model_of(stock.kovasznay, 0.02)
        step = model.train_step = wrap(model.train_step)
        losses.append(stock.trained(model, 9, period=3))
        assert wrap is not always_compiled or is_all_compiled(step)
    assert_close(*losses, 1e-3)


@pytest.mark.parametrize("index", [-1, [0, 2, 9]])
def test_only_the_rows_that_are_read_are_computed(index):
    head, x = nn.Linear(32, 64), torch.randn(16, 32)
    step = gs.compile(loss := lambda x: head(x)[index].square().sum())
    assert_same_step(step, loss, (x,), list(head.parameters()), 1e-4)
    assert flops_of(lambda: step(x).backward()) <= flops_of(lambda: loss(x).backward()) * 3 / 16


def test_a_step_too_small_to_repay_following_steps_aside():
    step, x = gs.compile(lambda x: x.exp() + x.exp()), torch.ones(2, requires_grad=True)
    ways = [(step(x), step.gs_report.served_by)[1] for _ in range(40)]
    assert ways == ["graph"] * 32 + ["original"] * 8 and "costs more than it saves" in step.gs_report.refused[0]


def test_a_write_after_a_program_has_ended_keeps_eagers_history():
    def loss(x, state):
        h = x.exp() + x.exp() + state
        row = h[0]
        state.add_(h)
        row.mul_(2)
        return (h * state).sum()

    step, x = always_compiled(loss), torch.randn(2, 3, requires_grad=True)
    for _ in range(3):
        assert_same_at_every_order(step(x, torch.ones(2, 3)), [x], loss(x, torch.ones(2, 3)), [x], tolerance=1e-5)
