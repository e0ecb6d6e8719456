"""The `graphsurgeon` command."""

import json
import os
import subprocess
import sys

import pytest

import graphsurgeon as gs
from graphsurgeon._show.command.cli import main

MODELS = """
from torch import nn

print("loading")
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
number = 3

def tokens():
    return nn.Sequential(nn.Embedding(5, 4), net)
"""


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_draw_and_profile(tmp_path, capsys, device):
    assert main(["draw", "my_models.py:net", "2x4", "--device", device]) == 0
    assert "linear" in (tmp_path / "net.svg").read_text()
    assert main(["draw", "my_models.py:tokens", "1x3:int64", "--show-saved", "-o", "back.dot", "--json"]) == 0
    assert "EmbeddingBackward0" in (tmp_path / "back.dot").read_text()
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["output"] == "back.dot"
    assert main(["profile", "my_models.py:net", "input=2x4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["modules"]["0"]["flops"] == 2 * 2 * 4 * 8
    assert main(["profile", "torch.nn:Tanh", "3"]) == 0
    assert "Work by module" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("draw my_models.py 2x4", "file.py:name"),
        ("draw missing.py:net 2x4", "no file"),
        ("draw missing.module:net 2x4", "No module named"),
        ("draw my_models.py:nett 2x4", "no attribute 'nett'"),
        ("draw my_models.py:number 2x4", "Name a module"),
        ("draw my_models.py:net 2x5", "fails on these inputs"),
        ("draw my_models.py:net 2x4 -o x.txt", "format"),
        ("profile my_models.py:net 2,4", "1x3x224x224"),
        ("profile my_models.py:net 2x4:int65", "1x16:int64"),
        ("profile my_models.py:net 2x4 --device nowhere", "cannot use"),
    ],
)
def test_errors_take_one_or_two_lines(arguments, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(arguments.split()))
    lines = [line for line in capsys.readouterr().err.splitlines() if line != "loading"]
    assert message in lines[0] and len(lines) <= 2


def test_the_demo_needs_no_system_dot(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "graphsurgeon", "demo", "--rays", "16"],
        env={
            **os.environ,
            "PATH": "",
            "PYTHONUTF8": "1",
            "COLUMNS": "80",
            "PYTHONPATH": os.path.dirname(os.path.dirname(gs.__file__)),
        },
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert "match eager PyTorch" in done.stdout
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in done.stdout.splitlines() if "│" in line]
    assert [row[1] for row in rows] == ["gs.share", "gs.compile", "run.rerun", "run.rerun", "gs.compile"]
    assert all(float(ours) < float(eager) for _, _, eager, ours, *_ in rows)
    assert "linear" in (tmp_path / "rerun.svg").read_text()


@pytest.mark.parametrize("kind", ["gpt2", "t5", "vit", "timm"])
def test_a_model_by_name_gets_an_input(kind, capsys):
    library, name = pytest.importorskip("timm" if kind == "timm" else "transformers"), "timm/test_resnet"
    if kind != "timm":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        library.AutoConfig.for_model(kind, **sizes).save_pretrained(name := f"owner/{kind}")
    assert main(["draw", name, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["flops"] > 0 and os.path.isfile(name.partition("/")[2] + ".svg")
