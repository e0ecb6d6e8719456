"""Every feature under PyTorch's modes, on unusual tensors, and on a very long call."""

import contextlib

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests import zoo
from tests.features import FEATURES
from tests.models import Tagged
from tests.oracle import assert_close, assert_same_at_every_order


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.tanh else result


SETTINGS = {
    "inference mode": (torch.inference_mode, torch.clone),
    "autocast": (lambda: torch.autocast("cpu", torch.bfloat16), torch.clone),
    "float64": (torch.enable_grad, torch.Tensor.double),
    "an empty batch": (torch.enable_grad, lambda x: x[:0]),
    "a subclass": (torch.enable_grad, lambda x: x.as_subclass(Tagged)),
    "a subclass that redefines an op": (torch.enable_grad, lambda x: x.as_subclass(Doubling)),
    "a profiler": (lambda: torch.profiler.profile(record_shapes=True), torch.clone),
    "a default device": (lambda: torch.device("cpu"), torch.clone),
}


@pytest.mark.parametrize("wrap", [gs.compile, gs.optimize, gs.share, lambda fn: gs.checkpoint(fn, budget="1GB")])
def test_a_profiler_that_holds_tensors_weakly_changes_no_gradient(wrap):
    model, x = zoo.mlp(4, 4, 4).double(), torch.randn(2, 4).double().repeat(4, 1)

    def fn(x):
        h = model(x) * model(x)
        return h, h.sin().unsqueeze_(1).sum(1)

    step, weights = wrap(fn), list(model.parameters())
    for _ in range(3):
        with torch.profiler.profile(record_shapes=True):
            found = step(x)
        assert_same_at_every_order(found, weights, fn(x), weights)
        assert step.gs_report.served_by != "original"


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_is_exact(feature, setting):
    mode, convert = SETTINGS[setting]
    model = zoo.mlp(4, 4, 1).to(convert(torch.ones(1)).dtype)
    falls_back = "subclass" in setting and feature in ("rerun", "partial rerun", "sweep")
    with mode():
        x, y = convert(torch.randn(3, 4)), convert(torch.randn(3, 4))
        if "subclass" in setting and feature == "split":
            with pytest.raises(gs.GraphSurgeonError, match=r"as_subclass\(torch.Tensor\)"):
                FEATURES[feature](model, x, y)
            return
        with pytest.warns(gs.FallbackWarning, match="a tensor subclass") if falls_back else contextlib.nullcontext():
            found = FEATURES[feature](model, x, y)
        tolerance = 2e-2 if setting == "autocast" else 1e-6
        assert_close(found.as_subclass(torch.Tensor), model(y).as_subclass(torch.Tensor), tolerance)


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in ("grad", "per-sample")])
@torch.no_grad()
def test_a_view_from_no_grad_whose_base_was_written(feature):
    """Asking such a view for `is_leaf` or `grad_fn` raises."""

    def written(base):
        view = base.t()
        base.add_(1)
        return view

    class Last(nn.Module):
        def forward(self, h):
            with torch.enable_grad():
                base = h.detach() * scale
            return written(base)

    scale = torch.ones((), requires_grad=True)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Last())
    x, y = (written(torch.randn(4, 3, requires_grad=True)) for _ in range(2))
    assert_close(FEATURES[feature](model, x, y).clone(), model(y).clone(), 1e-6)


def test_nothing_recurses_on_a_long_call():
    def fn(x):
        for _ in range(1500):
            x = x.sin().mul_(1.1)
        return x

    x = torch.randn(2, 2, requires_grad=True)
    run = gs.trace(fn, x)
    assert_close(
        [run.rerun({0: x + 1}).output, *run.sweep([{0: x + 1}]), gs.optimize(fn)(x + 1)], [fn(x + 1)] * 3, 1e-5
    )
    assert gs.dependencies(run, (0, 1))[0].index_list == [(0, 1)]
    assert gs.draw(run).source and gs.draw(run.output).source
