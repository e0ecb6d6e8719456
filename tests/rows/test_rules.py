"""Each way to compute an op on some of its rows, against whole reruns and eager PyTorch."""

import warnings

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._runs.rows import evaluator
from graphsurgeon._runs.rows.row_rules import ROW_RULES, by_rows, elementwise
from tests import zoo
from tests.elements.cases import CASES, inputs_for
from tests.oracle import assert_close, tensors_in
from tests.sweeps import assert_like_reruns, nudged


@pytest.fixture
def rules_used(monkeypatch):
    """The rules that computed a step. One that raises would pass unseen, as its step is then computed whole."""
    used = set()

    def strict(rule):
        def checked(*args):
            try:
                is_done = rule(*args)
            except Exception as error:
                raise AssertionError(args[1].name) from error
            used.update([rule] * is_done)
            return is_done

        return checked

    monkeypatch.setattr(evaluator, "ROW_RULES", {name: strict(rule) for name, rule in ROW_RULES.items()})
    monkeypatch.setattr(evaluator, "elementwise", strict(evaluator.elementwise))
    monkeypatch.setattr(evaluator, "by_rows", strict(by_rows))
    return used


def _swept_case(name):
    fn, *specs = CASES[name]
    inputs = inputs_for(specs)
    run = gs.trace(lambda *xs: tensors_in(fn(*(x.clone() for x in xs))), tuple(inputs))
    return run, [
        {i: nudged(index)}
        for i, x in enumerate(inputs)
        for index in ((0,) * x.ndim, (-1,), (..., -1), (slice(None), 0)[: x.ndim], (..., -1, slice(None))[-x.ndim :])
    ]


def test_every_row_rule_computes_some_case(rules_used):
    with warnings.catch_warnings(action="ignore"):
        for name in CASES:
            run, changes = _swept_case(name)
            for change in changes:
                run.sweep([change])
        gs.trace(lambda x: torch.autograd.grad(x.exp().sum(), x), zoo.rand(2)).sweep([{0: nudged(0)}])
    assert {rule.__name__ for rule in {*ROW_RULES.values(), elementwise, by_rows} - rules_used} == set()


NEED_RERUNS = ("filled softmax", "lstm", "gru", "rnn")  # The first has a row of NaN.


@pytest.mark.parametrize("name", CASES)
def test_each_op(name, rules_used):
    run, changes = _swept_case(name)
    with warnings.catch_warnings(action="ignore"):
        swept = assert_like_reruns(run, changes, 1e-7)
        assert name in NEED_RERUNS or (rules_used and len(swept.reruns) < len(changes))
        for change in changes[:5]:
            assert_like_reruns(run, [change], 1e-7)


def _normalized(h, mask):
    return (h / h.norm(dim=-1, keepdim=True) * mask).sum(0)


_LOWER = torch.ones(4, 4).tril()
BEHIND_A_MASK = {
    "factor": lambda h: _normalized(h, torch.tensor([[1], [1], [1], [0.0]])),
    "signs": lambda h: h * torch.tensor([[1], [1], [1], [0.0]]),
    "quotient": lambda h: torch.zeros(4, 1) / h,
    "matrix": lambda h: (_LOWER @ h.log())[0],
    "term": lambda h: (h.log() + _LOWER.log()).softmax(-1)[:, 1],
    "later term": lambda h: (h.log().T + _LOWER.log()).softmax(-1)[0],
    "fill": lambda h: h.log().masked_fill(_LOWER.T == 0, -torch.inf).softmax(-1)[:, 0],
    "attention": lambda h: nn.functional.scaled_dot_product_attention(*[h.log()[None, None]] * 3, _LOWER > 0)[0, 0, 0],
    "causal": lambda h: nn.functional.scaled_dot_product_attention(*[h.log()[None, None]] * 3, is_causal=True)[0, 0, 0],
    "window": lambda h: nn.functional.conv1d(h.log().T[:, None], torch.tensor([[[1.0, 0.0]]])),
}


@pytest.mark.parametrize("name", BEHIND_A_MASK)
def test_nan_infinity_and_signed_zero_pass_masks_as_in_eager(name):
    fn, plain = BEHIND_A_MASK[name], torch.rand(4, 4) + 1
    inputs = [torch.cat([plain[:3], torch.full((1, 4), x)]) for x in (2, 0, -0.0, -1, torch.inf, torch.nan)]
    for recorded in inputs:
        for found, x in zip(gs.trace(fn, recorded).sweep([{0: x} for x in inputs]), inputs, strict=True):
            assert_close(found, expected := fn(x), 1e-5)
            assert torch.equal(found.signbit()[expected == 0], expected.signbit()[expected == 0])
