"""Which nodes a replay reuses, splices or computes."""

import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.command.demo.ray_field import RayField, rays, two_forwards, with_rerun
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by, kernels_run_by
from tests.zoo import mlp, rand


def test_splicing_is_exact_at_third_order():
    field, (d, x) = RayField(2, 8).double(), rays(4, dtype=torch.float64)
    leaves = [d, *field.parameters()]
    assert_same_at_every_order(with_rerun(field, d, x), leaves, two_forwards(field, d, x), leaves, order=3)


def test_splicing_under_autocast(device):
    field, (d, x) = RayField(2, 32).to(device), rays(8, device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = with_rerun(field, d, x), two_forwards(field, d, x)
        assert costly_kernels_run_by(lambda: with_rerun(field, d, x)) == 3
    assert_same_at_every_order(found, [d], expected, [d], order=1, tolerance=0.1)


def test_only_descendants_of_the_changed_input_run():
    def f(a, b, c):
        first = a.sin()
        second = first * b
        return first, second, second + c

    a, b, c = torch.randn(3, 4)
    run = gs.trace(f, (a, b, c))
    for site, computed in (("a", ["sin", "mul", "add"]), ("b", ["mul", "add"]), ("c", ["add"])):
        other = torch.randn(4)
        new = run.rerun({site: other})
        assert new.report.computed == computed
        assert new.report.reused == [name for name in run.report.computed if name not in computed]
        assert_close(new.output, f(**{"a": a, "b": b, "c": c, site: other}))
    assert "sin" not in kernels_run_by(lambda: run.rerun({"b": torch.randn(4)}))


def test_dead_work_is_not_repeated():
    run = gs.trace(lambda x: (gs.mark(x.exp(), "unused"), x.sin())[1], torch.zeros(2))
    new = run.rerun({0: torch.ones(2)})
    assert (new.report.computed, new.report.reused) == (["sin"], [])
    assert_close(new["unused"], torch.ones(2).exp())


def test_backward_twice_over_a_shared_trainable_branch():
    branch, a = mlp(4, 16, 4), torch.randn(3, 4)

    def f(a, b):
        return (branch(a) * b).sum()

    run = gs.trace(f, (a, torch.randn(3, 4)))
    run.output.backward()
    for _ in range(2):
        b = torch.randn(3, 4)
        new = run.rerun({"b": b})
        assert (new.report.spliced, new.report.flops) == (["linear", "tanh", "linear_1"], 0)
        weights = list(branch.parameters())
        assert_close(torch.autograd.grad(new.output, weights), torch.autograd.grad(f(a, b), weights), 1e-6)


def test_a_sibling_backward_frees_shared_history_for_later_reruns_too():
    branch = mlp(4, 4, 4)
    run = gs.trace(lambda a, b: (branch(a) * b).sum(), (torch.randn(3, 4), torch.randn(3, 4)))
    first = run.rerun({"b": torch.randn(3, 4)})
    assert first.report.spliced == []
    first.output.backward()
    run.rerun({"b": torch.randn(3, 4)}).output.backward()
    first.rerun({"b": torch.randn(3, 4)}).output.backward()


def test_freed_history_behind_a_write_through_a_view():
    def f(a, b):
        h = a.clone()
        h[0] += 1
        return (h + b).sum()

    run = gs.trace(f, (a := rand(3), torch.zeros(3)))
    assert run.rerun({"b": torch.ones(3)}).report.spliced == []
    run.output.backward()
    run.rerun({"b": torch.ones(3)}).output.backward()
    assert_close(a.grad, torch.full((3,), 2.0))


def test_bitwise_equal_values_cut_off_by_themselves():
    net, x = mlp(4, 8, 2), rand(3, 4)
    run = gs.trace(lambda x: net(x.abs()), x)
    flipped = (-x).detach().requires_grad_()
    new = run.rerun({0: flipped})
    assert (new.report.computed, new.report.flops) == (["abs_1"], 0)
    assert_same_at_every_order(new.output, [flipped], net(flipped.abs()), [flipped], tolerance=1e-6)
    with torch.no_grad():
        run = gs.trace(lambda x: net(x.abs()), x)
    assert run.rerun({0: flipped}).report.reused == ["linear", "tanh", "linear_1"]


def test_negative_zero_is_not_zero():
    new = gs.trace(lambda x: 1 / x, torch.zeros(1)).rerun({0: -torch.zeros(1)})
    assert new.output.item() == -torch.inf


def test_a_shared_batch_norm_does_not_tie_two_branches_together():
    tower = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    run = gs.trace(lambda a, b: tower(a) * tower(b), (torch.randn(3, 4), torch.randn(3, 4)))
    assert run.rerun({"a": torch.randn(3, 4)}).report.computed == ["linear", "batch_norm", "mul"]
