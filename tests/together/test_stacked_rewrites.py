"""Rewrites on one another, and under traces, gradients and pictures."""

import copy

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests import zoo
from tests.gradients.loop import assert_like_a_loop
from tests.oracle import assert_close, assert_same_at_every_order


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = (
            base,
            nn.Linear(base.in_features, 2).double(),
            nn.Linear(2, base.out_features).double(),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Scorer(nn.Module):
    def __init__(self, shims=False):
        super().__init__()
        self.encoder, self.head, self.shims = zoo.mlp(4, 4, 4), zoo.mlp(4, 4, 6), shims
        self.double()

    def forward(self, context, query):
        h = self.encoder(context) * self.encoder(context).sin() + query
        if self.shims:
            h = gs.with_backward(gs.graft(h.round(), h), torch.neg)
        return self.head(h)[:, 1]


def _inputs(count=3):
    return tuple(torch.randn(count, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))


def _stacked(model, context):
    lora = gs.rewrite(model, gs.wrap("head.0", LoRA))
    twin = copy.copy(model)
    twin._modules = {**model._modules, "head": nn.Sequential(_lora_in(lora, model.head[0]), *model.head[1:])}
    return {"rewrite": lora, "optimize": gs.optimize(lora), "partial": gs.partial(gs.optimize(lora), context)}, twin


def _lora_in(module, base):
    (found,) = (each for each in module.modules() if isinstance(each, LoRA))
    twin = LoRA(base)
    twin.down, twin.up = found.down, found.up
    return twin


@pytest.mark.parametrize("shims", [False, True])
@pytest.mark.parametrize("kind", ["rewrite", "optimize", "partial"])
def test_stacked_rewrites_can_be_traced_drawn_and_profiled(kind, shims):
    (context, query), other = _inputs(), _inputs()[0]
    modules, twin = _stacked(Scorer(shims), context)
    module, bound = modules[kind], () if kind == "partial" else (context,)
    leaves = [context, query, other, *twin.parameters()]
    for _ in range(2):
        assert_same_at_every_order(module(*bound, query), leaves, twin(context, query), leaves)
    run = gs.trace(module, (*bound, query))
    assert_same_at_every_order(run.rerun({"query": other}).output, leaves, twin(context, other), leaves)
    assert_close(run.sweep([{"query": other}]), twin(context, other))
    assert_close(gs.grad(module, (*bound, query), wrt="query"), torch.autograd.grad(twin(context, query).sum(), query))
    gs.assert_batch_independent(run, "query")
    assert gs.profile(run).total["flops"] > 0
    assert all("<svg" in gs.draw(thing).pipe("svg", encoding="utf-8") for thing in (run, module, run.output))


@pytest.mark.parametrize("kind", ["rewrite", "optimize"])
def test_per_sample_gradients_of_a_lora_model(kind):
    args = tuple(each.detach() for each in _inputs())
    module = _stacked(Scorer().requires_grad_(False), args[0])[0][kind]
    for _ in range(3):
        assert_like_a_loop(module, args)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_site_of_a_wrapped_module_is_its_wrappers_call(hooked):
    model, (context, query) = Scorer(), _inputs()
    if hooked:
        model.head[0].register_forward_hook(lambda module, args, output: 2 * output)
    modules, twin = _stacked(model, context)
    lora, args, leaves = modules["rewrite"], (context, query), [context, query, *twin.parameters()]
    for site in ("head.0", gs.input_of("head.0")):
        edit = gs.insert_after(site, torch.sin)
        expected = gs.rewrite(twin, edit)
        for module in (lora, modules["optimize"]):
            run = gs.trace(module, args)
            assert_close(run[site], gs.trace(twin, args)[site])
            assert_close(run.sweep([{site: torch.sin}])[0], expected(*args))
            assert_same_at_every_order(run.rerun({site: torch.sin}).output, leaves, expected(*args), leaves)
        assert_same_at_every_order(gs.rewrite(lora, edit)(*args), leaves, expected(*args), leaves)
        assert_close(gs.grad(lora, args, wrt=site), gs.grad(twin, args, wrt=site))
    assert list(gs.rewrite(model, gs.wrap("head.0", LoRA), gs.extract("head.0"))(*args)) == ["head.0"]
    with pytest.raises(gs.GraphSurgeonError, match="no site"):
        gs.trace(lora, args)["gs_edits.0.head_0.base"]


def test_a_wrapper_around_a_wrapper_runs_once():
    def plus_one(base):
        return lambda x: 2 * base(x) + 1

    model, x = nn.Sequential(nn.Linear(2, 2)), torch.randn(3, 2)
    twice = gs.rewrite(gs.rewrite(model, gs.wrap("0", plus_one)), gs.wrap("0", plus_one))
    assert_close(twice(x), 4 * model(x) + 3)
    assert_close(gs.trace(twice, x).rerun({"0": torch.sin}).output, (4 * model(x) + 3).sin())


@pytest.mark.parametrize("kind", ["rewrite", "optimize"])
def test_functional_call_on_a_wrapped_model_puts_the_weights_back(kind):
    model, args = Scorer(), _inputs()
    modules, twin = _stacked(model, args[0])
    outer, weights = nn.ModuleDict({"inner": modules[kind]}), list(twin.parameters())
    outer.forward = lambda *args: outer.inner(*args)
    found, expected = (
        torch.func.functional_call(each, {name: 2 * p for name, p in each.named_parameters()}, args)
        for each in (outer, twin)
    )
    assert_close(found, expected)
    assert all(now is then for now, then in zip(twin.parameters(), weights, strict=True))
