"""Each kind of page opens on its answer, and stays usable."""

import html
import re

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.page import page_html
from graphsurgeon._show.page.tabs import views_of
from graphsurgeon._show.page.values import summary
from graphsurgeon._show.page.words import OF_GRAPHS
from tests.compile.twins import always_compiled
from tests.report.test_page import traced


def answer(browser):
    return browser.texts("#answer")[0]


def deep():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12))
    model = nn.ModuleDict({"h": nn.Sequential(*blocks), "act": nn.GELU()})
    model.forward = lambda x: model["act"](model["act"](model["h"](x)))
    return model, gs.trace(model, torch.randn(2, 3, 4))


def test_a_weight_is_found_with_the_node_that_feeds_it(browser):
    model, run = deep()
    run.output.sum().backward(retain_graph=True)
    for page in (page_html(run), page_html(model(torch.randn(2, 3, 4)), params=model)):
        browser.open(page)
        browser.find("h.7.0.weight")
        details = browser.details()
        assert (details["Weight"], details["Gradient"]) == ("h.7.0.weight", summary(model["h"][7][0].weight.grad))
        assert details["Fed by"].startswith("AddmmBackward0, which saves mat1") and browser.shows(".selected")


def test_a_module_is_one_box_in_backward():
    backward = views_of(gs.trace(nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8)), torch.ones(3, 2, 8)), None, None)[
        1
    ]
    assert all(item.scopes for item in backward.sketch.items if item.title != "output")


def test_a_rerun_opens_on_its_change(browser):
    model, run = deep()
    new = run.rerun({"h.9.0": lambda y: y * 2})
    browser.open(page_html(new))
    details = browser.details()
    assert (details["Site"], details["Status"]) == ("h.9.0Copy", "changed") and browser.shows(".selected")
    assert (details["Was"], details["Values"]) == (summary(run["h.9.0"]), summary(new["h.9.0"]))
    assert "took 384 FLOP and saved 1.92 kFLOP" in answer(browser)
    browser.find("h.0.0")
    assert "FLOPs saved" in browser.details() and "FLOPs done" not in browser.details()
    browser.open(page_html(run.rerun({"h.5.0.weight": torch.zeros_like})))
    details = browser.details()
    assert (details[""], details["Status"], details["Values"]) == ("h.5.0.weight", "changed", "0 to 0, mean 0")
    assert details["Was"] == summary(model["h"][5][0].weight)


def compiled_step():
    layer = nn.Linear(16, 16)

    def step(x):
        first = layer(x).tanh()
        second = layer(x).tanh()
        return (first * second).sum()

    fast = always_compiled(step)
    for _ in range(3):
        fast(torch.randn(8, 16)).backward()
    return fast


def test_a_compiled_step_opens_on_the_lines_that_gained(browser):
    browser.open(page_html(compiled_step(), name="step"))
    details = browser.details()
    assert "layer(x).tanh()" in details["Code"] and "kFLOP fewer" in details["Difference"] and "Shape" not in details
    assert browser.texts("#answer td")[1:3] == [details["Difference"], details["Code"]]
    browser.resize(900, 700)
    assert browser.box("#answer table")["right"] <= browser.box("#answer")["right"]
    assert {"forward at", "backward of", "(%)"} <= set(browser.texts("#words dt"))
    before = browser.js("document.title")
    browser.click("#tabs button:last-child")
    assert before.startswith("step") and browser.js("document.title") != before


def with_a_nan(x):
    x.sub(9).sqrt()  # It reaches nothing.
    parts = x.nan_to_num().log().split(1)
    return parts[5] * 2 + parts[0]


def test_a_nan_is_marked_where_it_is_made(browser):
    browser.open(page_html(gs.trace(with_a_nan, torch.tensor([1.0, 1, 1, 1, 1, -1]))))
    assert answer(browser).startswith("The first NaN is made by log") and browser.shows(".first.selected")
    browser.find("nan")
    found = []
    for _ in range(6):
        found.append(browser.details()[""])
        browser.press("/", "Enter", "Escape")
    assert found == ["log", "sqrt", "split", "mul", "add", "output"] and browser.texts("#count") == ["1 of 6"]
    browser.find("%mul")
    assert browser.details()["Inputs"] == "split[5]: 1"


def test_a_nan_names_the_overflow_behind_it():
    def softmax(x):
        x.mul(0).log()  # An earlier infinity, which nothing reads.
        weights = x.exp() * 2
        return weights / weights.sum()

    sentences = views_of(gs.trace(softmax, torch.tensor([1.0, 200])), None, None)[0].opening.sentences
    assert "made by div" in sentences[0] and "infinity, which begins at exp at" in sentences[1]


def test_numbers_are_on_the_nodes_and_distinct(browser):
    browser.open(page_html(deep()[1], color_by={"h.0.0": 1.00001, "h.0.1": 1.00002, "h.1.0": 0, "h.11.0": 3}))
    assert browser.texts(".selected .number") == ["3"] and browser.shows(".selected")
    browser.find("h.0.0")
    assert {"1.00001", "1.00002"} <= set(browser.texts(".number")) and browser.details()["value"] == "1.00001"
    browser.find("h")
    assert browser.details()["value"] == "largest 3"
    browser.find("h.1.0")
    assert browser.texts(".selected .number") == ["0"] and not browser.texts(".selected.absent")
    browser.find("h.1.1")
    assert browser.texts(".selected.absent")


