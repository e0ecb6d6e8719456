"""What a trace records, and what it leaves behind."""

import copy
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from graphsurgeon._runs.capture.blind_spots import function_starts
from tests import zoo
from tests.oracle import assert_close, assert_same_at_every_order
from tests.zoo import Reverse, StraightThrough, mlp, rand


def assert_rerun_is_eager(fn, first, second, tolerance=1e-5):
    new = gs.trace(fn, first).rerun({0: second})
    assert_same_at_every_order(new.output, [second], fn(second), [second], tolerance=tolerance)
    return new


def test_a_mean_taken_under_no_grad_has_no_gradient():
    def f(x):
        with torch.no_grad():
            mean = x.mean()
        return x - mean

    x = rand(5)
    run = gs.trace(f, rand(5))
    for output in (run.rerun({"x": x}).output, run.graph.fx(x)):
        assert_close(torch.autograd.grad(output.sum(), x), torch.ones(5))


@pytest.mark.parametrize("shim", [StraightThrough.apply, lambda x: Reverse.apply(x, 2.0)])
def test_a_custom_function_keeps_its_own_backward(shim):
    assert_rerun_is_eager(lambda x: shim(x * 3).square(), rand(5), rand(5))


def test_a_function_defined_during_the_call_is_one_node():
    def f(x):
        class Local(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sin() + 1)
            backward = staticmethod(lambda ctx, grad: 7 * grad)

        return Local.apply(x)

    assert assert_rerun_is_eager(f, rand(5), rand(5)).report.computed == ["Local"]


def test_a_forward_that_returns_a_gradient():
    def force(x):
        return torch.autograd.grad((x - x.roll(1, 0)).norm(dim=-1).sum(), x, create_graph=True)[0]

    assert_rerun_is_eager(force, rand(4, 3), rand(4, 3))


def test_a_forward_that_asks_for_its_inputs_gradient_spares_the_changed_tensor():
    def force(x):
        x.requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]

    other = torch.randn(4)
    assert_close(gs.trace(force, torch.randn(4)).rerun({0: other}).output, other.cos())
    assert not other.requires_grad


def test_a_boolean_keyword_gets_its_branch():
    def f(x, double=False):
        return x * 2 if double else x + 1

    x = torch.randn(3)
    run = gs.trace(f, x, {"double": False})
    assert run.rerun({"double": False}).report.fallback is None
    with pytest.warns(gs.FallbackWarning, match="`double`"):
        doubled = run.rerun({"double": True})
    assert_close(doubled.output, x * 2)
    assert_close(doubled.rerun({"x": -x}).output, -x * 2)
    assert_close(run.output, x + 1)
    with pytest.raises(gs.GraphSurgeonError, match="`double` was False"):
        run.graph.fx(x, double=True)


def test_a_tensor_hook_is_registered_again():
    def f(x):
        h = x.sin()
        h.register_hook(lambda grad: grad * 5)
        return h.exp()

    assert_rerun_is_eager(f, rand(3), rand(3))


def test_pythons_random_draws_are_kept():
    run = gs.trace(lambda x: x * random.random() * np.random.rand(), torch.ones(3))
    state = random.getstate()
    assert_close(run.rerun({0: torch.full((3,), 2.0)}, verify=True).output, run.output * 2)
    assert random.getstate() == state


def test_a_generator_of_the_users_is_replayed_and_left_alone():
    generator = torch.Generator().manual_seed(3)
    run = gs.trace(lambda p: torch.bernoulli(p, generator=generator), torch.full((50,), 0.5))
    state, p = generator.get_state(), torch.full((50,), 0.3)
    expected = torch.bernoulli(p, generator=torch.Generator().manual_seed(3))
    assert_close(run.rerun({"p": p}, verify=True).output, expected)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, lambda m: torch.export.export(m, (rand(2, 4),)).module()])
def test_graph_modules_are_callables_like_any_other(convert):
    assert_rerun_is_eager(convert(mlp(4, 8, 2)), rand(2, 4), rand(2, 4))


def test_a_compiled_module_is_traced_and_still_compiles_afterwards():
    graphs = []
    model = torch.compile(mlp(4, 8, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    new = gs.trace(model, rand(2, 4)).rerun({0: (x := rand(2, 4))})
    assert not graphs
    assert_close(new.output, model(x), 1e-6)
    assert graphs


def test_tensors_that_the_call_keeps_are_in_the_autograd_graph():
    model, kept = nn.Sequential(mlp(4, 4, 4), nn.Linear(4, 1)), []
    model[0].register_forward_hook(lambda _, __, out: (out.retain_grad(), kept.append(out))[0])
    x = rand(2, 4)
    output, expected = gs.trace(model, x).output, model(x)
    assert_close(
        *(torch.autograd.grad(y.sum(), h, retain_graph=True) for y, h in zip((output, expected), kept, strict=True))
    )
    output.sum().backward()
    assert kept[0].grad is not None


def test_the_autograd_graph_of_a_trace_is_eagers():
    def names(node):
        return [node.name(), [names(parent) for parent, _ in node.next_functions if parent is not None]]

    model = nn.Sequential(mlp(4, 4), nn.Identity(), nn.ReLU(inplace=True))
    assert names(gs.trace(model, rand(2, 4)).output.grad_fn) == names(model(rand(2, 4)).grad_fn)


def test_argument_containers_keep_their_identity_and_their_tensors():
    x = torch.ones(2)
    batch = {"x": x, "seen": []}
    run = gs.trace(lambda batch: (batch["seen"].append(batch["x"]), batch)[1], (batch,))
    assert run.output is batch
    assert batch["x"] is x
    assert batch["seen"][0] is x


def test_flops_agree_with_pytorchs_counter_which_causes_no_fallback():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 2))
    with FlopCounterMode(display=False) as counter:
        run = gs.trace(model, rand(1, 2, 4, 4))
        assert counter.get_total_flops() == run.report.flops
        new = run.rerun({"0": lambda h: h * 2})
    assert counter.get_total_flops() == run.report.flops + new.report.flops
    assert new.report.flops + new.report.flops_saved == run.report.flops


