"""The page, as data and in a headless Chromium. The browser's tests skip where there is none."""

import json
import os
import re
import select
import shutil
import subprocess
import time

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._report.page import page_html
from graphsurgeon._report.page.values import summary
from graphsurgeon._report.page.views import views_of

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1280,900""".split()
KEY_CODES = {"Enter": 13, "Tab": 9, "Escape": 27}


class Browser:
    """One tab, driven by the DevTools protocol over a pipe, so that its keys and clicks are real ones."""

    def __init__(self, program, folder):
        self._folder, self._buffer, self._count, self._session, self.events = folder, b"", 0, {}, []
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [program, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", "about:blank"]
        self._process = subprocess.Popen(
            ["bash", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "bash", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        self._process.communicate(json.dumps({"id": 0, "method": "Browser.close"}).encode() + b"\0", timeout=60)

    def _receive(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer."
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has exited."
            self._buffer += chunk
        text, self._buffer = self._buffer.split(b"\0", 1)
        self.events.append(message := json.loads(text))
        assert message.get("method") != "Runtime.exceptionThrown", message["params"]["exceptionDetails"]
        return message

    def send(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._count:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, html):
        path = self._folder / f"{self._count}.html"
        path.write_text(html, encoding="utf-8")
        self.events.clear()
        self.send("Page.navigate", url=path.as_uri())
        self.until(f"location.href === {json.dumps(path.as_uri())} && document.readyState === 'complete'")

    def js(self, code):
        reply = self.send("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not self.js(condition):
            assert time.monotonic() < deadline, condition
            time.sleep(0.02)

    def texts(self, selector):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def details(self):
        return {"": self.texts("h1")[0], **dict(zip(*(self.texts(f"#details {t}") for t in ("dt", "dd")), strict=True))}

    def press(self, *keys, modifiers=0):
        for key in keys:
            text = {"text": "\r"} if key == "Enter" else {"text": key} if len(key) == 1 else {}
            code = KEY_CODES.get(key, 0)
            self.send(
                "Input.dispatchKeyEvent",
                type="keyDown",
                key=key,
                modifiers=modifiers,
                windowsVirtualKeyCode=code,
                **text,
            )
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key)

    def find(self, query):
        self.press("/")
        self.send("Input.insertText", text=query)
        self.press("Enter", "Escape")

    def box(self, selector):
        return self.js(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")

    def mouse(self, kind, x, y, **params):
        self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, **params)

    def click(self, selector, times=1):
        box = self.box(selector)
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for count in range(1, times + 1):
            self.mouse("mousePressed", x, y, button="left", clickCount=count)
            self.mouse("mouseReleased", x, y, button="left", clickCount=count)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None or os.name != "posix":
        pytest.skip("needs Chromium")
    made = Browser(program, tmp_path_factory.mktemp("browser"))
    yield made
    made.close()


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


def test_a_model_is_refused():
    with pytest.raises(gs.GraphSurgeonError, match=r"gs\.trace"):
        page_html(nn.Linear(2, 2))


def test_it_loads_nothing_else_and_has_its_licence(browser):
    browser.open(html := page_html(traced()[1]))
    requests = [event for event in browser.events if event.get("method") == "Network.requestWillBeSent"]
    assert [event["params"]["request"]["url"][:5] for event in requests] == ["file:"]
    assert "Permission is hereby granted" in html


def test_search_details_copy_and_backward(browser):
    run = traced()[1]
    browser.open(page_html(run))
    browser.find("5.fc")
    details = browser.details()
    assert (details[""], details["Module"], details["Values"]) == ("linear", "5.fc", summary(run["5.fc"]))
    assert details["Shape"].startswith("4\N{MULTIPLICATION SIGN}8, float32")
    assert details["FLOPs"].startswith("512 FLOP") and "test_page.py:" in details["Source"]
    browser.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    browser.press("c")
    browser.until("document.getElementById('copy').textContent === 'Copied'")
    assert torch.equal(run[browser.js("navigator.clipboard.readText()")], run["5.fc"])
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
        site, is_closed = browser.js("[graph.selected.facts.Site, !!graph.selected.parts && !graph.selected.isOpen]")
        seen.append(site)
        browser.press("ArrowRight" if is_closed else "ArrowDown")
    assert {f"%{name}" for name in ("linear", "linear_2", "relu__2")} <= set(seen)
    browser.press("ArrowUp", "ArrowLeft")
    count = len(browser.texts(".node"))
    browser.press("ArrowLeft")
    assert len(browser.texts(".node")) < count
    before = browser.box("#scene")
    browser.press("ArrowDown", modifiers=8)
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
    browser.click(".selected .toggle")
    assert len(browser.texts(".node")) == count
    before = browser.box("#scene")
    browser.mouse("mousePressed", 100, 300, button="left", clickCount=1)
    browser.mouse("mouseMoved", 150, 300, button="left")
    browser.mouse("mouseReleased", 150, 300, button="left", clickCount=1)
    assert browser.box("#scene")["x"] == pytest.approx(before["x"] + 50)
    assert browser.details()[""] == title
    browser.mouse("mouseWheel", 300, 300, deltaX=0, deltaY=-200)
    browser.until(f"document.getElementById('scene').getBoundingClientRect().height > {1.2 * before['height']}")


def test_light_and_dark(browser):
    def brightness():
        return int(re.search(r"\d+", browser.js("getComputedStyle(document.body).backgroundColor"))[0])

    html = page_html(traced(1)[1])
    for scheme in ("dark", "light"):
        browser.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        browser.open(html)
        assert (brightness() < 128) == (scheme == "dark")
    browser.click("#theme")
    assert brightness() < 128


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
    assert browser.texts("#legend span") == ["-2", "-1", "0", "1", "2", "NaN"]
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
        assert len(browser.texts(".node")) <= 120
