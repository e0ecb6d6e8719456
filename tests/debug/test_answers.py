"""Planted faults, and the op and line that each answer has to name."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.on_zoo import state_of, traced
from tests.oracle import assert_close
from tests.zoo import build, every_case


def overwritten(x):
    h = x * 1
    h[:2].log_()
    return h.sum()


def slope_of_root(x):
    return torch.autograd.grad(x.abs().sqrt().sum(), x, create_graph=True)[0].sum()


NONFINITE = {
    "log": (lambda x: (x * 2).log().sum(), "log", "forward", "nan", [-2]),
    "overflow": (lambda x: ((e := (x * 100).exp()) / e.sum()).sum(), "exp", "forward", "inf", [400]),
    "a masked row": (lambda x: x.masked_fill(x < 9, -math.inf).softmax(0), "softmax", "forward", "nan", [-math.inf]),
    "a view": (overwritten, "log_", "forward", "nan", [-1]),
    "the where trap": (lambda x: torch.where(x > 0, x.sqrt(), 0).sum(), "sqrt", "backward", "nan", [-1]),
    "a masked NaN first": (lambda x: x.detach().log().nan_to_num().sum() + (1 / x).sum(), "div", "forward", "inf", [0]),
    "a slope": (lambda x: (x + 1).sqrt().sum(), "sqrt", "backward", "inf", [0]),
    "an inner gradient": (slope_of_root, "sqrt", "inner gradient", "inf", [0]),
}


@pytest.mark.parametrize("name", NONFINITE)
def test_the_op_that_makes_it_is_named(name, device):
    fn, op, *expected = NONFINITE[name]
    x = torch.tensor([-1.0, 0, 4], device=device, requires_grad=True)
    found = gs.find_nonfinite(run := gs.trace(fn, x))
    assert op in found.op and [found.phase, found.kind, found.inputs] == expected
    assert found.source.file == __file__ and x.grad is None and run[found.site].ndim == 1
    assert ("torch.where(ok, x, 1)" in str(found)) == (name == "the where trap")


def test_masks_are_harmless_and_bad_weights_are_named():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8), torch.randn(3, 1, 4)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert not gs.find_nonfinite(gs.trace(layer, (x, mask)))
    assert not gs.find_nonfinite(gs.trace(lambda x: x.masked_fill(x > 0, -math.inf), x))
    layer.linear2.bias.detach()[1] = math.nan
    assert "`linear2.bias`" in gs.find_nonfinite(gs.trace(layer, (x, mask)))._repr_html_()


def filled(h):
    out = torch.zeros(3)
    out[:] = h.detach()
    return out


CUTS = {
    "detach": (lambda h: h.detach().exp(), "detach", "detach"),
    "data": (lambda h: h.data * 2, "detach", "data"),
    "in place": (lambda h: h.exp().detach_() * 2, "detach", "detach_"),
    "through a write": (filled, "detach", "detach"),
    "no_grad": (torch.no_grad()(lambda h: h.exp()), "no_grad", "exp"),
    "item": (lambda h: torch.tensor(h.sum().item()), "item", "item"),
    "numpy": (lambda h: torch.from_numpy(h.detach().numpy() * 2), "item", "numpy"),
    "cast": (lambda h: h.long().float(), "integer", "long"),
    "rebuilt": (lambda h: torch.tensor(h) * 2, "rebuilt", "tensor"),
    "unused": (lambda h: (h.sin().cos(), torch.ones_like(h))[1], "unused", "cos"),
    "dead": (lambda h: F.relu(h - 9).exp(), "zero", "relu"),
    "dead in place": (lambda h: h.sub(9).relu_() + 1, "zero", "relu_"),
    "round": (lambda h: h.round(), "zero", "round"),
    "alive": (lambda h: h.softmax(0) + h.detach(), None, None),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("by_site", [False, True])
@pytest.mark.parametrize("name", CUTS)
def test_the_op_that_cuts_a_gradient_is_named(name, by_site):
    (body, kind, op), layer, other = CUTS[name], nn.Linear(2, 3), nn.Parameter(torch.ones(()))
    found = gs.why_no_grad(lambda x: body(layer(x)) * other, torch.ones(2), wrt=layer if by_site else layer.weight)
    assert (found.kind, found.op) == (kind, op) and layer.weight.grad is None
    assert kind is None or found.source.file == __file__


def test_a_tensor_that_is_frozen_or_never_used():
    layer, x = nn.Linear(2, 3), torch.ones(2)
    assert gs.why_no_grad(layer, x, wrt=0).kind == "frozen"
    assert gs.why_no_grad(layer, x, wrt=layer.weight.clone()).kind == "unused"


def _net():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())


def test_runs_are_aligned_across_modes_dtypes_and_edits():
    net, x = _net().eval(), torch.randn(5, 4)
    run = gs.trace(net, x)
    assert gs.compare(run, gs.trace(net, x)).first is None
    assert gs.compare(run, gs.trace(copy.deepcopy(net).train(), x)).first.site == "3"
    edit = gs.replace("1", nn.GELU())
    for edited in (gs.rewrite(net, edit), gs.apply(copy.deepcopy(net), edit)):
        assert gs.compare(run, gs.trace(edited, x)).first.site == "1"
    with torch.autocast("cpu", torch.bfloat16):
        low = gs.trace(net, x)
    found, (a, b) = gs.compare(run, low), (run.output.detach(), low.output.detach().float())
    assert found.first.site == "0" and "first differ at 0" in str(found)
    assert found["output"] == pytest.approx(float((a - b).norm() / max(a.norm(), b.norm())), rel=1e-4)


@every_case
def test_every_listed_site_can_be_read_and_asking_leaves_no_mark(name):
    case = build(name)
    run = traced(case)
    before, rows = state_of(case), run.sites()
    for row in rows[:: 1 + len(rows) // 25]:
        value = run[row.site]
        assert (None if value.is_nested else value.shape, value.dtype) == (row.shape, row.dtype)
    assert not gs.find_nonfinite(run)
    fresh = build(name)
    state = state_of(fresh)
    with fresh.mode():
        gs.why_no_grad(fresh.fn, fresh.args, fresh.kwargs, wrt=next(fresh.model.parameters()))
    assert_close(list(fresh.model.buffers()), state[: len(list(fresh.model.buffers()))], 0)
    assert_close([state_of(case)[:-1], state_of(fresh)[-1]], [before[:-1], state[-1]], 0)
    assert all(parameter.grad is None for parameter in (*case.model.parameters(), *fresh.model.parameters()))


def test_a_listed_site_works_in_reruns_gradients_and_edits():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = nn.Linear(2, 2)

        def forward(self, x):
            return (x + self.shared(self.shared(x).sin()) + 1).sin()

    net, x = nn.Sequential(Block(), Block()), torch.randn(2)
    run = gs.trace(net, x)
    assert list(run.values("*.shared")) == ["0.shared#0", "0.shared#1", "1.shared#0", "1.shared#1"]
    assert list(run.values(gs.input_of("1"))) == [gs.input_of("1")] and "gs.op('add', within='0', call=1)" in str(
        run.sites()
    )
    for site, *_ in run.sites():
        expected, edit = run.rerun({site: torch.neg}).output, gs.insert_after(site, torch.neg)
        assert_close([gs.rewrite(net, edit)(x), gs.apply(copy.deepcopy(net), edit)(x)], [expected] * 2, 1e-6)
        assert gs.grad(net, x, wrt=site).shape == (2,)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_is_never_called_unused():
    layer = nn.Linear(2, 2)

    def loss(x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True).sum()

    assert "use_reentrant=False" in str(gs.why_no_grad(loss, torch.ones(2), wrt=layer.weight))
    with pytest.raises(gs.GraphSurgeonError, match="use_reentrant=False"):
        gs.why_no_grad(loss, torch.ones(2, requires_grad=True), wrt=layer.weight)


def test_a_nan_in_the_padding_is_blamed_on_the_input():
    layer, x = nn.Linear(2, 2), torch.tensor([[1, 2], [3, math.nan]])
    found = gs.find_nonfinite(gs.trace(lambda x: layer(x)[0].sum(), x))
    assert "the input `x`" in found.reason and "[1, 1]" in str(found)


def test_a_comparison_colours_the_picture_and_the_page(tmp_path):
    net, x = _net(), torch.randn(5, 4)
    run = gs.trace(net.eval(), x)
    errors = gs.compare(run, gs.trace(copy.deepcopy(net).train(), x))
    assert "relative error" in gs.draw(run, tmp_path / "page.html", color_by=errors).source
    assert "relative error" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("rows", [4, 2], ids=["in the result", "only in a gradient"])
def test_a_fully_masked_query_is_traced_to_the_softmax_inside_attention(rows):
    layer, mask = nn.MultiheadAttention(8, 2), torch.arange(4)[:, None].expand(4, 4) == 2
    found = gs.find_nonfinite(gs.trace(lambda x: layer(x, x, x, attn_mask=mask)[0][:rows].sum(), torch.randn(4, 2, 8)))
    assert (found.op, found.phase) == ("softmax", "forward")
    assert "inside `multi_head_attention_forward`" in found.reason and found.notes["Row"].startswith("[0, 2, :]")


def test_a_weight_is_asked_about_by_its_name():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].register_forward_hook(lambda module, args, output: output.detach())
    assert gs.why_no_grad(model, torch.ones(2), wrt="0.weight").kind == "detach"
    assert not gs.why_no_grad(model, torch.ones(2), wrt="1.weight")
    model[1].spare = nn.Parameter(torch.ones(1))
    assert gs.why_no_grad(model, torch.ones(2), wrt="1.spare").kind == "unused"


def test_wrt_takes_the_same_things_as_that_of_grad():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2, requires_grad=True)
    for wrt in (lambda: [x, "1.bias"], lambda: ("0", model[1].weight), model.parameters):
        assert len(gs.grad(model, x, wrt=wrt())) == len(list(wrt()))
        assert not gs.why_no_grad(model, x, wrt=wrt())
    model[1].spare = nn.Parameter(torch.ones(1))
    assert not gs.why_no_grad(model, x, wrt=["1.spare", "1.bias"])
    with pytest.raises(gs.GraphSurgeonError, match="not a site"):
        gs.why_no_grad(model, x, wrt=[])


@pytest.mark.parametrize(("rtol", "atol"), [(0, 0), (1e-2, 0), (0, 1e-2), (0.09, 0), (0.11, 0), (0.05, 0.06), (0, 0.2)])
def test_tolerances_are_for_each_element_as_in_allclose(rtol, atol):
    x = torch.ones(10_000)
    y = x.index_fill(0, torch.tensor(7), 1.1)
    found = gs.compare(gs.trace(torch.clone, x), gs.trace(torch.clone, y), rtol=rtol, atol=atol)
    assert (found.first is None) == torch.allclose(y, x, rtol, atol)


@pytest.mark.parametrize(
    ("a", "b", "agree"),
    [
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), False),
        (torch.tensor([1, 0]), torch.tensor([True, False]), True),
        (torch.tensor([1, 2]), torch.tensor([1, 2.00001]), True),
        (torch.tensor([math.nan, -math.inf, 1]), torch.tensor([math.nan, -math.inf, 1]), True),
        (torch.tensor([-3e38, 1]), torch.tensor([-3e38, 2]), False),
        (torch.tensor([1.0, 1]), torch.tensor([math.inf, 1]), False),
        (torch.tensor([1j]), torch.tensor([1.1j]), False),
        (torch.eye(2).to_sparse(), torch.eye(2), True),
        (torch.ones(0), torch.ones(0), True),
    ],
)
def test_compare_takes_any_kind_of_tensor(a, b, agree):
    assert (gs.compare(gs.trace(torch.clone, a), gs.trace(torch.clone, b)).first is None) == agree


def test_compare_takes_an_absolute_tolerance():
    run, other = (gs.trace(torch.sin, torch.full((3,), value)) for value in (1e-6, 2e-6))
    assert gs.compare(run, other, atol=1e-7).first is not None
    assert gs.compare(run, other, atol=1e-5).first is None
    with pytest.raises(gs.GraphSurgeonError, match="atol"):
        gs.compare(run, other, atol=-1)
