"""What a rerun computes, splices and reuses."""

import gc
import weakref

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._demo import WORK, RayField, rays, two_forwards, with_rerun
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by, kernels_run_by
from tests.zoo import mlp, rand


@pytest.mark.parametrize("work", WORK.values(), ids=list(WORK))
def test_the_ray_field_is_exact_with_one_forward(work, device):
    field, (d, x) = RayField(3, 16).to(device, torch.float64), rays(8, device, torch.float64)
    assert_close(work(with_rerun, field, d, x), work(two_forwards, field, d, x))
    saved = [costly_kernels_run_by(lambda m=method: work(m, field, d, x)) for method in (two_forwards, with_rerun)]
    assert saved[0] - saved[1] == 4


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


def test_a_false_assumption_raises_with_the_largest_difference():
    net = mlp(2, 4, 1)
    run = gs.trace(net, torch.ones(1, 2))
    other = torch.tensor([[1.0, 1.25]])
    with pytest.raises(gs.GraphSurgeonError, match=r"input_of\('0'\).*largest difference is 0.25 at index \(0, 1\)"):
        run.rerun({0: other}, assume_equal=[gs.input_of("0")])
    assert run.rerun({0: other}, assume_equal=[gs.input_of("0")], atol=0.3).report.flops == 0
    with pytest.raises(gs.GraphSurgeonError, match="largest difference"):
        run.rerun({0: torch.tensor([[1.0, torch.nan]])}, assume_equal=[0])


def test_an_assumption_without_autograd_runs_nothing_beyond_it():
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))
    x = torch.randn(3, 4)
    with torch.no_grad():
        run = gs.trace(net, x, keep=[0, "1"])
    new = run.rerun({0: x * (1 + 1e-6)}, assume_equal=["1"])
    assert new.report.reused == ["linear_1", "relu_1", "linear_2"]
    assert_close(new.output, run.output, 0)


def test_changes_persist_and_functions_compose():
    net, x, other = mlp(4, 4, 4), torch.randn(2, 4), torch.randn(2, 4)
    doubled = gs.trace(net, x).rerun({"0": lambda h: h * 2})
    assert_close(doubled.rerun({0: other}).output, net[1:](net[0](other) * 2))
    assert_close(doubled.rerun({"0": lambda h: h + 1}).output, net[1:](net[0](x) * 2 + 1))
    fixed = doubled.rerun({"0": other})
    assert_close(fixed.rerun({0: x * 3}).output, net[1:](other))
    assert fixed.rerun({0: x * 3}).report.flops == 0


def test_a_function_sees_the_effect_of_earlier_changes():
    net, x = mlp(4, 4, 4), torch.randn(2, 4)
    new = gs.trace(net, x).rerun({"2": lambda h: h + 1, "0": torch.zeros_like})
    assert_close(new.output, net[2](torch.zeros(2, 4)) + 1)


def test_a_function_may_write_to_what_it_is_given():
    net = mlp(4, 4, 4)
    run = gs.trace(net, x := torch.randn(2, 4))

    def ablate(h):
        h[:, 0] = 0

    assert_close(run.rerun({"0": ablate}).output, net[1:](net[0](x) * torch.tensor([0, 1, 1, 1])))
    assert_close(run["0"], net[0](x))


def test_a_random_function_draws_afresh_once():
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))
    run = gs.trace(net, x := torch.randn(2, 4))
    first, second = (run.rerun({"0": lambda h: h + torch.randn_like(h)}, verify=True) for _ in range(2))
    assert not torch.equal(first["0"], second["0"])
    assert_close(first.rerun({0: x * 2})["0"] - net[0](x * 2), first["0"] - net[0](x), 1e-5)


def test_a_changed_tensor_of_the_users_is_not_written():
    run = gs.trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True)), torch.ones(1, 2))
    value = -torch.ones(1, 2)
    assert_close(run.rerun({"0": value}).output, torch.zeros(1, 2))
    assert_close(value, -torch.ones(1, 2))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writing_to_one_output_corrupts_no_other_run(mode):
    net, x = mlp(4, 4, 4), torch.randn(2, 4)
    with mode():
        run, expected = gs.trace(net, x), net(x).clone()
        child = run.rerun({0: x.clone().requires_grad_(torch.is_grad_enabled())})
        run.output.mul_(3)
        run["1"].zero_()
        assert_close([child.output, run.rerun({}).output, run.rerun({"2": lambda y: y}).output], [expected] * 3)


