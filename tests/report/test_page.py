"""The page, as data and in headless browsers. A browser's tests skip where it is absent."""

import re

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.page import page_html
from graphsurgeon._show.page.tabs import views_of
from graphsurgeon._show.page.values import summary


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()

    def forward(self, x):
        y = self.drop(self.norm(self.fc(x)))
        y += x
        return y.relu_()


def traced(blocks=6, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(blocks)))
    return model, gs.trace(model, torch.randn(4, 8), **options)


def backward_of(view, name):
    return [key.partition("#")[0] for _, key in view.links[name]]


@pytest.mark.parametrize("keep", [None, "1"])
def test_values_and_backward_nodes_are_each_ops_own_despite_later_writes(keep):
    _, whole = traced(2)
    forward, backward = views_of(traced(2, keep=keep)[1], None, None)
    assert [backward_of(forward, name) for name in ("linear", "dropout", "add__1", "relu_")] == [
        ["AddmmBackward0"],
        ["MulBackward0"],
        ["AddBackward0"],
        ["ReluBackward0"],
    ]
    for facts in forward.facts.values():
        assert facts["Values"] == summary(whole[facts["Site"]])
    graph = gs.autograd_graph(whole.output)
    saved = sum(size for _, size in graph.nodes(data="saved_bytes"))
    assert sum(item.saved_bytes for item in forward.sketch.items) == saved > 0
    assert backward.facts["ReluBackward0"]["Code"] == "return y.relu_()"


def test_a_rerun_shows_its_own_values():
    new = traced(2)[1].rerun({"0": lambda y: y + 100})
    forward, _ = views_of(new, None, None)
    assert forward.facts["linear_1"]["Values"] == summary(new["1.fc"])
    assert forward.facts["output"]["Values"] == summary(new.output)


def test_making_a_page_leaves_no_mark():
    model, run = traced(2)
    state, random = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    page_html(run)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())
    run.output.sum().backward()


def test_each_call_of_a_module_has_its_site():
    layer = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    run = gs.trace(lambda x: layer(layer(x)), torch.ones(2))
    sites = views_of(run, None, None)[0].module_sites.values()
    assert {"layer#0", "layer#1"} <= set(sites)
    assert all(run[site].shape == (2,) for site in sites)


def test_a_run_that_cannot_be_repeated_still_has_a_page():
    model, stale = traced(1)
    nn.init.zeros_(model[0].fc.weight)
    escaped = gs.trace(lambda x: torch.vmap(torch.sin)(x).exp(), torch.ones(2))
    for run, reason in ((stale, "stale"), (escaped, "torch.func")):
        with pytest.warns(UserWarning, match=f"no values.*{reason}"):
            (view,) = views_of(run, None, None)
        assert reason in view.note


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (torch.tensor([1.0, 3.0, torch.nan, -torch.inf]), "1 to 3, mean 2, 1 NaN, 1 infinite"),
        (torch.full((2,), torch.nan), "2 NaN"),
        (torch.full((2,), 6e4).half(), "6e+04 to 6e+04, mean 6e+04"),
        (torch.tensor([3 + 4j, 0]), "magnitude 0 to 5, mean 2.5"),
        (torch.tensor([True, False]), "1 of 2 true"),
        (torch.tensor(7), "7"),
        (torch.ones(0), "empty"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
    ],
)
def test_summaries(tensor, text):
    assert summary(tensor) == text


def test_a_model_is_refused(tmp_path):
    with pytest.raises(gs.GraphSurgeonError, match=r"gs\.trace"):
        gs.draw(nn.Linear(2, 2), tmp_path / "model.html")


def test_it_loads_nothing_else_and_has_its_licence(chromium):
    browser = chromium
    browser.open(html := page_html(traced()[1]))
    requests = [event for event in browser.events if event.get("method") == "Network.requestWillBeSent"]
    assert [event["params"]["request"]["url"][:5] for event in requests] == ["file:"]
    assert "Permission is hereby granted" in html


def test_the_site_is_copied(chromium):
    chromium.open(page_html(traced(1)[1]))
    chromium.find("0.fc")
    chromium.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    chromium.press("c")
    chromium.until("document.getElementById('copy').textContent === 'Copied'")
    assert chromium.js("navigator.clipboard.readText()") == "%linear"


def test_search_details_and_backward(browser):
    run = traced()[1]
    browser.open(page_html(run))
    browser.find("5.fc")
    details = browser.details()
    assert (details[""], details["Module"], details["Values"]) == ("linear", "5.fc", summary(run["5.fc"]))
    assert details["Shape"].startswith("4\N{MULTIPLICATION SIGN}8, float32")
    assert details["FLOPs"].startswith("512 FLOP") and "test_page.py:" in details["Source"]
    assert torch.equal(run[browser.texts("#site")[0]], run["5.fc"])
    browser.press("b")
    assert (browser.details()[""], browser.texts("[aria-pressed=true]")) == ("AddmmBackward0", ["backward"])
    browser.press("b")
    assert browser.details() == details
    browser.find("relu_")
    assert browser.details()["Code"] == "return y.relu_()"


