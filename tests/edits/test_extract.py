"""When `gs.extract` ends a call early, and when it has to run on."""

import pytest
import torch

import graphsurgeon as gs
from tests.oracle import assert_close, kernels_run_by
from tests.zoo import Around


def _again_if(condition):
    """`first` runs a second time, through another variable, if `condition(model, x)`."""

    def body(m, x):
        layer = m.first
        hidden = m.second(layer(x))
        return layer(hidden) if condition(m, x) else hidden

    model = Around(body)
    model.repeats = False
    return model


@pytest.mark.parametrize(
    ("condition", "other"),
    [
        (lambda m, x: m.repeats, torch.ones(3, 4)),
        (lambda m, x: len(x) > 3, torch.ones(5, 4)),
        (lambda m, x: x.sum() < 0, -torch.ones(3, 4)),
        (lambda m, x: len(x[x < 0]) > 0, -torch.ones(3, 4)),
    ],
    ids=["attribute", "shape", "value", "shape from values"],
)
def test_a_second_call_that_earlier_calls_did_not_make_is_seen(condition, other):
    model = _again_if(condition)
    extractor = gs.rewrite(model, gs.extract("first"))
    for _ in range(3):
        assert list(extractor(torch.ones(3, 4))) == ["first"]
    model.repeats = True if other.equal(torch.ones(3, 4)) else model.repeats
    hidden = model.first(other)
    for _ in range(3):
        assert_close(extractor(other), {"first#0": hidden, "first#1": model.first(model.second(hidden))})


def test_calls_like_an_earlier_one_end_at_the_last_site():
    model = _again_if(lambda m, x: m.repeats or torch.arange(len(x)).sum() < 0)
    extractor = gs.rewrite(model, gs.extract("first"))
    for rows in (3, 5):
        for _ in range(2):
            extractor(torch.randn(rows, 4))
        assert kernels_run_by(lambda rows=rows: extractor(torch.randn(rows, 4)))["addmm"] == 1


def test_a_call_that_values_steer_drops_what_follows_its_last_site():
    extractor = gs.rewrite(_again_if(lambda m, x: x.sum() < 0), gs.extract("first"))
    extractor(torch.ones(3, 4))
    assert [kernels_run_by(lambda: extractor(torch.ones(3, 4)))["addmm"] for _ in range(4)] == [1] * 4


def test_a_site_that_names_its_call_ends_any_call():
    extractor = gs.rewrite(_again_if(lambda m, x: x.sum() < 0), gs.extract("first#0"))
    extractor(torch.ones(3, 4))
    assert kernels_run_by(lambda: extractor(-torch.ones(5, 4)))["addmm"] == 1
