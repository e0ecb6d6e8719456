"""Peaks as the allocator sees them, and the work that they cost."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._base.clock import Clock
from graphsurgeon._show.measure.benchmark import _peak_bytes
from tests.oracle import assert_close, costly_kernels_run_by


def perceptron():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(10)))
    return net, lambda x: net(x).square().mean(), torch.randn(1024, 32)


def convolutions():
    blocks = (
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout()) for _ in range(8)
    )
    net = nn.Sequential(*blocks)
    return net, lambda x: net(x).mean(), torch.randn(4, 8, 32, 32)


def eikonal():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Softplus()) for _ in range(8)))

    def loss(x):
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().mean()

    return net, loss, torch.randn(1024, 32, requires_grad=True)


def peak(fn, net, x):
    """Of a step that has to make its gradients."""
    net.zero_grad()
    x.grad = None
    return _peak_bytes(lambda: fn(x).backward(), Clock(x.device))


@pytest.mark.parametrize(("build", "budget"), [(perceptron, 0.4), (convolutions, 0.45), (eikonal, 0.7)])
def test_the_peak_is_within_the_budget_from_the_first_step(build, budget, device):
    net, loss, x = build()
    net, x = net.to(device), x.detach().to(device).requires_grad_(x.requires_grad)
    plain, small = peak(loss, net, x), gs.checkpoint(loss, budget=budget)
    assert max(peak(small, net, x) for _ in range(2)) <= budget * plain
    assert small.gs_report.plain_bytes == pytest.approx(plain, rel=0.02)


def test_a_smaller_budget_never_gives_a_higher_peak_and_cheap_work_goes_first():
    net, loss, x = perceptron()
    modules = [gs.checkpoint(loss, budget=budget) for budget in (1, "80%", 0.6, "0.5", "1.6 MB", 1_500_000)]
    peaks = [(peak(module, net, x), peak(module, net, x))[1] for module in modules]
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] <= 1_500_000
    plain, *work = [costly_kernels_run_by(lambda fn=fn: peak(fn, net, x)) for fn in (loss, *modules[:3])]
    assert work == [plain] * 3 and not modules[0].gs_report.recomputed


def test_a_budget_that_cannot_be_met_names_one_that_can():
    net, loss, x = convolutions()
    state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    with pytest.raises(
        gs.GraphSurgeonError, match=r"It is set by .*`\w+` in .*test_budget.py:\d+.*strict=False"
    ) as info:
        gs.checkpoint(loss, budget=0.01)(x)
    assert_close((net.state_dict(), torch.get_rng_state()), state, 0)
    lowest = re.search(r"lowest peak is (\S+ \w+),", str(info.value))[1]
    small = gs.checkpoint(loss, budget=lowest)
    assert peak(small, net, x) <= small.gs_report.budget_bytes
    with pytest.warns(gs.FallbackWarning, match=lowest):
        assert peak(gs.checkpoint(loss, budget=0.01, strict=False), net, x) <= 1.05 * small.gs_report.budget_bytes


def test_a_stale_plan_is_made_again():
    net, _, x = perceptron()
    times = [1]

    def loss(x):
        for _ in range(times[0]):
            x = net(x)
        return x.mean()

    small = gs.checkpoint(loss, budget="2MB")
    assert peak(small, net, x) <= 2e6
    times[0] = 2
    assert peak(small, net, x) > 2e6 >= peak(small, net, x)
    assert peak(small, net, x.repeat(2, 1)[:1200]) <= 2e6


def test_the_report_the_plots_and_the_profile():
    _, loss, x = perceptron()
    small = gs.checkpoint(loss, budget=0.4)
    small(x).backward()
    report = small.gs_report
    assert report.extra_flops == pytest.approx(
        1 / gs.benchmark(*(lambda f=f: f(x).backward() for f in (loss, small)), seconds=0).flop_ratio - 1, abs=0.04
    )
    assert "net.0.0" in str(report) and (report.peak_bytes, report.extra_flops) in report.curve
    assert "Peak against extra FLOPs" in gs.draw(small).pipe("svg", encoding="utf-8")
    run = gs.trace(loss, x)
    profile = gs.profile(run, repeats=1)
    assert (profile.peak[0]["op"], profile.peak[0]["calls"]) == ("layer_norm", 10)
    assert run[profile.peak[0]["site"]].shape == x.shape and "1024x32" in str(profile)


@pytest.mark.parametrize("name", ["perceptron", "convolutions", "eikonal", "vocabulary", "one wide value"])
def test_the_profile_shows_the_peak_and_a_budget_that_runs(name):
    net, loss, x = {"convolutions": convolutions, "eikonal": eikonal}.get(name, perceptron)()
    if name == "vocabulary":
        net, labels = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2000)), torch.arange(len(x))
        loss = lambda x: nn.functional.cross_entropy(net(x), labels)  # noqa: E731
    elif name == "one wide value":
        loss = lambda x: net[0](x).repeat(1, 50).softmax(0).mean()  # noqa: E731
    run = gs.trace(loss, x)
    state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    profile = gs.profile(run, repeats=1)
    assert_close((net.state_dict(), torch.get_rng_state()), state, 0)
    assert profile.peak_bytes == pytest.approx(plain := peak(loss, net, x), rel=0.05)
    assert (profile.budget is None) == (name == "one wide value") == ("gs.checkpoint" not in str(profile))
    if profile.budget is not None:
        assert peak(gs.checkpoint(loss, budget=profile.budget), net, x) <= profile.budget * plain


def test_it_is_an_ordinary_module():
    net, _, x = perceptron()
    small = gs.checkpoint(net, budget=0.5)
    assert_close([small(x), copy.deepcopy(small)(x), pickle.loads(pickle.dumps(small))(x)], [net(x)] * 3, 0)
    assert list(small.state_dict()) == list(net.state_dict())
    with gs.check_writes(), pytest.warns(gs.FallbackWarning, match="saved-tensor hooks"):
        assert_close(small(x), net(x), 0)


@pytest.mark.parametrize("budget", [0, -1, 30, True, "much", None, float("nan")])
def test_a_budget_that_means_nothing(budget):
    with pytest.raises(gs.GraphSurgeonError, match="`budget`"):
        gs.checkpoint(torch.sin, budget=budget)
