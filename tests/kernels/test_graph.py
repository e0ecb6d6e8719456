"""The kernel graph as a function, and the facts that its passes rely on."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx

import graphsurgeon as gs
from graphsurgeon._graphs.kernels.passes.dead import drop_dead
from graphsurgeon._graphs.kernels.passes.repeats import merge_repeats
from graphsurgeon._graphs.kernels.passes.simplify import simplify
from graphsurgeon._graphs.kernels.passes.transposes import trim_views
from graphsurgeon._graphs.kernels.to_fx import to_fx
from graphsurgeon._runs.replay.lowered import lower
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.passes import unused
from tests.oracle import assert_close


def writes(a, b):
    h = a @ b + torch.matmul(a, b)
    h[0].mul_(2)
    a.cos()
    return h, h.sum()


def graph_of(fn, *args):
    return lower(gs.trace(fn, args)._outcome().held).graph


def test_a_graph_runs_on_other_inputs_and_converts_to_fx(device):
    old, new = torch.randn(2, 2, 3, 3, device=device)
    graph = graph_of(writes, *old)
    assert {each.type for each in graph.devices} == {device}
    module = to_fx(simplify(graph))
    assert isinstance(module, fx.GraphModule)
    assert_close([graph(*new), module(*new)], [writes(*new)] * 2, 1e-6)


def test_a_pass_gives_another_graph_and_leaves_its_own():
    a, b = torch.randn(2, 3, 3)
    graph = simplify(graph_of(writes, a, b))
    text, smaller = str(graph), drop_dead(merge_repeats(graph))
    assert (str(graph), smaller.flops * 2, "cos" in str(smaller)) == (text, graph.flops, False)
    assert_close(smaller(b, a), writes(b, a), 1e-6)


def test_both_graphs_print():
    run = gs.trace(lambda x: (x.cos(), x.exp() * 2)[1], torch.ones(2))
    held = run._outcome().held
    assert str(drop_dead(simplify(lower(held).graph))).splitlines() == [
        "graph(v0: float32[2]):",
        "    v1: float32[2] = exp(v0)",
        "    v2: float32[2] = mul(v1, 2)",
        "    return v2",
    ]
    flow = Flow(held.tape, held.values, held.results)
    assert "exp(" in str(unused.drop_dead(flow)) and "cos(" not in str(unused.drop_dead(flow)) and "cos(" in str(flow)


def test_linearity_on_pytorchs_own_samples():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.kernels.linear_samples"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_transposes_cancel():
    graph = simplify(graph_of(lambda a: a.t().t().sin(), a := torch.randn(2, 3)))
    assert [step.name for step in drop_dead(trim_views(graph)).steps] == ["sin"]
    assert_close(trim_views(graph)(a), a.sin(), 0)


def test_a_pass_that_breaks_the_order_is_caught():
    graph = simplify(graph_of(writes, *torch.randn(2, 3, 3)))
    with pytest.raises(AssertionError, match="before it is made"):
        graph.with_steps(graph.steps[::-1])
