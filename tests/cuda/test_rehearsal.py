"""The first step of `gs.checkpoint` weighs kernels by running them again. Here the CPU passes for an accelerator."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from graphsurgeon._train.memory import backward_log, survey, weighing
from tests.oracle import assert_close

aten = torch.ops.aten


def _raising(device):
    raise RuntimeError("Allocator for mps is not a DeviceAllocator.")


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    for module in (backward_log, survey, weighing):
        monkeypatch.setattr(module, "is_host", lambda device: False)
    monkeypatch.setattr(torch.accelerator, "memory_stats", _raising)


@pytest.fixture
def spy(monkeypatch):
    """For each kernel of a rehearsal: its op, arguments and thread."""
    calls, dispatch = [], weighing._Results.__torch_dispatch__

    def spying(self, op, types, args=(), kwargs=None):
        calls.append((op, [a.clone() if isinstance(a, torch.Tensor) else a for a in args], threading.get_ident()))
        return dispatch(self, op, types, args, kwargs)

    monkeypatch.setattr(weighing._Results, "__torch_dispatch__", spying)
    return calls


def _chain(x):
    for _ in range(20):
        x = x.sin()
    return x.sum()


def _assert_trains(fn, x, budget=1.0):
    small = gs.checkpoint(fn, budget=budget)
    assert_close(*(torch.autograd.grad(each(x), x) for each in (small, fn)), 0)
    return small.gs_report


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_integers_keep_their_values_in_both_directions(dtype, spy, device):
    counts = torch.tensor([2, 0, 3], dtype=dtype, device=device)

    def loss(x):
        return x.exp().repeat_interleave(counts + 1, output_size=8).sin().sum()

    _assert_trains(loss, torch.randn(3, device=device, requires_grad=True))
    assert [args[0].tolist() for op, args, _ in spy if op is aten.repeat_interleave.Tensor] == [[3, 1, 4]]
    added = [args[2].tolist() for op, args, _ in spy if op.overloadpacket in (aten.index_add, aten.index_add_)]
    assert added == [[0, 0, 0, 1, 2, 2, 2, 2]]


def test_integers_are_not_made_again_while_a_node_is_weighed(spy):
    index = torch.tensor([1, 0, 2], dtype=torch.int32)
    _assert_trains(lambda x: x.index_select(0, index.flip(0)).sum(), torch.randn(3, requires_grad=True))
    assert [op for op, _, _ in spy].count(aten.flip.default) == 1


def test_it_runs_in_the_callers_thread_but_not_under_its_modes(spy):
    net, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh()), torch.randn(1, 2, 4, requires_grad=True)
    counts = []
    for fn in (net, gs.checkpoint(net, budget="1GB")):
        with FlopCounterMode(display=False) as counter, torch.autocast("cpu"):
            fn(x)
        counts.append(counter.get_flop_counts()["Global"].get(aten.convolution_backward, 0))
    assert {thread for *_, thread in spy} == {threading.get_ident()} and counts == [0, 0]


def test_what_a_first_call_sets_up_is_not_taken_for_a_workspace(monkeypatch):
    allocated, plans, call = [1], set(), backward_log._BackwardOnZeros._call

    def with_search(self, node, given, is_costly):
        if node.name() == "ConvolutionBackward0" and threading.get_ident() not in plans:
            plans.add(threading.get_ident())
            allocated.append(10**9)  # As `cudnn.benchmark` does.
        return call(self, node, given, is_costly)

    monkeypatch.setattr(backward_log._BackwardOnZeros, "_call", with_search)
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: {"allocated_bytes.all.allocated": sum(allocated)})
    net = nn.Conv1d(2, 2, 1)
    assert _assert_trains(lambda x: net(x).sum(), torch.randn(1, 2, 4, requires_grad=True)).plain_bytes < 10**6
    assert plans


@pytest.mark.parametrize("stats", [_raising, lambda _: {}, lambda _: {"allocated_bytes.all.allocated": 0}])
def test_an_allocator_without_statistics(stats, monkeypatch):
    x = torch.randn(10_000, requires_grad=True)
    monkeypatch.setattr(torch.accelerator, "memory_stats", stats)
    report = _assert_trains(_chain, x, 0.5)
    monkeypatch.undo()
    assert report.plain_bytes == pytest.approx(_assert_trains(_chain, x, 0.5).plain_bytes, rel=0.01)
