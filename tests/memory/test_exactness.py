"""Any plan gives eager's bits, so these run under random ones."""

import random
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

import graphsurgeon as gs
from graphsurgeon._train.memory.planner import DropPlanner
from tests import programs
from tests.on_zoo import state_of
from tests.oracle import assert_close, assert_same_at_every_order, kernels_run_by, loss_of
from tests.programs import Setup
from tests.searches import share_of
from tests.zoo import build, every_case

pytestmark = pytest.mark.filterwarnings("ignore:gs.checkpoint. the budget does not cover")


def planning(choices):
    """It breaks the planner's own rules too, as a stale plan would."""
    return lambda self, _: self.plain._replace(peak=0, states=[random.choice(choices) for _ in self.plain.states])


@pytest.fixture(params=[(0, 1, 2), (1,)], ids=["mixed", "all"])
def random_plans(request, monkeypatch):
    random.seed(0)
    monkeypatch.setattr(DropPlanner, "plan", planning(request.param))


@every_case
def test_the_awkward_models(name, monkeypatch):
    random.seed(0)
    monkeypatch.setattr(DropPlanner, "plan", planning((0, 0, 1, 1, 2)))
    case, twin = build(name), build(name)
    case.fn, tolerance = gs.checkpoint(case.fn, budget=0.5), 0 if case.args[0].is_cpu else case.tolerance
    for order in (1, case.order):  # The survey, and a planned call.
        expected, state = twin.call(), state_of(twin)
        found = case.call()
        assert_close(state_of(case), state, tolerance)
        assert_same_at_every_order(found, case.leaves(), expected, twin.leaves(), order, tolerance)
        assert_close(state_of(case), state, tolerance)


@pytest.mark.search
@mock.patch.object(DropPlanner, "plan", planning((0, 1, 1, 2)))
@settings(max_examples=share_of(150))
@given(programs.steps, st.integers(0, 99), st.booleans())
@example([("add", 0, 0)] * 6 + [("transpose", 2, 0), ("add", 0, 0), ("transpose", 1, 0), ("add_", 2, 0)], 0, False)
def test_generated_programs(steps, seed, frees):
    twin, setup = Setup.of(steps), Setup.of(steps)
    module = gs.checkpoint(setup.program, budget=0.5)
    for _ in range(2):
        expected = twin.eager_output()
        random.seed(seed)
        torch.manual_seed(0)
        found = module(setup.x, setup.y)
        if frees and loss_of(found) is not None:
            pairs = ((found, setup), (expected, twin))
            assert_close(*(torch.autograd.grad(loss_of(y), s.leaves, allow_unused=True) for y, s in pairs), 0)
        else:
            assert_same_at_every_order(found, setup.leaves, expected, twin.leaves, tolerance=0)
        assume(not (twin.program.state.requires_grad or twin.y.requires_grad))


class DoubledUnseen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[:] *= 2
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def through_numpy(x):
    filled, buffer = torch.zeros(4), np.ones(4, np.float32)
    filled.numpy()[:] = 3
    y = (x + filled + torch.from_numpy(buffer)).sin()
    buffer[:] = 7
    return y.sin()


BODIES = {
    "numpy": through_numpy,
    "unseen write": lambda x: (z := (h := x + 1) + 1).sin() + DoubledUnseen.apply(h).sin() + h.sin() + z,
    "rrelu": lambda x: nn.functional.rrelu(x - 1, training=True).sin(),
    "conjugate": lambda x: (torch.complex(x, x + 1).conj() * torch.complex(x + 2, x)).abs(),
    "sparse": lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x.sin()[:, None]).sin(),
    "func": lambda x: torch.func.grad(lambda y: y.sin().sum())(x.sin()).sin(),
    "vmap": lambda x: torch.vmap(torch.sin)(x.sin()).sin(),
    "generator": lambda x: (x * torch.rand(4, generator=torch.Generator().manual_seed(1))).sin(),
    "data": lambda x: ((h := x + 1).sin(), h.data.mul_(2))[0].sin(),
    "pivots": lambda x: torch.linalg.solve(x.diag() + 1, x.sin()).sin(),
    "mask": lambda x: x.sin()[x > 0.4].sin(),
}


@pytest.mark.parametrize("name", BODIES)
def test_awkward_ops(name, random_plans):
    x, small = torch.rand(4, requires_grad=True), gs.checkpoint(BODIES[name], budget=0.5)
    for _ in range(2):
        found = []
        for fn in (small, BODIES[name]):
            torch.manual_seed(1)
            found.append(torch.autograd.grad(fn(x).sum(), x))
        assert_close(*found, 0)


def _net():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout()) for _ in range(3))
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("autocast", [False, True])
def test_several_calls_and_backward_passes_with_changing_shapes(autocast, random_plans, device):
    def trained(wrap):
        net, seen = _net().to(device), []
        net[1].register_forward_hook(lambda _, __, h: h.register_hook(seen.append) and None)
        module, optimizer = wrap(net), torch.optim.SGD(net.parameters(), 0.1)
        for size in (4, 4, 6, 4):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = sum(module(torch.randn(size, 8, device=device)).sum() for _ in range(2))
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
        return net.state_dict(), seen, torch.rand(1, device=device)

    assert_close(trained(lambda net: gs.checkpoint(net, budget=0.5)), trained(lambda net: net), 0)


def test_writes_after_the_call_act_as_in_eager(random_plans):
    x, shift = torch.rand(4, requires_grad=True), torch.ones(4)
    small = gs.checkpoint(lambda x: ((h := x + shift).add(1).sin().sin(), h), budget=0.5)
    for _ in range(2):
        (y, h), expected = small(x), torch.autograd.grad((x + shift).add(1).sin().sin().sum(), x)
        shift += 1
        h.detach().zero_()
        assert_close(torch.autograd.grad(y.sum(), x), expected, 0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gs.checkpoint(lambda x: (x + 1).exp().mul_(2), budget=0.5)(x).sum().backward()


def test_retain_graph_repeats_each_kernel_once(monkeypatch):
    monkeypatch.setattr(DropPlanner, "plan", planning((1,)))
    loss = gs.checkpoint(nn.Sequential(*(nn.Tanh() for _ in range(30))), budget=0.5)(torch.ones(2, requires_grad=True))
    assert kernels_run_by(lambda: loss.sum().backward(retain_graph=True))["tanh"] == 29


def _train_in_parallel(rank, store):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        mesh = dist.init_device_mesh("cpu", (2,))
        for block in model.children():
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def trained(wrap):
        model, losses = wrap(_net()), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for size in (3, 3, 4 + rank, 3):
            optimizer.zero_grad()
            losses.append(model(torch.randn(size, 8) + rank).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses

    def small(net):
        return gs.checkpoint(net, budget=0.5)

    DropPlanner.plan, ddp = planning((1,)), nn.parallel.DistributedDataParallel
    warnings.simplefilter("error", gs.FallbackWarning)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    assert_close(trained(lambda net: ddp(small(net))), trained(ddp), 0)
    assert_close(
        [trained(lambda net: small(sharded(net))), trained(lambda net: sharded(small(net)))], [trained(sharded)] * 2, 0
    )
    dist.destroy_process_group()


def test_ddp_and_fsdp_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(_train_in_parallel, (tmp_path / "store",), nprocs=2)
