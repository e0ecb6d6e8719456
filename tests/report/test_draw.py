"""Pictures of runs, rewritten modules and autograd graphs."""

import io
import json
import math
import xml.etree.ElementTree as ET

import graphviz
import networkx
import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.page import page_html
from graphsurgeon._show.pictures.colours import measure
from graphsurgeon._show.pictures.sketch import TIMES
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


class Block(nn.Module):
    """Attention and an MLP, written out in small ops."""

    def __init__(self):
        super().__init__()
        self.norm, self.attn, self.mlp = nn.LayerNorm(4), Attention(), nn.Sequential(nn.Linear(4, 4), Gelu())

    def forward(self, h):
        h = h + self.attn(self.norm(h))
        return h + self.mlp(h)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 12), nn.Linear(4, 4)

    def forward(self, h):
        q, k, v = (part.view(1, 3, 2, 2).transpose(1, 2) for part in self.qkv(h).split(4, -1))
        return self.out(((q @ k.transpose(2, 3) / 2).softmax(-1) @ v).transpose(1, 2).reshape(1, 3, 4))


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


class UNet(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.down, self.up = (
            nn.Sequential(nn.Conv2d(wide, levels + 1, 1), nn.GroupNorm(1, levels + 1), nn.SiLU())
            for wide in (levels + 2, levels + 1)
        )
        self.inner = UNet(levels - 1) if levels else nn.Identity()
        self.back = nn.Conv2d(2 * levels + 2, levels + 2, 1)

    def forward(self, x):
        h = self.down(x)
        return self.back(torch.cat([h, self.up(self.inner(h))], 1))


@pytest.fixture
def twelve_blocks():
    return gs.trace(nn.Sequential(*(Block() for _ in range(12))), torch.randn(1, 3, 4))


def layout_of(picture):
    return json.loads(picture.pipe("json"))


def size_of(picture):
    return [float(side) for side in layout_of(picture)["bb"].split(",")[2:]]


def boxes_of(picture):
    groups = ET.fromstring(picture.pipe("svg")).iterfind(".//{*}g[@class='node title']")
    return [[text.text for text in group.iterfind(".//{*}text")] for group in groups]


def test_a_rerun_opens_its_change_and_folds_the_rest(twelve_blocks):
    picture = gs.draw(twelve_blocks.rerun({"5.mlp.0": lambda h: h * 2}))
    assert "change" in titles_of(picture)
    assert [box[0] for box in boxes_of(picture)][:2] == ["Block", "Sequential"]
    assert boxes_of(picture)[0][1] == "layer 5"
    assert {f"Block {TIMES}5", f"Block {TIMES}6", "Attention"} <= set(titles_of(picture))


def test_an_autograd_graph_spends_its_nodes_on_products(twelve_blocks):
    titles = titles_of(gs.draw(twelve_blocks.output))
    assert titles.count("BmmBackward0") == 2
    assert {"SoftmaxBackward0", "Gelu"} <= set(titles)
    assert not any("View" in title or "Tanh" in title for title in titles)
    assert {"ViewBackward0", "TanhBackward0"} <= set(titles_of(gs.draw(twelve_blocks.output, depth=4)))


def test_tall_autograd_graphs_fit_a_page():
    h, unet = rand(1, 2, 2, 2), UNet(8)
    for width in range(2, 14):
        h = nn.Conv2d(width, width + 1, 1)(h)
        h = (h + nn.Conv2d(width + 1, width + 1, 1)(nn.BatchNorm2d(width + 1)(h).relu())).relu()
    x = rand(1, 10, 2, 2)
    for output in (h, unet(x), gs.trace(unet, x).output):
        assert size_of(gs.draw(output))[1] < 1300


def test_no_arrow_crosses_a_title_and_dashes_are_explained(twelve_blocks):
    picture = gs.draw(twelve_blocks)
    layout = layout_of(picture)
    titles = [each for each in layout["objects"] if each.get("class") == "title"]
    assert len(titles) >= 2
    curves = [op["points"] for edge in layout["edges"] for op in edge.get("_draw_", ()) if "points" in op]
    t = torch.linspace(0, 1, 50)[:, None]
    weights = torch.cat([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], 1)
    points = torch.cat([weights @ torch.tensor(c[i : i + 4]).float() for c in curves for i in range(0, len(c) - 1, 3)])
    for title in titles:
        centre = torch.tensor([float(part) for part in title["pos"].split(",")])
        half = 36 * torch.tensor([float(title["width"]), float(title["height"])])
        assert not ((points - centre).abs() < half - 1).all(1).any()
    assert any(text.startswith("dashed arrow") for text in texts_of(picture))
    assert "dashed" not in gs.draw(gs.trace(torch.sin, torch.ones(2))).source


def test_a_double_backward_has_no_bare_numbers_for_labels():
    net, x = mlp(2, 8, 1), rand(5, 2)
    texts = texts_of(gs.draw(torch.autograd.grad(net(x).sum(), x, create_graph=True), params=net))
    assert f"layer 0 · 5{TIMES}8" in texts
    assert not any(text.split(" · ")[0].isdigit() for text in texts)


def test_a_partial_is_named_marked_and_totalled():
    keys = nn.ModuleList(nn.Linear(4, 4) for _ in range(30))

    def denoise(x, prompt):
        for key in keys:
            x = (x * key(prompt)).tanh()
        return x

    bound = gs.partial(denoise, prompt=rand(2, 4))
    bound(rand(2, 4))
    picture = gs.draw(bound)
    texts, nodes = texts_of(picture), nodes_of(picture)
    assert {"before: 90 ops, 1.92 kFLOP", "after: 60 ops at each call (100% fewer FLOPs)"} <= set(texts)
    assert "kept linear" in texts and not any(text.startswith("value") for text in texts)
    assert nodes["before_linear"][0] != nodes["before_mul"][0]
    assert size_of(picture)[0] < 1000
    assert "1.92 kFLOP" in texts_of(gs.draw(bound, color_by="flops"))


@pytest.mark.parametrize(("size", "ticks"), [(6, {"0", "1", "5"}), (224, {"0", "100", "200"})])
def test_a_heat_map_has_ticks_on_both_axes(size, ticks):
    texts = texts_of(gs.draw(gs.dependencies(gs.trace(torch.sin, torch.randn(size, size)), (2, 3))))
    assert all(texts.count(tick) == 2 for tick in ticks)


def test_color_by_sites_puts_each_number_on_the_op_that_made_the_value():
    net = mlp(4, 4, 4)
    run = gs.trace(lambda x: net(x).max(-1).values.exp(), rand(2, 4))
    numbers = {"x": 1, "net.0": torch.tensor(-2.0), gs.input_of("net.2"): 2.0, "%max_1": math.nan, "output": 0.5}
    assert str(measure(run, numbers)[1]) == str({"x": 1.0, "linear": -2.0, "tanh": 2.0, "max_1": math.nan, "exp": 0.5})
    picture = gs.draw(run, color_by=numbers)
    nodes = nodes_of(picture)
    assert len({nodes[name][0] for name in ("x", "linear", "tanh", "max_1", "linear_1")}) == 5
    assert nodes["linear"][1][1].endswith("= -2")
    assert {"value", "-2", "0", "2", "nan"} <= set(texts_of(picture))


def test_folding_hides_no_number_that_differs(twelve_blocks):
    nodes = nodes_of(gs.draw(twelve_blocks, color_by={"7.attn.qkv": 3.0}, depth=0))
    assert [lines[1] for _, lines in nodes.values() if lines[-1].endswith("= 3")] == [
        f"layer 7 · 1{TIMES}3{TIMES}4 · = 3"
    ]


def test_color_by_costs_agrees_with_the_profile_and_changes_no_state():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    run = gs.trace(net, torch.randn(3, 4))
    total, state, mean = gs.profile(run).total, torch.get_rng_state(), net[1].running_mean.clone()
    assert sum(measure(run, "flops")[1].values()) == total["flops"]
    assert sum(measure(run, "memory")[1].values()) == total["saved_bytes"]
    assert {"linear", "linear_1"} <= measure(run, "time")[1].keys()
    for color_by, title in (("time", "time"), ("memory", "saved for backward"), ("flops", "FLOPs")):
        assert title in texts_of(gs.draw(run, color_by=color_by))
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(mean, net[1].running_mean)
    assert "saved for backward" in texts_of(gs.draw(run.output, color_by="memory"))
    assert measure(gs.trace(torch.sin, torch.ones(2)), "memory")[:3] == ("size of results", {"sin": 8}, "B")


def test_color_by_refuses_what_it_cannot_measure():
    run = gs.trace(torch.sin, rand(2))
    for thing, color_by, advice in (
        (run, "speed", "takes a dict"),
        (run, {"%sin": torch.ones(2)}, "one number"),
        (run, {"%sine": 1}, "Did you mean"),
        (run.output, "time", "Only a run"),
        (gs.dependencies(run, 0), "flops", "chart"),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=advice):
            gs.draw(thing, color_by=color_by)


def test_an_html_path_gives_the_page(tmp_path):
    run = gs.trace(mlp(4, 4, 4), rand(2, 4))
    assert isinstance(gs.draw(run, tmp_path / "x.html", color_by="flops"), graphviz.Digraph)
    assert (tmp_path / "x.html").read_text(encoding="utf-8") == page_html(run, color_by="flops", name="x")
    with pytest.raises(gs.GraphSurgeonError):
        gs.draw(run, tmp_path / "no" / "x.html")
    gs.draw(gs.dependencies(run, (0, 0)), tmp_path / "chart.html")
    assert "<svg" in (tmp_path / "chart.html").read_text(encoding="utf-8")


def _gated(x):
    return x * (x @ x.T).sum().sigmoid()


@pytest.mark.parametrize("kind", ["script", "traced", "child", "function", "vmap"])
def test_code_that_a_trace_cannot_see_is_a_box_in_its_place(kind):
    net, x = mlp(4, 8, 4), torch.randn(3, 4)
    make, flops = {
        "script": (lambda: torch.jit.script(net), 384),
        "traced": (lambda: torch.jit.trace(net, x), 384),
        "child": (lambda: nn.Sequential(nn.Tanh(), torch.jit.script(net), torch.jit.script(nn.ReLU())), 384),
        "function": (lambda: (lambda gated: lambda x: gated(x.cos()).exp())(torch.jit.script(_gated)), 72),
        "vmap": (lambda: lambda x: torch.vmap(net)(x.cos()).exp(), 384),
    }[kind]
    run = gs.trace(make(), x)
    graph = run.graph.to_networkx()
    (start,) = (name for name, op in graph.nodes(data="op") if op == "input")
    ops = {name for name, op in graph.nodes(data="op") if op not in ("parameter", "buffer")}
    assert networkx.descendants(graph, start) | {start} == ops == networkx.ancestors(graph, "output") & ops | {"output"}
    assert sum(count for _, count in graph.nodes(data="flops")) == run.report.flops == flops
    texts = texts_of(gs.draw(run, depth=2))
    assert "unrecorded" in texts and any(text.startswith("hides ") and "mm" in text for text in texts)
    assert any(text.startswith("Ops or arrows may be missing: ") for text in texts)
    assert "Ops or arrows may be missing" in page_html(run.graph)
    with pytest.raises(gs.GraphSurgeonError, match="can be read but not run"):
        run.graph.fx(x)


def test_a_picture_says_when_a_value_left_pytorch():
    run = gs.trace(lambda x: torch.from_numpy(x.sin().numpy() * 2).cos(), torch.ones(2))
    assert "Ops or arrows may be missing" in " ".join(texts_of(gs.draw(run)))


@pytest.mark.parametrize("path", [io.BytesIO(), io.StringIO(), b"a.svg", 1, ["a.svg"]])
def test_what_is_no_path_is_refused_with_advice_that_works(path):
    run, file = gs.trace(torch.sin, torch.ones(2)), io.BytesIO()
    with pytest.raises(gs.GraphSurgeonError, match=r'test_draw.py:\d+ .* file.write\(gs.draw\(run\).pipe\("png"\)\)'):
        gs.draw(run, path)
    file.write(gs.draw(run).pipe("png"))
    assert file.getvalue().startswith(b"\x89PNG")


def test_fourier_transforms_have_flops():
    def flops(fn):
        return gs.trace(fn, torch.randn(3, 16)).report.flops

    assert flops(lambda x: torch.fft.fft(x + 0j)) == 3 * 5 * 16 * 4
    assert flops(lambda x: torch.fft.irfft(torch.fft.rfft(x))) == 2 * flops(torch.fft.rfft) == 3 * 5 * 16 * 4
