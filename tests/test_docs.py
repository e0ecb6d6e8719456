"""The code in the README and the manual runs, and prints what the page shows."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import graphsurgeon as gs

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(?P<code>.*?)```(\s*```text\n(?P<output>.*?)```)?", re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if "torchvision" in page.read_text():
        pytest.importorskip("torchvision")
    text, namespace = page.read_text(), {"__name__": "page"}
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start("code"))
        exec(compile(lines_above + block["code"], str(page), "exec"), namespace)
        assert capsys.readouterr().out == (block["output"] or "")


def test_docstring_examples():
    names = [info.name for info in pkgutil.walk_packages(gs.__path__, "graphsurgeon.") if "__main__" not in info.name]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"gs": gs, "torch": torch}) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
