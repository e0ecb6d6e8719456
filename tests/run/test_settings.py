"""A run goes stale when the Python state of its modules changes."""

import types

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close


class Net(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(), nn.Linear(4, 4))
        self.unused, self.mask = nn.Dropout(0.25), torch.ones(4)
        self.config, self.gains = types.SimpleNamespace(shift=1.0), [1.0, 2.0]
        self.calls, self.log, self.stats = 0, [], {"calls": 0}
        self.handle = self.body[2].register_forward_hook(lambda _, __, h: h * 2)

    def forward(self, x):
        self.calls += 1
        self.stats["calls"] += 1
        self.log.append(self.calls)
        self.last = self.body(x)
        return (self.last * self.mask * self.unused.p * self.gains[1] + self.config.shift) ** self.power


def _set(path, value):
    def event(model):
        *owners, name = path.split(".")
        for owner in owners:
            model = getattr(model, owner)
        setattr(model, name, value)

    return event


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (nn.Module.eval, "`training` was changed from True to False"),
        (lambda model: model.body[1].eval(), "`body.1.training` was changed"),
        (_set("body.1.p", 0.1), r"`body.1.p` was changed from 0.5 to 0.1"),
        (_set("body.1.p", torch.ones(3)), r"`body.1.p` was replaced"),
        (_set("unused.p", 0.1), "`unused.p` was changed"),
        (_set("body.0.in_features", 4.0), "`body.0.in_features` was changed from 4 to 4.0"),
        (lambda model: model.gains.__setitem__(1, 2), "`gains` was changed"),
        (_set("power", 2), "`power` was added"),
        (_set("mask", torch.zeros(4)), "`mask` was replaced"),
        (_set("config.shift", 2.0), "`config.shift` was changed"),
        (lambda model: model.gains.reverse(), "`gains` was changed"),
        (lambda model: delattr(model, "gains"), "`gains` was deleted"),
        (_set("body.0.bias", nn.Parameter(torch.ones(4))), "`body.0.bias` was replaced"),
        (_set("body.1", nn.Identity()), "`body.1` was replaced"),
        (lambda model: model.body.append(nn.ReLU()), "`body.3` was"),
        (lambda model: model.body[0].register_forward_hook(print), "`body.0` was given other hooks"),
        (lambda model: model.body[0].register_full_backward_pre_hook(print), "`body.0` was given other hooks"),
        (lambda model: model.register_forward_pre_hook(print), "the traced call was given other hooks"),
        (lambda model: model.handle.remove(), "`body.2` was given other hooks"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.body[0]), "`body.0.*` was"),
        (lambda model: model.body[2].bias.requires_grad_(False), "`body.2.bias` was frozen"),
    ],
)
def test_a_change_after_the_trace_is_named(event, message):
    run = gs.trace(model := Net(), torch.randn(2, 4))
    child = run.rerun({"body.0": torch.sin})
    event(model)
    for use in (run.rerun, child.rerun, lambda change: run.sweep([change])):
        with pytest.raises(gs.GraphSurgeonError, match=f"stale: {message}"):
            use({})


def test_a_global_hook_makes_a_run_stale():
    run = gs.trace(Net(), torch.randn(2, 4))
    with nn.modules.module.register_module_forward_hook(print), pytest.raises(gs.GraphSurgeonError, match="global"):
        run.rerun({})


def test_what_the_call_assigns_or_what_is_put_back_makes_nothing_stale():
    model, (x, y) = Net().eval(), torch.randn(2, 2, 4)
    run = gs.trace(model, x)
    model.train()(y), model.eval()
    model.unused.p = float("0.25")
    model.body.register_forward_hook(print).remove()
    assert_close(run.rerun({"x": y}).output, model(y))


def test_a_module_that_took_no_part_may_change():
    both, (x, y) = nn.ModuleDict({"used": nn.Linear(4, 4), "other": nn.Dropout()}), torch.randn(2, 2, 4)
    run = gs.trace(lambda x: both["used"](x), x)
    both["other"].eval()
    both["other"] = nn.ReLU()
    assert_close(run.rerun({"x": y}).output, both["used"](y))
    both["used"] = nn.ReLU()
    with pytest.raises(gs.GraphSurgeonError, match=r"`both.used` was replaced"):
        run.rerun({})
