"""The code in the README and the manual runs, and prints what the page shows."""

import doctest
import inspect
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphsurgeon as gs

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(?P<code>.*?)```(\s*```text\n(?P<output>.*?)```)?", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def _launched(code):
    """Runs a script by the command in its first line, on loopback."""
    *options, name = code.splitlines()[0].split()[2:]
    Path(name).write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        where = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", *where, *options, name]
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr
    return "".join(line for line in result.stdout.splitlines(keepends=True) if not line.startswith("[Gloo]"))


def _cited_lines(picture):
    return set(re.findall(r"\w+\.md:\d+", picture.read_text()))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if "torchvision" in page.read_text():
        pytest.importorskip("torchvision")
    text, namespace = page.read_text(), {"__name__": "page"}
    for block in BLOCK.finditer(text):
        if block["code"].startswith("# torchrun"):
            assert _launched(block["code"]) == block["output"]
            continue
        lines_above = "\n" * text.count("\n", 0, block.start("code"))
        exec(compile(lines_above + block["code"], str(page), "exec"), namespace)
        assert capsys.readouterr().out == (block["output"] or "")
    for drawn in tmp_path.glob("*.svg"):
        if f"{drawn.name})" in text:
            assert _cited_lines(ROOT / "docs" / drawn.name) == _cited_lines(drawn), f"Draw docs/{drawn.name} again."


PUBLIC = {f"gs.{name}": getattr(gs, name) for name in gs.__all__}
PUBLIC |= {f"run.{name}": getattr(gs.Run, name) for name in ("rerun", "sweep", "sites", "values")}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"gs": gs, "torch": torch}, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0


def test_the_types_of_results_can_be_imported():
    returned = " ".join(str(getattr(value, "__annotations__", {}).get("return")) for value in PUBLIC.values())
    ours = set(re.findall(r"graphsurgeon[\w.]*\.(\w+)", returned))
    assert len(ours) > 12
    assert ours <= set(gs.types.__all__)


def _plain_signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def test_the_reference_has_every_name_with_its_signature():
    text = (ROOT / "docs/api.md").read_text()
    spelled = [name + (_plain_signature(value) if inspect.isfunction(value) else "") for name, value in PUBLIC.items()]
    spelled += gs.types.__all__
    assert [each for each in spelled if f"`{each}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]+\.(?:md|svg))?(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"](docs/{page.name})" not in readme.read_text()] == []


def test_the_internals_name_files_that_exist_once():
    names = [file.name for file in (ROOT / "graphsurgeon").rglob("*.py") if file.name != "__init__.py"]
    assert len(names) == len(set(names))
    cited = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/internals.md").read_text())) - {"__init__.py"}
    assert [
        path for path in cited if not (ROOT / path).exists() and not any(ROOT.glob(f"graphsurgeon/**/{path}"))
    ] == []
