"""The scripts in `examples/` run, on tiny models, and learn what eager PyTorch does."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.trainers import tiny


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def number_after(words, text):
    return float(re.search(rf"{words} ([\d.]+\d)", text)[1])


def test_physics_informed(example):
    ours, eager = (example("physics_informed", "--steps", 20, *more) for more in ([], ["--eager"]))
    assert "in forward mode" in ours
    assert number_after("error", ours) == pytest.approx(number_after("error", eager), abs=2e-3)


def test_preference_training(example, tmp_path):
    pytest.importorskip("trl")
    tiny.llama(tmp_path)
    try:
        options = "preference_training", "--model", tmp_path / "base", "--steps", 2
        ours, eager = example(*options), example(*options, "--eager")
    finally:
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
    assert "Shared rows" in ours
    assert number_after("Mean loss", ours) == pytest.approx(number_after("Mean loss", eager), abs=2e-4)


def test_prune_pretrained(example, tmp_path):
    tiny.llama(tmp_path)
    text = example("prune_pretrained", "--model", tmp_path / "base", "--layers", "*.gate_proj")
    assert number_after("before,", text) == number_after("Loaded from pruned:", text)
    assert '"intermediate_size": 48' in (tmp_path / "pruned/config.json").read_text()
