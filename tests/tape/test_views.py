"""The fx and networkx views."""

import copy
import sys

import networkx as nx
import pytest
import torch

import graphsurgeon as gs
from tests.oracle import assert_close
from tests.zoo import mlp


def test_the_fx_graph_is_real_and_shares_weights():
    net = mlp(4, 8, 2)
    module = gs.trace(net, torch.randn(3, 4)).graph.fx
    assert isinstance(module, torch.fx.GraphModule)
    assert "torch.tanh(linear)" in module.print_readable(print_output=False)
    assert {k: id(p) for k, p in module.named_parameters()} == {k: id(p) for k, p in net.named_parameters()}
    x = torch.randn(5, 4)
    assert_close([module(x), torch.fx.Interpreter(module).run(x), copy.deepcopy(module)(x)], [net(x)] * 3)
    (tanh,) = module.graph.find_nodes(op="call_function", target=torch.tanh)
    tanh.target = torch.relu
    module.recompile()
    assert_close(module(x), net[2](net[0](x).relu()))


def test_the_fx_graph_checks_its_guards():
    module = gs.trace(lambda x: x.view(x.shape[0] * 2) if x.sum() > 0 else x, torch.ones(3, 2)).graph.fx
    assert module(torch.ones(3, 2)).shape == (6,)
    for x, message in ((-torch.ones(3, 2), "`bool` at test_views.py"), (torch.ones(4, 2), r"`shape`.*\(3, 2\)")):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            module(x)


def test_an_incomplete_graph_refuses_to_run():
    module = gs.trace(lambda x: torch.from_numpy(x.numpy() * 2), torch.ones(2)).graph.fx
    with pytest.raises(gs.GraphSurgeonError, match="NumPy"):
        module(torch.ones(2))


@pytest.mark.parametrize("seed", [lambda: torch.manual_seed(0), lambda: torch.default_generator.manual_seed(5)])
def test_a_call_that_seeds_reruns_but_has_no_runnable_graph(seed):
    run = gs.trace(lambda x: (seed(), x + torch.rand(2))[1], torch.zeros(2))
    assert_close(run.rerun({0: torch.ones(2)}).output, run.output + 1, 1e-6)
    with pytest.raises(gs.GraphSurgeonError, match="seeded"):
        run.graph.fx(torch.zeros(2))


def test_a_reruns_graph_has_its_changes():
    net, x = mlp(4, 4, 4), torch.randn(2, 4)
    new = gs.trace(net, torch.randn(2, 4)).rerun({"1": lambda h: h * 2})
    assert_close(new.graph.fx(x), net[2](net[:2](x) * 2))


def test_networkx_nodes_say_where_they_come_from_and_what_they_cost():
    net = mlp(4, 8)
    line = sys._getframe().f_lineno + 1
    graph = gs.trace(lambda x: net(x).relu(), torch.randn(3, 4)).graph.to_networkx()
    assert graph.nodes["linear"] == {
        "op": "linear",
        "module": "net.0",
        "source": f"{__file__}:{line}",
        "shape": (3, 8),
        "dtype": torch.float32,
        "flops": 2 * 3 * 4 * 8,
        "bytes": 3 * 8 * 4,
        "status": "computed",
    }
    assert set(graph.predecessors("linear")) == {"x", "net_0_weight", "net_0_bias"}
    assert nx.shortest_path(graph, "x", "output") == ["x", "linear", "relu", "output"]


def test_networkx_edges_follow_writes_through_views():
    def f(a, b):
        h = a.clone()
        h[0].add_(b)
        return h.sum()

    assert nx.has_path(gs.trace(f, (torch.ones(2), torch.tensor(1.0))).graph.to_networkx(), "b", "output")
