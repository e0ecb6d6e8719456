"""CUDA graphs: for real on a GPU, and on the CPU through a stand-in."""

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._base import seals
from graphsurgeon._base._torch.memory import address_of
from graphsurgeon._train.compile import cuda_graphs
from tests.compile.training import Eikonal, TwoHeads, trained, twins
from tests.compile.twins import assert_same_step
from tests.oracle import assert_close


class StandIn:
    """Replays into the same buffers, and spoils those of later graphs, which share their memory in a real pool."""

    def __init__(self, device):
        self.outputs = []

    def capture(self, work):
        with torch.random.fork_rng([]):
            outputs = work()
            given = {address_of(tensor.untyped_storage()) for tensor in work()}  # Inputs that it passes on.
        own = [i for i, tensor in enumerate(outputs) if address_of(tensor.untyped_storage()) not in given]
        self.outputs.append([outputs[i] for i in own])
        number = len(self.outputs)

        def spoil(graphs):
            for tensor in (tensor for tensors in graphs for tensor in tensors):
                tensor.untyped_storage().fill_(255)

        def replay():
            spoil(self.outputs[number - 1 :] if number == 1 else self.outputs[1:])
            new = work()
            for i in own:
                outputs[i].untyped_storage().copy_(new[i].untyped_storage())

        spoil(self.outputs[-1:])  # Capturing computes nothing.
        return replay, outputs


@pytest.fixture
def replays(device, monkeypatch):
    """Each replay so far, as the number of its graph."""
    found, graphs, make = [], [], StandIn if device == "cpu" else cuda_graphs.CudaPool

    class Counting(make):
        def capture(self, work):
            replay, outputs = super().capture(work)
            graphs.append(number := len(graphs))
            return lambda: (found.append(number), replay())[1], outputs

    monkeypatch.setitem(cuda_graphs.POOLS, device, Counting)
    return found


@pytest.mark.parametrize(("calls", "count"), [(1, 3), (3, 5)])
def test_training_equals_eager_and_a_pending_backward_keeps_its_tensors(calls, count, device, replays):
    model = Eikonal(nn.BatchNorm1d(8), nn.Dropout(0.2)).to(device, torch.float64)
    eager, step = twins(model, cuda_graphs=True)
    assert_close(trained(step, device, calls=calls), trained(eager, device, calls=calls))
    assert replays == [0, 1] * count  # The first two calls, and those during a lease, run uncaptured.


def test_results_and_gradients_outlive_later_replays(device, replays):
    found = []
    for model in twins(TwoHeads().to(device, torch.float64), cuda_graphs=True):
        found.append([])
        for i in range(6):
            head = model(torch.full((2, 3), i / 5, device=device, dtype=torch.float64))[i % 2]
            found[-1].append((head.detach(), torch.autograd.grad(head, list(model.trunk.parameters()))))
            del head  # The other head's backward may still come, until nothing leads to it.
    assert_close(*found)
    assert replays == [0, 1, 0, 2] * 2


def test_weights_that_move_are_captured_anew(device, replays):
    eager, step = twins(Eikonal().to(device, torch.float64), cuda_graphs=True)
    x = torch.randn(4, 3, device=device, dtype=torch.float64)
    for i in range(8):
        for model in (eager, step) if i == 4 else ():
            model.net[0].weight.data = model.net[0].weight.data * 2
        assert_close(step(x.clone()).detach(), eager(x.clone()))
    assert replays == [0, 0, 1, 1]


def test_only_shapes_that_come_back_hold_a_pool_and_only_a_few(device, replays):
    _, step = twins(TwoHeads().to(device), cuda_graphs=True)
    for size in range(1, 7):
        for _ in range(2 if size == 1 else 3 if size < 4 else 2 + 2 ** (size - 3)):
            step(torch.ones(size, 3, device=device))
    assert replays == list(range(cuda_graphs.MAX_POOLS))
    assert "hold a memory pool already" in step.gs_report.refused[0]


def test_a_kernel_that_waits_runs_uncaptured_and_the_report_says_so(device, replays):
    x = torch.ones(3, device=device, requires_grad=True)

    def loss(x):
        return torch.linalg.inv(x.exp().diag()).sum()

    step = gs.compile(loss, cuda_graphs=True)
    for _ in range(4):
        assert_same_step(step, loss, (x,), [x], 1e-6)
    assert not replays
    assert step.gs_report.refused[0].startswith("runs without a CUDA graph: test_cuda_graphs.py:")


def test_weights_that_a_graph_holds_need_no_checksum(device, replays, monkeypatch):
    _, step = twins(Eikonal().to(device), cuda_graphs=True)
    for _ in range(4):
        step(torch.ones(2, 3, device=device)).backward()
    monkeypatch.setattr(seals, "checksum", lambda *_: pytest.fail("it took a checksum"))
    step(torch.ones(2, 3, device=device)).backward()
    assert replays == [0, 1] * 3


def test_they_are_off_by_default(device, replays):
    _, step = twins(Eikonal().to(device))
    for _ in range(4):
        step(torch.ones(2, 3, device=device)).backward()
    assert step.gs_report.changed
    assert not replays
