"""Every rewrite, on every awkward model, against eager PyTorch. A fallback fails these tests."""

import copy

import pytest
import torch

import graphsurgeon as gs
from tests.on_zoo import (
    assert_twins_agree,
    called_modules,
    flip_mode,
    new_attribute,
    new_hook,
    other_batch_size,
    other_input,
)
from tests.oracle import assert_close, ran_a_graph, tensors_in
from tests.zoo import IN_PARTS, build, every_case, random_state


def optimized(case, twin, name):
    def twice(fn):  # Something to share, so that the generated graph runs.
        return lambda first, *rest, **kwargs: (first.sin(), fn(first, *rest, **kwargs), first.sin())

    case.fn, twin.fn = gs.optimize(twice(case.fn)), twice(twin.fn)


def bound(case, twin, name):
    def with_context(fn):
        return lambda context, *args, **kwargs: (context.exp(), fn(*args, **kwargs))

    inner = with_context(twin.fn)
    case.fn, twin.fn = gs.partial(with_context(case.fn), torch.ones(2)), lambda *a, **k: inner(torch.ones(2), *a, **k)


def edited(case, twin, name):
    paths = called_modules(name, most=3)
    if name.endswith("fast_path") or not paths:
        pytest.skip("no child module is called")
    case.fn = gs.rewrite(case.fn, gs.insert_after([case.model.get_submodule(p) for p in paths], lambda h: h * 1.5))
    for path in paths:
        twin.model.get_submodule(path).register_forward_hook(lambda _, __, h: h * 1.5)


def halved(case, twin, name):
    paths = called_modules(name, most=3)
    if name.endswith(("fast_path", "cached")) or not paths:
        pytest.skip("no child module is called, or the call fills its arguments")
    with case.mode():
        front, back = gs.split(case.fn, case.args, case.kwargs, at=case.model.get_submodule(paths[len(paths) // 2]))
    case.fn = lambda *args, **kwargs: back(front(*args, **kwargs))


FIXED_BATCH = ("dropout", "writes_through_views", "chosen_attention_backend")


@pytest.mark.parametrize(
    "rewrite", [optimized, *(pytest.param(each, marks=pytest.mark.search) for each in (bound, edited, halved))]
)
@every_case
def test_a_rewrite_follows_its_twin_through_changes(name, rewrite):
    case, twin = build(name), build(name)
    rewrite(case, twin, name)
    events = [lambda case: None, other_input, flip_mode, new_attribute, new_hook, other_batch_size]
    if name in FIXED_BATCH or name.endswith("cached"):
        events.pop()
    if name == "transformer_encoder":  # In eval mode its attention kernel has no second derivative.
        case.order = 1
    if name.startswith("resnet"):
        events = events[1:3]
    if name.endswith("padded"):  # A large call traces a new shape once that has come back.
        events.append(events[0])
    fresh = copy.deepcopy((case.args[1:], case.kwargs)) if name.endswith("cached") else None
    for event in events:
        for each in (case, twin):
            if fresh is not None:
                rest, each.kwargs = copy.deepcopy(fresh)
                each.args = (each.args[0], *rest)
            event(each)
        found, state = case.call(), random_state()
        expected = twin.call()
        assert torch.equal(state, random_state())
        assert_close(*([list(c.model.buffers()), tensors_in((c.args, c.kwargs))] for c in (case, twin)), case.tolerance)
        assert_twins_agree(found, case, expected, twin)
        if rewrite in (optimized, bound) and name not in IN_PARTS:
            assert ran_a_graph(case.fn) or (event is other_batch_size and name.endswith("padded"))