def test_search_keys_canvas_and_panel(browser):
    browser.open(page_html(run := deep()[1]))
    browser.click("#fit")
    browser.press(*"-" * 4)
    browser.find("h.1")
    details = browser.details()
    assert (details["Module"], details["Values"]) == ("h.1", summary(run["h.1"]))
    assert "float32" in details["Shape"] and "test_page_answers.py" in details["Source"]
    browser.press("/", "Enter", "Escape")
    assert browser.details()["Module"] == "h.1.0" and browser.box(".selected .small")["height"] >= 11
    browser.click("#in")
    browser.press("b")
    assert browser.details()[""] == "AddmmBackward0"
    browser.press("b")
    for query, site in (("GELU", "%gelu"), ("act#1", "%gelu_1"), ("Linear", "%linear"), ("h.11.1", "%tanh_11")):
        browser.js("document.getElementById('panel').scrollTop = 200")
        browser.find(query)
        assert browser.texts("#site") == [site] and browser.js("document.getElementById('panel').scrollTop") == 0
    browser.resize(1700, 900)
    browser.resize(900, 500)
    assert browser.shows(".selected")
    browser.press("ArrowLeft")
    for _ in range(2):
        browser.press(*["ArrowDown"] * 12, shift=True)
        browser.press("Enter")
        assert browser.shows(".selected")


def test_loops_titles_and_words(browser):
    def loop(x):
        for _ in range(100):
            x = x.sin() + x
        return x

    browser.open(page_html(gs.trace(loop, torch.ones(2))))
    assert "steps 7\N{EN DASH}13" in browser.texts("#scene")[0]
    browser.find("%sin_42")
    assert browser.details()["Step"] == "42"
    browser.open(page_html(traced(2)[1].rerun({"0.fc": torch.zeros_like})))
    words = set(browser.texts("#words dt"))
    assert {*browser.texts("#legend span"), "Site", "Was", "FLOPs saved"} <= words & set(OF_GRAPHS)
    crossings = """[...document.querySelectorAll('.heading')].filter(title => {
        const box = title.getBoundingClientRect();
        return [...document.querySelectorAll('#scene .edge')].some(edge => [...Array(100).keys()].some(i => {
            const {x, y} = edge.getPointAtLength(edge.getTotalLength() * i / 100).matrixTransform(edge.getScreenCTM());
            return x > box.left && x < box.right && y > box.top && y < box.bottom;
        }));
    }).length"""
    assert browser.texts(".heading") and browser.js(crossings) == 0


def shared_module():
    table, head = nn.Embedding(9, 4), nn.Linear(4, 4)
    shared = gs.share(lambda ids: torch.renorm(head(table(ids)), 2, 0, 1.0))
    shared(torch.tensor([[1, 2, 3], [1, 2, 4]] * 4))
    return shared


def budgeted_module():
    planned = gs.checkpoint(
        nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(12))), budget=0.7
    )
    planned(torch.randn(512, 16)).sum().backward()
    return planned


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
def test_sharing_and_budgets_open_on_their_answers(browser, tmp_path):
    browser.open(gs.draw(shared_module(), tmp_path / "rows.html").page)
    assert answer(browser).startswith("Sharing ends at renorm") and "torch.renorm(" in browser.texts("td")[2]
    assert browser.js("document.querySelector('img').naturalWidth") > 100
    browser.open(gs.draw(budgeted_module(), tmp_path / "plan.html").page)
    assert answer(browser).startswith("The step peaks at")
    assert "Its largest part is results of tanh in *.*" in answer(browser)


def test_a_notebook_shows_the_file(browser, tmp_path):
    picture = gs.draw(traced(1)[1], tmp_path / "run.html")
    frame = picture._repr_mimebundle_(include=None, exclude=None)["text/html"]
    assert html.unescape(re.search('srcdoc="([^"]*)"', frame)[1]) == (tmp_path / "run.html").read_text("utf-8")
    # The frame is closed to its host, so it has to say what it shows.
    teller = html.escape("<script>parent.postMessage(document.querySelectorAll('.node').length, '*')</script></body>")
    listener = "<meta charset=utf-8><script>onmessage = (event) => (document.title = event.data)</script>"
    browser.open(listener + frame.replace(html.escape("</body>"), teller))
    browser.until("document.title !== ''")
    assert browser.js("document.title") == "8"
    assert "image/svg+xml" in gs.draw(traced(1)[1])._repr_mimebundle_()


def test_a_stretch_is_named_for_its_dearest_op():
    def loss(x):
        logits = nn.functional.pad(x.float(), (0, 1))[:, 1:].contiguous().clone()
        return nn.functional.cross_entropy(logits, torch.zeros(2, dtype=torch.long))

    run = gs.trace(lambda x: loss(x @ x), torch.ones(2, 2))
    assert "cross_entropy, " in gs.draw(run, max_nodes=5, color_by={"%cross_entropy": 9, "%pad": 1}).source