def test_writing_to_a_spliced_output_spares_the_parents_backward():
    run = gs.trace(lambda x: x.exp(), x := rand(3))
    run.rerun({0: x.detach().clone().requires_grad_()}).output.mul_(3)
    run.output.sum().backward()
    assert_close(x.grad, x.exp())


def test_another_batch_size_needs_no_fallback_if_no_shape_was_read():
    net = mlp(4, 8, 2)
    run = gs.trace(net, torch.randn(2, 4))
    new = run.rerun({0: (x := torch.randn(6, 4))})
    assert_close(new.output, net(x))
    assert (new.report.flops, new.report.flops_saved) == (3 * run.report.flops, 0)
    assert new.graph.to_networkx().nodes["linear"]["shape"] == (6, 8)


def test_a_shared_batch_norm_does_not_tie_two_branches_together():
    tower = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    run = gs.trace(lambda a, b: tower(a) * tower(b), (torch.randn(3, 4), torch.randn(3, 4)))
    assert run.rerun({"a": torch.randn(3, 4)}).report.computed == ["linear", "batch_norm", "mul"]


def test_a_rerun_sees_the_statistics_that_the_call_saw():
    norm, other = nn.BatchNorm1d(4).eval(), torch.randn(3, 4)
    run, expected = gs.trace(norm, torch.randn(3, 4)), norm(other)
    norm.train()(torch.randn(3, 4) + 5)
    assert_close(run.rerun({0: other}, verify=True).output, expected)
    assert norm.training


def test_a_rerun_keeps_the_recorded_modes():
    net = mlp(4, 4)
    run = gs.trace(net, torch.randn(2, 4))
    with torch.no_grad(), torch.autocast("cpu"):
        output = run.rerun({0: torch.randn(2, 4)}).output
        assert not torch.is_grad_enabled()
    assert (output.requires_grad, output.dtype) == (True, torch.float32)


def test_keep_holds_only_what_its_sites_need():
    net = mlp(4, 4, 4, 4)

    def held(**options):
        gc.collect()
        before = sum(type(item) is torch.Tensor and item.shape == x.shape for item in gc.get_objects())
        with torch.no_grad():
            run = gs.trace(net, x, **options)
        return run, sum(type(item) is torch.Tensor and item.shape == x.shape for item in gc.get_objects()) - before

    x = torch.randn(2, 4)
    (run, few), (_, many) = held(keep=["2"]), held()
    assert few == 2 < many
    assert_close(run.rerun({"2": torch.zeros(2, 4)}).output, net[3:](torch.zeros(2, 4)))
    for use in (lambda: run["0"], lambda: run.rerun({0: x}), lambda: run.rerun({}, assume_equal=["3"])):
        with pytest.raises(gs.GraphSurgeonError, match="keeps only `2`"):
            use()


def test_release_frees_values_and_spares_reruns():
    net = mlp(4, 4, 4)
    with torch.no_grad():
        run = gs.trace(net, torch.randn(2, 4))
    child, value = run.rerun({0: (x := torch.randn(2, 4))}), weakref.ref(run["1"])
    run.release()
    assert value() is None
    assert_close(child.rerun({"1": lambda h: h}).output, net(x))
    for use in (lambda: run.output, lambda: run["0"], lambda: run.rerun({}), lambda: run.graph):
        with pytest.raises(gs.GraphSurgeonError, match="released"):
            use()


@pytest.mark.parametrize("name", ["dropout", "type"])
def test_an_op_that_returned_its_input_is_changed_without_a_fallback(name):
    def fn(x, change=lambda y: y):
        h = x.sin()
        y = nn.functional.dropout(h, training=False) if name == "dropout" else h.type(h.dtype)
        return change(y) * h.cos()

    x = rand(3).requires_grad_()
    run = gs.trace(fn, x)
    new = run.rerun({gs.op(name): torch.exp}, verify=True)
    assert_same_at_every_order(new.output, [x], fn(x, torch.exp), [x])
    assert new.report.fallback is None and new.report.computed == ["mul"]
    swept = run.sweep([{gs.op(name): torch.exp}])
    assert_close(swept, [new.output])
    assert not swept.reruns
