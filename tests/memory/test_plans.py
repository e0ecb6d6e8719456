"""One survey for all sizes, what a plan is priced by, and what else a budget has to count."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from graphsurgeon._base.clock import Clock
from graphsurgeon._show.measure.benchmark import _peak_bytes
from graphsurgeon._train.memory import backward_log, budgets, timing
from graphsurgeon._train.memory.simulator import Simulator
from graphsurgeon._train.memory.survey import Survey
from tests.memory.test_budget import peak, perceptron
from tests.oracle import assert_close, kernels_run_by


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.fixture
def surveys(monkeypatch):
    return counted(monkeypatch, Survey, "finish")


class Attention(nn.Module):
    """Its scores grow with the square of the length."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        query, key, value = self.mix(self.norm(x)).chunk(3, -1)
        return x + self.out(nn.functional.dropout((query @ key.mT).softmax(-1), 0.1) @ value)


def transformer(layers=6):
    net = nn.Sequential(*(Attention() for _ in range(layers)))
    return net, lambda x: net(x)[:, 1:].square().mean()


def gradients(fn, net, x):
    torch.manual_seed(0)
    return torch.autograd.grad(fn(x), list(net.parameters()))


@pytest.mark.parametrize("budget", [0.5, 3_000_000])
def test_one_survey_serves_every_length_and_batch_size(budget, surveys):
    net, loss = transformer()
    small, work = gs.checkpoint(loss, budget=budget), {}
    for shape in [(4, 48), (4, 64), (4, 100), (4, 24), (2, 70), (6, 80), (3, 120)]:
        x = torch.randn(*shape, 16)
        plain = peak(loss, net, x)
        assert peak(small, net, x) <= (budget * plain if budget < 1 else budget)
        assert small.gs_report.plain_bytes == pytest.approx(plain, rel=0.06)
        assert_close(gradients(small, net, x), gradients(loss, net, x), 0)
        work[shape] = len(small.gs_report.recomputed)
    assert len(surveys) == 1
    assert budget < 1 or work[4, 24] == 0 < work[3, 120]


def test_a_new_length_between_known_ones_runs_no_extra_forward():
    net, loss = transformer()
    small = gs.checkpoint(loss, budget=0.5)
    first, _, new = [kernels_run_by(lambda n=n: small(torch.randn(4, n, 16)))["addmm"] for n in (48, 96, 72)]
    assert first > new == 2 * len(net)


def test_sizes_that_no_argument_shows_are_noticed_in_time(surveys):
    (net, loss), times = transformer(), [1]
    small, x = gs.checkpoint(lambda x: loss(x.repeat(1, times[0], 1)), budget="3MB"), torch.randn(4, 48, 16)
    for times[0] in (1, 2, 2):
        assert peak(small, net, x) <= 3e6
    assert len(surveys) == 1 and peak(loss, net, x.repeat(1, 2, 1)) > 3e6


def test_a_larger_call_that_cannot_fit_is_refused_and_taken_back():
    loss, norm = transformer(2)[1], nn.BatchNorm1d(16)
    small = gs.checkpoint(lambda x: loss(norm(x.mT).mT), budget="2MB")
    small(torch.randn(4, 32, 16)).backward()
    x = torch.randn(4, 200, 16)
    state = copy.deepcopy(norm.state_dict()), torch.get_rng_state()
    with pytest.raises(gs.GraphSurgeonError, match="cannot stay within"):
        small(x)
    assert_close((norm.state_dict(), torch.get_rng_state()), state, 0)


def test_one_survey_serves_a_head_in_pieces_at_every_length(surveys):
    net = nn.Sequential(transformer(2)[0], nn.Linear(16, 4000))

    def loss(x):
        return nn.functional.cross_entropy(net(x).flatten(0, 1), torch.arange(x.shape[0] * x.shape[1]))

    small = gs.checkpoint(loss, budget="6MB")
    for length in (80, 100, 120, 20, 150):
        x = torch.randn(4, length, 16)
        assert peak(small, net, x) <= 6e6 and small.gs_report.heads
    assert len(surveys) == 1 and small.gs_report.plain_bytes == pytest.approx(peak(loss, net, x), rel=0.15)


def test_depth_adds_no_trials(monkeypatch):
    trials = counted(monkeypatch, Simulator, "run")
    gs.checkpoint(transformer(24)[1], budget=0.4)(torch.randn(4, 48, 16))
    assert len(trials) < 36


def test_fresh_inputs_and_gradients_that_come_and_go_need_one_survey(surveys):
    net, loss, x = perceptron()
    small = gs.checkpoint(loss, budget=0.5)
    for set_to_none in (False, False, True, False):
        small(x.clone().requires_grad_()).backward()
        net.zero_grad(set_to_none=set_to_none)
    assert len(surveys) == 1


