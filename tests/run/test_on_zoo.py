"""Trace and rerun, on every awkward model, against eager PyTorch. A fallback fails these tests."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphsurgeon as gs
from tests.on_zoo import assert_twins_agree, called_modules, state_of, traced
from tests.oracle import assert_close, costly_kernels_run_by, loss_of
from tests.zoo import build, every_case


@every_case
def test_a_trace_is_one_real_call(name):
    case, twin = build(name), build(name)
    expected = twin.call()
    expected_state = state_of(twin)
    run = traced(case)
    assert_close(state_of(case), expected_state, case.tolerance)
    assert type(run.output) is type(expected)
    assert_twins_agree(run.output, case, expected, twin)


@every_case
def test_a_changed_input_gives_eagers_result_and_leaves_no_mark(name):
    case, twin = build(name), build(name)
    run = traced(case)
    other, twin_other = case.other_input(), twin.other_input()
    torch.manual_seed(2)
    before = state_of(case)
    new = run.rerun({0: other}, verify=True)
    assert_close(state_of(case), before, 0)
    expected = twin.call(twin_other)
    assert type(new.output) is type(expected)
    assert_twins_agree(new.output, case, expected, twin, other, twin_other)


@every_case
def test_an_equal_input_is_spliced_without_costly_kernels(name):
    case, twin = build(name), build(name)
    run = traced(case)
    equal, twin_equal = (c.args[0].detach().clone().requires_grad_(c.args[0].requires_grad) for c in (case, twin))
    assert_twins_agree(run.rerun({0: equal}).output, case, twin.call(twin_equal), twin, equal, twin_equal)
    if case.splices:
        assert run.report.flops > 0
        assert run.rerun({0: equal}).report.flops == 0
        assert costly_kernels_run_by(lambda: run.rerun({0: equal})) == 0


@every_case
def test_changes_act_as_hooks(name):
    def change(value):
        return value * 1.5

    case = build(name)
    run = traced(case)
    for path in called_modules(name):
        twin, module = build(name), case.model.get_submodule(path)
        twin.model.get_submodule(path).register_forward_hook(lambda _, __, out: change(out))
        assert_twins_agree(run.rerun({module: change}).output, case, twin.call(), twin)
        if not isinstance(module, torch.nn.MultiheadAttention):  # Its three inputs are one tensor: a fallback.
            twin = build(name)
            twin.model.get_submodule(path).register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))
            assert_twins_agree(run.rerun({gs.input_of(module): change}).output, case, twin.call(), twin)


@every_case
def test_a_site_reads_as_a_hook_saw_it(name):
    case, twin, seen = build(name), build(name), {}
    for path in called_modules(name, most=20):
        twin.model.get_submodule(path).register_forward_hook(
            lambda _, __, out, path=path: seen.setdefault(path, []).append(out.clone())
        )
    new = traced(case).rerun({0: case.other_input()})
    twin.call(twin.other_input())
    for path, values in seen.items():
        if len(values) == 1:
            assert_close(new[case.model.get_submodule(path)], values[0], case.tolerance)
        elif case.fn is case.model:
            assert_close([new[f"{path}#{i}"] for i in range(len(values))], values, case.tolerance)
    assert_close(new[0], twin.other_input(), 0)


@every_case
def test_a_rerun_after_backward_rebuilds_the_history(name):
    case, twin = build(name), build(name)
    run, expected = traced(case), twin.call()
    if (loss := loss_of(run.output)) is not None:
        loss.backward()
    new = run.rerun({})
    assert_twins_agree(new.output, case, expected, twin)
    assert new.report.flops == 0 or not case.splices


@every_case
def test_keep_changes_no_result(name):
    for path in called_modules(name, most=2):
        case, twin = build(name), build(name)
        module = case.model.get_submodule(path)
        run = traced(case, keep=[module])
        twin.model.get_submodule(path).register_forward_hook(lambda _, __, out: out * 2)
        assert_twins_agree(run.rerun({module: lambda out: out * 2}).output, case, twin.call(), twin)


@every_case
def test_the_fx_graph_runs(name):
    case, twin = build(name), build(name)
    graph = traced(case).graph
    twin.call()
    fresh, twin_fresh = build(name), build(name)  # For arguments that no call has filled.
    case.fn, case.args, case.kwargs = graph.fx, fresh.args, fresh.kwargs
    twin.args, twin.kwargs = twin_fresh.args, twin_fresh.kwargs
    graph.fx.graph.lint()
    assert set(graph.to_networkx()) <= {node.name for node in graph.fx.graph.nodes}
    if name == "state_updates":  # A graph holds ops, and `self.last = ...` is none.
        twin.model.last = torch.ones_like(twin.model.last)
    assert_twins_agree(case.call(), case, twin.call(), twin)
    assert_close(
        [b for n, b in case.model.named_buffers() if n != "last"],
        [b for n, b in twin.model.named_buffers() if n != "last"],
        case.tolerance,
    )


@pytest.mark.search
def test_modules_on_pytorchs_own_samples():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.module_samples"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
