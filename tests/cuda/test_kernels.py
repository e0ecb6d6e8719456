"""The kernels that CUDA chooses, run by stand-ins or on fake tensors, so that these tests need no GPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import graphsurgeon as gs
from graphsurgeon._base._torch.backends import backend_flags
from graphsurgeon._base.equality import rounding_of
from graphsurgeon._graphs.elements.analysis import Analysis, rule_for
from graphsurgeon._graphs.elements.rules.table import dense
from graphsurgeon._graphs.kernels.cost import Cost, count_flops
from graphsurgeon._graphs.kernels.facts import FACTS, decomposes
from graphsurgeon._graphs.kernels.lowering import Lowering
from tests.compile.twins import assert_same_step, flops_of
from tests.cuda.stand_ins import FlatRNN, cuda_kernels
from tests.elements.perturbation import check
from tests.oracle import assert_close, assert_same_at_every_order, kernels_run_by

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _kernels():
    with cuda_kernels():
        yield


def test_an_rnn_on_flat_weights_is_rerun_and_spliced():
    net, (x, other) = FlatRNN(), (torch.randn(5, 2, 4, requires_grad=True) for _ in "ab")
    run, weights, equal = gs.trace(net, x), list(net.parameters()), x.detach().requires_grad_()
    for new in (other, equal):
        assert_same_at_every_order(run.rerun({0: new}).output, [new, *weights], net(new), [new, *weights], 1, 1e-5)
    assert kernels_run_by(lambda: run.rerun({0: equal}))["_cudnn_rnn"] == 0
    assert flops_of(lambda: net(x).sum().backward()) == 3 * run.report.flops == 3 * 2 * 10 * 21


@pytest.mark.parametrize("rewrite", [gs.optimize, gs.compile])
def test_an_rnn_on_flat_weights_is_merged_and_follows_its_training(rewrite):
    net, x = FlatRNN(), torch.randn(5, 2, 4)

    def twice(x):
        return net(x).sum() + net(x).square().sum()

    fast = rewrite(twice)
    for _ in range(3):
        assert_same_step(fast, twice, (x,), list(net.parameters()), 1e-5)
        net.w_hh.detach().mul_(0.9)
    assert kernels_run_by(lambda: fast(x))["_cudnn_rnn"] == 1


def test_an_rnns_own_dropout_is_random_although_the_generator_stands_still():
    net, x = FlatRNN(dropout=0.5), torch.randn(9, 2, 4)
    for rewrite in (gs.optimize, gs.compile):
        fast = rewrite(lambda x: (net(x), net(x), x.exp() + x.exp()))
        assert not any(torch.equal(*fast(x)[:2]) for _ in range(2)) and fast.gs_report.changed
    with pytest.warns(gs.FallbackWarning, match="dropout inside cuDNN"):
        gs.trace(net, x).rerun({0: -x})


ATTENTIONS = {
    "flash": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
    "efficient": lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True)[0],
    "cudnn": lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0],
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_with_grouped_queries_and_more_keys_than_queries(name):
    inputs = [torch.randn(1, heads, length, 2, dtype=torch.float64) for heads, length in ((2, 2), (1, 4), (1, 4))]
    assert check(ATTENTIONS[name], inputs)[1]
    run = gs.trace(ATTENTIONS[name], tuple(inputs))
    assert run.report.flops == 2 * 2 * 2 * 4 * (2 + 2)
    changes = [{i: x.index_fill(2, torch.tensor(t), 0.5)} for i, x in enumerate(inputs) for t in (0, -1)]
    swept = run.sweep(changes)
    assert_close(swept, [run.rerun(change, partial=False).output for change in changes])
    assert not swept.reruns


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_boolean_mask_as_cudnn_gets_it(dtype):
    def attend(x):
        bias = torch.where(torch.ones(3, 3).tril() > 0, 0.0, -65504.0).to(dtype)
        return aten._scaled_dot_product_cudnn_attention(x, x, x, bias[None, None], False)[0]

    gs.assert_causal(gs.trace(attend, torch.randn(1, 1, 3, 2, dtype=dtype)), dim=2)


def test_an_op_may_be_a_composite_on_one_device_alone(monkeypatch):
    facts = FACTS.of(aten._fused_rms_norm.default)
    monkeypatch.setattr(facts, "kernels_on", facts.kernels_on | {"cuda"})  # A CPU build registers no CUDA kernel.
    with FakeTensorMode():
        on_gpu = torch.empty(2, device="cuda")
    assert facts.composite and decomposes(facts, [torch.ones(2)]) and not decomposes(facts, [on_gpu])


def test_tolerances_follow_the_precision_flags():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    assert rounding_of(torch.device("cuda"), backend_flags(), ["conv"]) is torch.float16
    assert rounding_of(torch.device("cuda"), backend_flags(), ["matmul"]) is None
    with pytest.raises(gs.GraphSurgeonError, match="not equal"):
        gs.trace(layer, x).rerun({0: x * 1.001}, assume_equal=["output"])
    torch.set_float32_matmul_precision("medium")
    try:
        assert gs.trace(layer, x).rerun({0: x * 1.001}, assume_equal=["output"]).report.fallback is None
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "place", [(torch.cuda, "synchronize"), (torch.cuda.CUDAGraph, "replay")], ids=["wait", "graph"]
)
def test_what_passes_by_the_dispatcher_is_never_skipped(place, monkeypatch):
    calls = []
    monkeypatch.setattr(*place, lambda: calls.append(1))

    def fn(x):
        getattr(*place)()
        return x.exp() + x.exp()

    run, fast = gs.trace(fn, torch.ones(2)), gs.optimize(fn)
    with pytest.warns(gs.FallbackWarning, match=f"`{place[1]}`, which passes by the dispatcher"):
        run.rerun({0: torch.zeros(2)}), fast(torch.ones(2)), fast(torch.ones(2))
    assert len(calls) == 4


def test_experts_in_one_kernel_count_as_in_a_loop():
    sizes = torch.Size((12, 16)), torch.Size((3, 16, 8))
    assert count_flops([Cost(aten._grouped_mm, sizes, {}, torch.Size((12, 8)))]) == 2 * 12 * 16 * 8


def test_resizing_in_place_reaches_every_name():
    def fn(x):
        h = nn.Identity()(g := x * 2)
        g.resize_as_(x.view(2, 2))
        return h.shape, h + 1

    assert gs.trace(fn, torch.ones(4)).output[0] == (2, 2)


def _on_meta(*shapes):
    return [torch.empty(shape, device="meta") for shape in shapes]


def _attention_backward(name):
    def call():
        q, k, v = (each.requires_grad_() for each in _on_meta((2, 4, 8, 8), (2, 4, 8, 8), (2, 4, 8, 8)))
        ATTENTIONS[name](q, k, v).sum().backward()

    return call


KERNELS = {
    **{f"{name} attention": _attention_backward(name) for name in ATTENTIONS},
    "dropout": lambda: aten.native_dropout(_on_meta((2, 3))[0].requires_grad_(), 0.5, True)[0].sum().backward(),
    "rms norm": lambda: aten._fused_rms_norm_backward(*_on_meta((2, 3), (2, 3)), [3], *_on_meta((2, 1), 3), [True] * 2),
    "batch norm": lambda: aten.cudnn_batch_norm_backward(*_on_meta((2, 3), (2, 3), 3, 3, 3, 3, 3), 0.1, *_on_meta(0)),
    "lstm cell": lambda: aten._thnn_fused_lstm_cell_backward_impl(*_on_meta(*[(2, 3)] * 4, (2, 12)), True),
    "rnn": lambda: FlatRNN()(torch.randn(5, 2, 4, requires_grad=True)).sum().backward(),
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_has_a_rule_that_keeps_samples_or_channels_apart(name):
    with Lowering() as lowering:
        KERNELS[name]()
    steps = [step for step in lowering.graph.steps if step.facts and step.inputs and step.name != "set"]
    assert [step.name for step in steps if rule_for(step) is dense] == []
    step = next(step for step in steps if "backward" in step.name)
    source, axis = step.inputs[0], 1 if name in ("batch norm", "rnn") else 0
    seed = np.zeros((1, *source.shape), bool)
    seed.swapaxes(1, axis + 1)[0, 0] = True
    masks = {source: seed}
    Analysis(lowering.graph, [value for each in steps for value in each.inputs]).spread(step, masks)
    assert masks[step.out].any() and not masks[step.out].swapaxes(1, axis + 1)[0, 1:].any()
    assert masks[step.out].shape[axis + 1] > 1