@pytest.mark.parametrize(("slow", "quick"), [("sin", "cos"), ("cos", "sin")])
def test_the_kernels_that_were_measured_to_be_quick_are_the_ones_repeated(slow, quick, monkeypatch):
    def seconds(work, clock):
        return 1e-2 if kernels_run_by(work)[slow] else 1e-4

    monkeypatch.setattr(backward_log, "measured_seconds", timing.measured_seconds)
    monkeypatch.setattr(timing, "_measured", {})
    monkeypatch.setattr(timing, "_seconds_of", seconds)

    def chain(x):
        for _ in range(10):
            x = x.sin()
            x = x.cos()
        return x.sum()

    loss = gs.checkpoint(chain, budget=0.75)(x := torch.rand(100_000, requires_grad=True))
    repeated, plain = kernels_run_by(loss.backward), kernels_run_by(chain(x).backward)
    assert repeated[slow] == plain[slow] and repeated[quick] > plain[quick]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_masks_are_kept_as_bits_and_never_drawn_again(dtype):
    def chain(x):
        for _ in range(16):
            x = nn.functional.dropout(x.mT, 0.1)
        return x.sum()

    small, x = gs.checkpoint(chain, budget=0.5), torch.randn(200, 100, dtype=dtype, requires_grad=True)
    for _ in range(2):
        losses = [(torch.manual_seed(0), fn(x))[1] for fn in (small, chain)]
        assert not kernels_run_by(lambda loss=losses[0]: loss.backward(retain_graph=True))["bernoulli_"]
        assert_close(*(torch.autograd.grad(loss, x) for loss in losses), 0)
    assert small.gs_report.recomputed


def test_casts_of_frozen_weights_can_be_dropped():
    net = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(12))).requires_grad_(False)
    loss, x = torch.autocast("cpu")(lambda x: net(x).sum()), torch.randn(8, 256, requires_grad=True)
    small = gs.checkpoint(loss, budget=0.5)
    assert max(peak(small, net, x) for _ in range(2)) <= 0.5 * peak(loss, net, x)
    result = small(x)
    for layer in net:
        layer.weight.mul_(2)
    with pytest.raises(gs.GraphSurgeonError, match="modified by an inplace operation"):
        result.backward()


class Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.log.append(torch.ones(500_000).sum())
        return grad, None


def test_the_scratch_of_a_custom_backward_is_counted_and_its_code_runs_once():
    (net, _, x), log = perceptron(), []

    def loss(x):
        return Hungry.apply(net(x), log).square().mean()

    small = gs.checkpoint(loss, budget="3.6MB")
    assert max(peak(small, net, x) for _ in range(3)) <= 3.6e6 < peak(loss, net, x)
    assert len(log) == 4 and small.gs_report.peak_bytes > 3e6
    with pytest.raises(gs.GraphSurgeonError, match=r"lowest peak is 2\.\d+ MB.*the backward of `Hungry`"):
        gs.checkpoint(loss, budget="1.8MB")(x).backward()


@pytest.mark.parametrize("keeps", [False, True])
def test_results_beside_the_loss_count_if_the_caller_keeps_them(keeps):
    net, _, x = perceptron()

    def both(x):
        return (h := net(x)).square().mean(), h.repeat(1, 4)

    def step(fn):
        net.zero_grad()
        return _peak_bytes(lambda: (kept := fn(x)[: 1 + keeps], kept[0].backward()), Clock(x.device))

    small = gs.checkpoint(both, budget="1.9MB")
    assert max(step(small) for _ in range(2)) <= 1.9e6
    assert small.gs_report.peak_bytes == pytest.approx(step(small), rel=0.02)


def test_a_missed_budget_buys_no_last_bytes_with_much_work():
    net, _, x = perceptron()

    def loss(x):
        return net(x).repeat(1, 300).logsumexp(-1).mean()

    with pytest.warns(gs.FallbackWarning, match="cannot stay within"):
        (small := gs.checkpoint(loss, budget=0.5, strict=False))(x)
    assert small.gs_report.extra_flops < 0.1


def test_the_models_own_checkpoints_are_taken_over():
    (net, plain, x), calls = perceptron(), []
    net[0].register_forward_hook(lambda *_: calls.append(1))

    def loss(x):
        return checkpoint(net[5:], checkpoint(net[:5], x, use_reentrant=False), use_reentrant=False).square().mean()

    small = gs.checkpoint(loss, budget=0.35)
    assert max(peak(small, net, x) for _ in range(2)) <= 0.35 * peak(plain, net, x) and len(calls) == 3
    assert_close(gradients(small, net, x), gradients(loss, net, x), 0)
    assert len(calls) == 6  # Outside the call they work as before.


def test_auto_takes_what_is_free_less_the_optimizers_state(monkeypatch):
    net, loss, x = perceptron()
    roomy = gs.checkpoint(loss, budget="auto")
    work = [kernels_run_by(lambda fn=fn: peak(fn, net, x)) for fn in (roomy, roomy, loss)]
    assert work[1] == work[2] and not roomy.gs_report.recomputed
    monkeypatch.setattr(budgets, "free_bytes", lambda device: 2_000_000)
    tight, weights = gs.checkpoint(loss, budget="auto"), sum(p.nbytes for p in net.parameters())
    assert max(peak(tight, net, x) for _ in range(2)) <= tight.gs_report.budget_bytes == 1_800_000 - 2 * weights
    tight(x)
    assert tight.gs_report.budget_bytes == 1_800_000 - 3 * weights


def test_the_report_says_what_fills_the_peak():
    wide = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16))
    step = gs.checkpoint(nn.Sequential(*(copy.deepcopy(wide) for _ in range(12))), budget=0.6)
    step(torch.randn(512, 16)).sum().backward()
    parts = step.gs_report.at_peak
    assert sum(parts.values()) == pytest.approx(step.gs_report.peak_bytes, abs=len(parts))
    what, size = next(iter(parts.items()))
    assert what.startswith("results of tanh in *.* (test_plans.py:")
    assert size % (512 * 256 * 4) == 0
    assert what in " ".join(str(step.gs_report).split())
