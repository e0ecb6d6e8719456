"""Every rule against brute force: nothing is missed, and an exact rule marks nothing extra."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._graphs.elements.rules.table import RULES, UNALIKE, keeping, rule
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._graphs.kernels.fused import OPENED
from graphsurgeon._runs.replay.lowered import lower
from tests.elements.cases import (
    BOUNDS,
    CASES,
    aten,
    inputs_for,
)
from tests.elements.perturbation import by_rules, check
from tests.oracle import assert_close
from tests.share.twins import shared_like_eager
from tests.sweeps import assert_like_reruns, nudged


@pytest.mark.parametrize("name", CASES)
def test_an_exact_rule(name):
    fn, *specs = CASES[name]
    assert check(fn, inputs_for(specs))[1]


@pytest.mark.parametrize("name", BOUNDS)
def test_an_upper_bound(name):
    fn, *specs = BOUNDS[name]
    assert not check(fn, inputs_for(specs))[1]


def test_every_rule_function_has_a_case():
    seen = set().union(*(by_rules(fn, inputs_for(specs))[1] for fn, *specs in (*CASES.values(), *BOUNDS.values())))
    seen |= {"_cudnn_rnn", "_thnn_fused_gru_cell_backward"}  # Their cases are in `tests/cuda/`.
    assert {rule.__name__ for rule in set(RULES.values()) - {RULES.get(name) for name in seen}} == set()
    of_aten = [name for name in RULES if not name.startswith("<") and "." not in name]
    assert [name for name in of_aten if not hasattr(aten, name) and not hasattr(aten, name + "_")] == []


def test_a_custom_ops_rule_goes_by_its_dotted_name(monkeypatch):
    @torch.library.custom_op("gs_rules::unit_rows", mutates_args=())
    def unit_rows(x: torch.Tensor) -> torch.Tensor:
        return x / x.norm(dim=1, keepdim=True)

    def by_row(step, known):
        yield step["x"], step.out, keeping(step["x"], step.out, [0])

    assert not check(lambda x: unit_rows(x), inputs_for([(3, 4)]))[1]
    monkeypatch.setitem(RULES, "gs_rules.unit_rows", by_row)
    assert check(lambda x: unit_rows(x), inputs_for([(3, 4)]))[1]


@pytest.mark.parametrize("kind", ["pure", "noisy", "counting"])
def test_sharing_and_sweeps_follow_the_rule_of_a_pure_custom_op(kind, monkeypatch):
    @torch.library.custom_op(f"gs_rules::{kind}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        noise = torch.rand_like(x) if kind == "noisy" else 0
        return x.cumsum(1) + noise + torch.arange(len(x))[:, None] * (kind == "counting")

    def by_row(step, known):
        yield step["x"], step.out, keeping(step["x"], step.out, [0]), UNALIKE if kind == "counting" else None

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, gradient: gradient.flip(1).cumsum(1).flip(1))
    monkeypatch.setitem(RULES, name := f"gs_rules.{kind}", None)
    rule(name, pure=kind != "noisy")(by_row)
    first, last, x = nn.Linear(4, 4), nn.Linear(4, 2), torch.randn(3, 4)[[0, 1, 0, 2, 1, 0]]

    def call(x):
        return last(op(first(x)))

    report = shared_like_eager(call, x, parameters=[*first.parameters(), *last.parameters()], order=2)
    assert [end.op for end in report.ends] == [name] * (kind != "pure")
    swept = assert_like_reruns(gs.trace(call, x), [{0: nudged(i)} for i in (1, 4)], 1e-5)
    assert swept.reruns == [0, 1] * (kind == "noisy")


def test_opened_cells_equal_pytorchs():
    x, h, c = torch.randn(3, 2, 4)
    for cell, state in ((nn.LSTMCell(4, 4), (h, c)), (nn.GRUCell(4, 4), h)):
        is_lstm = isinstance(cell, nn.LSTMCell)
        name = FACTS.of((aten._thnn_fused_lstm_cell if is_lstm else aten._thnn_fused_gru_cell).default).name
        gates = x @ cell.weight_ih.T, h @ cell.weight_hh.T
        assert_close(OPENED[name](*gates, c if is_lstm else h, cell.bias_ih, cell.bias_hh), cell(x, state), 1e-5)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", ["", "src_mask", "src_key_padding_mask", "src_mask src_key_padding_mask"])
@torch.no_grad()
def test_opened_attention_equals_the_fused_kernels(norm_first, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    given = {"src_mask": torch.ones(3, 3).triu(1) > 0, "src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]) > 0}
    options = {name: given[name] for name in masks.split()}
    run = gs.trace(
        lambda x: (
            layer(x, **options),
            layer.self_attn(x, x, x, *options.values() if len(options) == 1 and "key" in masks else ()),
        ),
        torch.randn(2, 3, 8),
    )
    assert {"transformer_encoder_layer_fwd", "native_multi_head_attention"} <= {
        n.strip("_") for n in run.report.computed
    }
    held = run._outcome().held
    assert_close([lower(held).values[slot].tensor() for slot in held.tape.result.outputs], run.output, 1e-5)


@pytest.mark.search
def test_pytorchs_own_samples():
    pytest.importorskip("expecttest")
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-m", "tests.opinfo"], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
