"""Pictures of runs, rewritten modules and autograd graphs."""

import xml.etree.ElementTree as ET

import graphviz
import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.zoo import CellLoop, build, every_case, mlp, rand


def nodes_of(picture):
    """Each node's fill and lines of text, by name."""
    nodes = {}
    for group in ET.fromstring(picture.pipe("svg")).iterfind(".//{*}g[@class='node']"):
        fill = next(item.get("fill") for item in group.iter() if item.get("fill") not in (None, "none"))
        nodes[group.find("{*}title").text] = fill, [text.text for text in group.iterfind(".//{*}text")]
    return nodes


def texts_of(picture):
    return [text.text for text in ET.fromstring(picture.pipe("svg")).iterfind(".//{*}text")]


def titles_of(picture):
    return [lines[0] for _, lines in nodes_of(picture).values()]


@every_case
def test_every_model_fits_the_budget(name):
    case = build(name)
    with case.mode():
        run = gs.trace(case.fn, case.args, case.kwargs)
    assert 3 <= len(nodes_of(gs.draw(run))) <= 40
    if case.mode not in (torch.no_grad, torch.inference_mode):
        assert 3 <= len(nodes_of(gs.draw(run.output, params=case.model, show_saved=True))) <= 120
        assert 3 <= len(nodes_of(gs.draw(case.call()))) <= 120


def test_a_rerun_colours_computed_spliced_and_reused_nodes():
    x = torch.ones(2, requires_grad=True)
    picture = gs.draw(gs.trace(lambda a, b: a.abs().exp() * b.sin(), (x, torch.ones(2))).rerun({"a": -x}))
    nodes = nodes_of(picture)
    assert len({nodes[name][0] for name in ("abs_1", "exp", "sin")}) == 3
    assert nodes["exp"][0] == nodes["mul"][0]
    assert {"computed", "spliced", "reused"} <= set(texts_of(picture))


def test_nodes_show_path_shape_and_share_and_cite_their_line():
    net = mlp(4, 4, 12)
    picture = gs.draw(gs.trace(lambda x: net(x).sum(), rand(3, 4)).graph)
    assert nodes_of(picture)["linear_1"][1] == ["linear", "net.2 · 3\N{MULTIPLICATION SIGN}12 · 75% FLOPs"]
    assert "test_draw.py:" in picture.pipe("svg", encoding="utf-8")


def test_five_hundred_steps_fold_into_one():
    run = gs.trace(CellLoop(), torch.randn(500, 2, 4))
    for thing, most in ((run, 8), (run.output, 24), (CellLoop()(torch.randn(500, 2, 4)), 60)):
        picture = gs.draw(thing)
        assert len(nodes_of(picture)) <= most
        assert any(
            text.endswith(("\N{MULTIPLICATION SIGN}500", "\N{MULTIPLICATION SIGN}499")) for text in texts_of(picture)
        )


def test_depth_and_expand_open_modules():
    case = build("gpt2_padded")
    run = gs.trace(case.fn, case.args, case.kwargs)
    counts = [len(nodes_of(gs.draw(run, depth=depth))) for depth in range(4)]
    assert counts == sorted(set(counts))
    assert "tanh" not in titles_of(gs.draw(run, depth=0))
    assert "tanh" in titles_of(gs.draw(run, depth=0, expand="transformer.h.1.mlp.act"))
    assert len(nodes_of(gs.draw(run, max_nodes=8))) <= 8
    with pytest.raises(gs.GraphSurgeonError, match="Did you mean"):
        gs.draw(run, expand="transformer.h.1.mpl")


def test_each_tensor_of_a_nest_is_a_root_named_by_its_path():
    x = rand(2)
    titles = titles_of(gs.draw({"a": [x.sin(), None, {"b": x.cos()}], "c": torch.ones(1)}, params={"x": x}))
    assert set(titles) == {"x", "SinBackward0", "CosBackward0", "output['a'][0]", "output['a'][2]['b']", "output['c']"}