def patched_names():
    return [
        nn.Module._call_impl,
        torch.overrides.has_torch_function,
        function_starts().hear,
        vars(StraightThrough)["forward"],
        threading.Thread.start,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.is_grad_enabled(),
        gc.isenabled(),
    ]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_passes_through_and_undoes_everything(error):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    model.register_forward_hook(lambda *_: None)

    def f(x):
        StraightThrough.apply(model(x))
        with torch.no_grad():
            raise error("mine")

    x = rand(3, 4)
    before, state, random_state = patched_names(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(error, match="mine"):
        gs.trace(f, x)
    assert patched_names() == before
    assert_close(model.state_dict(), state, 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (len(model._forward_hooks), len(model._forward_pre_hooks)) == (1, 0)


def test_tracing_in_one_thread_does_not_disturb_another():
    model, inputs = mlp(4, 8, 2), [rand(2, 4) for _ in range(3)]
    together, before = threading.Barrier(3, timeout=30), patched_names()

    def f(x):
        together.wait()
        y = StraightThrough.apply(gs.mark(model(x), "y") * 9)
        together.wait()
        return y

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(gs.trace, f, inputs[0]), pool.submit(gs.trace, f, inputs[1]), pool.submit(f, inputs[2])]
        first, second, plain = (job.result() for job in jobs)
    assert first.report.computed == second.report.computed == ["linear", "tanh", "linear_1", "mul", "StraightThrough"]
    assert_close([first.output, second.output, plain], [(model(x) * 9).round() for x in inputs])
    assert_close(first.rerun({0: inputs[2]}).output, plain)
    assert patched_names() == before


def test_a_local_custom_function_is_freed_with_what_it_closes_over():
    def step():
        scale = rand(3).detach()

        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * scale

            @staticmethod
            def backward(ctx, gradient):
                return gradient * scale

        run = gs.trace(lambda x, y: Scaled.apply(x).sin() * y, (rand(3), rand(3)))
        run.rerun({"y": rand(3)}).output.sum().backward()
        return weakref.ref(scale)

    scale = step()
    gc.collect()
    assert scale() is None


def test_dropped_runs_free_their_values_without_the_cycle_collector():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 1))

    def step():
        run = gs.trace(lambda x: F.softplus(StraightThrough.apply(model(x))), rand(3, 4))
        new = run.rerun({0: run[0].detach().clone().requires_grad_()})
        (run.output + new.output).sum().backward()
        new.graph.to_networkx()
        return [weakref.ref(value) for each in (run, new) for value in (each, each.output, each["model.0"])]

    gc.collect()
    gc.disable()
    try:
        assert [ref() for ref in step()] == [None] * 6
        counts = []
        for _ in range(4):  # The first rounds fill caches.
            for _ in range(10):
                run = gs.trace(model, rand(3, 4))
                run.rerun({"0": lambda h: h * 2}).output.sum().backward()
            counts.append(len(gc.get_objects()))
        assert min(counts[3] - counts[2], counts[2] - counts[1]) < 10  # A leak shows in every round.
    finally:
        gc.enable()


def test_an_op_that_was_seen_before_runs_unwatched(monkeypatch):
    from graphsurgeon._graphs.kernels.audit import Audit

    layer, x, seen, watch = torch.nn.Linear(3, 7), torch.randn(2, 3), [], Audit.__torch_dispatch__
    gs.trace(layer, x)
    monkeypatch.setattr(Audit, "__torch_dispatch__", lambda *args: (seen.append(args[1]), watch(*args))[1])
    assert gs.trace(layer, x).report.flops == 84 and torch.ops.aten.addmm.default not in seen


def test_a_layer_inside_a_users_module_cites_the_line_that_calls_it():
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x)

    (row,) = gs.trace(Outer(), torch.ones(2)).sites(gs.op("linear"))
    assert row.source.line == Outer.forward.__code__.co_firstlineno + 1


def test_a_call_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHSURGEON_MAX_OPS", "2")
    model, x = zoo.mlp(2, 2, 2), torch.ones(2)
    with pytest.raises(gs.GraphSurgeonError, match=r"over 2 ops.*GRAPHSURGEON_MAX_OPS"):
        gs.trace(model, x)
    with pytest.warns(gs.FallbackWarning, match="over 2 ops"):
        assert_close(gs.optimize(model)(x), model(x))
    monkeypatch.setenv("GRAPHSURGEON_MAX_OPS", "3")
    assert len(gs.trace(model, x).report.computed) == 3


@pytest.mark.parametrize("ends_first", ["trace", "share"])
def test_calls_that_overlap_in_two_threads_all_see_custom_functions(ends_first):
    net, x, before = mlp(64, 64, 64), rand(1, 64).detach().repeat(8, 1), patched_names()
    started, may_end = threading.Event(), threading.Event()
    features = {"trace": lambda fn: gs.trace(fn, x * 2).rerun({0: x}).output, "share": lambda fn: gs.share(fn)(x)}

    def waiting(x):
        started.set()
        assert may_end.wait(30)
        return x

    def outlasting(x):
        hidden = net(x)
        may_end.set()
        job.result()
        return StraightThrough.apply(hidden * 9)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(features.pop(ends_first), waiting)
        assert started.wait(30)
        found = features.popitem()[1](outlasting)
    assert_close(*[torch.autograd.grad(y.sum(), net[0].weight) for y in (found, outlasting(x))], 1e-4)
    assert patched_names() == before
