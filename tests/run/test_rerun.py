"""What a rerun takes, returns and keeps."""

import gc
import weakref

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.command.demo.ray_field import WORK, RayField, rays, two_forwards, with_rerun
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by
from tests.zoo import mlp, rand


@pytest.mark.parametrize("work", WORK.values(), ids=list(WORK))
def test_the_ray_field_is_exact_with_one_forward(work, device):
    field, (d, x) = RayField(3, 16).to(device, torch.float64), rays(8, device, torch.float64)
    assert_close(work(with_rerun, field, d, x), work(two_forwards, field, d, x))
    saved = [costly_kernels_run_by(lambda m=method: work(m, field, d, x)) for method in (two_forwards, with_rerun)]
    assert saved[0] - saved[1] == 4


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


def test_a_rerun_sees_the_statistics_that_the_call_saw():
    norm, other = nn.BatchNorm1d(4).eval(), torch.randn(3, 4)
    run, expected = gs.trace(norm, torch.randn(3, 4)), norm(other)
    norm.train()(torch.randn(3, 4) + 5)
    norm.eval()
    assert_close(run.rerun({0: other}, verify=True).output, expected)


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


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
@pytest.mark.parametrize("lazily", [torch.conj, lambda z: z.conj().imag])
@pytest.mark.parametrize("falls_back", [False, True])
def test_a_written_input_keeps_its_lazy_conjugation_or_sign(lazily, falls_back):
    def fn(z, y):
        return z.mul_(2) + (y.item() if falls_back else y)

    z = lazily(torch.randn(3, dtype=torch.complex64))
    expected = fn(z.clone(), torch.ones(1))
    assert_close(gs.trace(fn, (z, torch.zeros(1))).rerun({"y": torch.ones(1)}).output, expected)