def test_saved_bytes_count_shared_storage_once():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    output = net(torch.randn(3, 4))
    graph = gs.autograd_graph(output, params=net)
    assert {key: size for key, size in graph.nodes(data="saved_bytes") if size} == {
        "AddmmBackward0": 3 * 4 * 4,
        "ReluBackward0": 3 * 8 * 4,
    }
    assert "0.weight" in graph
    assert "saves result 3\N{MULTIPLICATION SIGN}8: 96 B" in texts_of(gs.draw(output, params=net, show_saved=True))
    output.sum().backward()
    assert not any(size for _, size in gs.autograd_graph(output).nodes(data="saved_bytes"))


def test_double_backward_shims_and_rewired_edges():
    d = rand(3)
    p, rewire = gs.rewirable(d * 2, wrt=[d])
    y = gs.graft(p.round(), p).tanh()
    rewire(lambda d: d + d)
    texts = [text.strip() for text in texts_of(gs.draw(torch.autograd.grad(y.sum(), d, create_graph=True)))]
    assert {"TanhBackwardBackward0", "GraftBackward", "RewirableBackward", "rewired", "shim"} <= set(texts)


def test_a_traced_outputs_autograd_nodes_know_their_modules():
    net = mlp(4, 4, 4)
    run = gs.trace(net, rand(2, 4))
    for output in (run.output, run.rerun({"1": lambda h: h * 2}).output):
        modules = {key: path for key, path in gs.autograd_graph(output).nodes(data="module") if path}
        assert (modules["AddmmBackward0"], modules["TanhBackward0"], modules["AddmmBackward0#1"]) == ("0", "1", "2")


def test_ten_thousand_autograd_nodes_without_a_pattern():
    h = rand(2)
    for choice in torch.randint(4, (10_000,)).tolist():
        h = (torch.sin, torch.cos, torch.tanh, torch.neg)[choice](h)
    assert len(gs.autograd_graph(h)) == 10_002
    assert len(nodes_of(gs.draw(h))) <= 120


def test_a_rewritten_module_is_drawn_before_and_after():
    net = mlp(4, 4, 4)
    edited = gs.rewrite(net, gs.replace(nn.Tanh, nn.GELU()))
    with pytest.raises(gs.GraphSurgeonError, match="not been called"):
        gs.draw(edited)
    edited(rand(2, 4))
    fills = {name: fill for name, (fill, _) in nodes_of(gs.draw(edited)).items()}
    assert fills["before_linear"] == fills["after_linear"]
    assert len({fills["before_linear"], fills["before_tanh"], fills["after_gelu"]}) == 3

    fast, bound = gs.optimize(lambda x: x.exp() + x.exp()), gs.partial(lambda a, b: a.exp() * b, rand(2))
    front, back = gs.split(net, rand(2, 4), at="1")
    fast(rand(2)), bound(rand(2)), back(front(rand(2, 4)))
    assert titles_of(gs.draw(fast)).count("exp") == 3
    assert "computed once" in texts_of(gs.draw(bound))
    assert all("removed" in texts_of(gs.draw(half)) for half in (front, back))


@pytest.mark.parametrize("name", ['<b>&amp;"{\\N}名', "a\\", "<x>", "'|:;]]>"])
def test_names_come_out_as_typed(name):
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(nn.Tanh(), nn.Sigmoid()))
    x = rand(2)
    assert name in texts_of(gs.draw(gs.trace(model, x)))
    assert {name, f"output[{name!r}]"} <= set(titles_of(gs.draw({name: x.sin()}, params={name: x})))


def test_the_suffix_picks_the_format_and_nothing_reaches_stderr(tmp_path, capfd):
    run = gs.trace(torch.sin, torch.ones(2))
    for suffix, start in (("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")):
        picture = gs.draw(run, tmp_path / f"x.{suffix}")
        assert (tmp_path / f"x.{suffix}").read_bytes().startswith(start)
    assert isinstance(picture, graphviz.Digraph)
    assert "<svg" in picture._repr_mimebundle_()["image/svg+xml"]
    assert picture.render(tmp_path / "y", format="png") == str(tmp_path / "y.png")
    assert not capfd.readouterr().err


def test_draw_refuses_what_it_cannot_do(tmp_path):
    run = gs.trace(torch.sin, torch.ones(2))
    for thing, path in (
        (run, tmp_path / "x.txt"),
        (run, tmp_path / "no" / "x.svg"),
        (nn.Tanh(), None),
        (run.output, None),
    ):
        with pytest.raises(gs.GraphSurgeonError):
            gs.draw(thing, path)