def test_the_keyboard_reaches_every_op(browser):
    run = traced(3)[1]
    browser.open(page_html(run))
    seen = []
    browser.press("Home")
    while not seen or seen[-1] != "output":
        is_closed = browser.texts(".selected[aria-expanded=false]")
        seen += browser.texts("#site")
        browser.press("ArrowRight" if is_closed else "ArrowDown")
    assert {f"%{name}" for name in ("linear", "linear_2", "relu__2")} <= set(seen)
    browser.press("ArrowUp", "ArrowLeft")
    count = len(browser.texts(".node"))
    browser.press("ArrowLeft")
    assert len(browser.texts(".node")) < count
    before = browser.box("#scene")
    browser.press("ArrowDown", shift=True)
    assert browser.box("#scene")["y"] < before["y"]
    browser.press("+")
    assert browser.box("#scene")["height"] > before["height"]


def test_the_mouse(browser):
    browser.open(page_html(traced(30)[1]))
    browser.click("#fit")
    count = len(browser.texts(".node"))
    browser.click(".node.group")
    assert (title := browser.details()[""]).startswith("Block")
    browser.click(".selected", times=2)
    assert len(browser.texts(".node")) > count
    browser.click(".heading:last-child .toggle")
    assert len(browser.texts(".node")) == count
    before = browser.box("#scene")
    browser.mouse((100, 300), (150, 300))
    assert browser.box("#scene")["x"] == pytest.approx(before["x"] + 50, abs=0.1)
    assert browser.details()[""] == title
    browser.wheel(300, 300, -200)
    browser.until(f"document.getElementById('scene').getBoundingClientRect().height > {1.2 * before['height']}")


def test_light_and_dark(chromium):
    browser = chromium

    def brightness():
        return int(re.search(r"\d+", browser.js("getComputedStyle(document.body).backgroundColor"))[0])

    html = page_html(traced(1)[1])
    for scheme in ("dark", "light"):
        browser.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        browser.open(html)
        assert (brightness() < 128) == (scheme == "dark")


def test_the_theme_is_remembered(browser):
    browser.open(page_html(traced(1)[1]))
    browser.click("#theme")
    browser.visit(browser.js("(document.body.id = 'old', location.href)"))
    browser.until("document.body?.id === '' && document.readyState === 'complete'")
    assert browser.js("document.documentElement.className") == "dark"
    browser.js("localStorage.clear()")


def test_names_stay_text(browser):
    name = "</script><img src=x onerror=alert(1)><!-- $data \u2028 \N{SNOWMAN}"
    model = nn.Sequential()
    model.add_module(name, Block())
    browser.open(page_html(gs.trace(model, torch.ones(2, 8))))
    browser.find("relu_")
    assert browser.details()["Module"] == name
    assert not browser.texts("img")


def test_colours_have_a_legend(browser):
    browser.open(page_html(traced(2)[1], color_by={"0.fc": -2.0, "1.fc": 1.0, "1.norm": torch.nan}))
    assert browser.texts("#legend span") == ["-2", "-1", "0", "1", "2", "NaN", "no value"]
    fills = browser.js("[...document.querySelectorAll('.frame')].map(e => e.style.fill).filter(Boolean)")
    assert len(set(fills)) == 3


def test_reruns_rewrites_and_tensors(browser):
    model, run = traced(2)
    browser.open(page_html(run.rerun({"0": lambda y: y * 2})))
    assert {"reused", "changed", "computed"} <= set(browser.texts("#legend span"))
    browser.open(page_html(run.output, params=model, color_by="memory"))
    browser.find("AddmmBackward0")
    assert "weight" in browser.details()["Holds"]

    class Twice(nn.Module):
        def forward(self, x):
            return x.exp() + x.exp()

    fast = gs.optimize(Twice())
    fast(torch.ones(2))
    browser.open(page_html(fast))
    assert [tab.partition(":")[0] for tab in browser.texts("#tabs button")] == ["before", "after"]
    assert "removed" in browser.texts("#legend span")
    browser.click("#tabs button:last-child")
    assert sum(text.startswith("exp") for text in browser.texts(".node")) == 1


def test_a_long_graph_shows_few_nodes_at_a_time(browser):
    def long(x):
        for _ in range(500):
            x = x.sin() + x
        return x

    browser.open(html := page_html(gs.trace(long, torch.ones(2))))
    assert len(html) < 300_000
    for step in range(50, 500, 100):
        browser.find(f"%sin_{step}")
        assert browser.texts("#site") == [f"%sin_{step}"]
        assert len(browser.texts(".node")) <= 90
