"""How long a page takes to open, and to answer a click or a search, until the next frame. It needs Chromium or Firefox.

python -m benchmarks.page
"""

import statistics
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import graphsurgeon as gs
from tests.report.browsers import Browser, Chromium, Firefox

_FRAME = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
_WATCH = """(window.waits = [], ['click', 'input', 'keydown'].forEach(kind => addEventListener(kind, event =>
    requestAnimationFrame(() => setTimeout(() => waits.push(performance.now() - event.timeStamp))))))"""


def gpt2() -> tuple[gs.Run, list[str]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, ids = GPT2LMHeadModel(GPT2Config(use_cache=False)).eval(), torch.arange(16)[None]
    return gs.trace(model, ids), ["h.1", "h.7.mlp.c_fc", "h.10 attention", "transformer.h.3.ln_2.weight"]


def long() -> tuple[gs.Run, list[str]]:
    cell = nn.Linear(4, 4)

    def loop(x: Tensor) -> Tensor:
        for _ in range(2500):
            x = cell(x).tanh() * 0.1 + x
        return x

    return gs.trace(loop, torch.ones(4)), ["%tanh_1234", "cell#2000", "mul", "%add_77"]


def measure(browser: Browser, html: str, queries: list[str]) -> str:
    browser.open(html)
    opened = browser.js(_FRAME)
    browser.js(_WATCH)
    for query in queries:
        browser.find(query)
        assert browser.texts(".selected"), query
        browser.click(".selected")
        browser.press("ArrowLeft", "Enter", "Enter")
    browser.js(_FRAME)
    waits = browser.js("window.waits")
    return f"opens in {opened:.0f} ms; answers in {statistics.median(waits):.0f} ms, at worst {max(waits):.0f} ms"


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        pages = {}
        for name, make in {"GPT-2": gpt2, "10,000 ops": long}.items():
            run, queries = make()
            gs.draw(run, path := Path(folder, "page.html"))
            pages[name] = path.read_text(encoding="utf-8"), queries
        for kind in (Chromium, Firefox):
            (own := Path(folder, kind.__name__)).mkdir()
            if (browser := kind.start(own)) is not None:
                try:
                    browser.resize(1280, 800)
                    for name, page in pages.items():
                        print(f"{kind.__name__}, {name}: {measure(browser, *page)}")
                finally:
                    browser.close()


if __name__ == "__main__":
    main()
