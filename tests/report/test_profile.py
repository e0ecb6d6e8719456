"""`gs.profile` and `gs.benchmark`. Nothing here depends on how long anything takes."""

import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from benchmarks.losses import ray_field
from tests.compile.twins import flops_of
from tests.oracle import assert_close, costly_kernels_run_by
from tests.zoo import build, every_case, mlp, rand, random_state


@every_case
def test_profiling_leaves_no_mark(name):
    case = build(name)
    with case.mode():
        run = gs.trace(case.fn, case.args, case.kwargs)
    state = [buffer.clone() for buffer in case.model.buffers()], random_state()
    result = gs.profile(run, repeats=1)
    assert result.total["flops"] == run.report.flops > 0
    assert result.total["seconds"] > 0
    assert json.loads(json.dumps(result.to_dict())) == result.to_dict()
    assert_close([list(case.model.buffers()), random_state()], state, 0)


def test_flops_agree_with_pytorchs_counter_and_bytes_are_by_module(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), mlp(16, 8, 2)).to(device)
    x = torch.randn(5, 3, 4, 4, device=device)
    with FlopCounterMode(display=False) as counter:
        model(x)
    result = gs.profile(gs.trace(model, x))
    assert result.total["flops"] == counter.get_total_flops()
    assert result.modules["3"]["flops"] == sum(counter.get_flop_counts()["Sequential.3"].values())
    assert [result.modules[path]["output_bytes"] for path in "012"] == [320, 320, 0]
    assert [result.modules[path]["saved_bytes"] for path in ("0", "1", "3.0")] == [x.nbytes, 320, 0]


def test_attention_and_rnn_kernels_count(device):
    q, lstm = torch.randn(1, 2, 5, 8, device=device), nn.LSTM(4, 6).to(device)
    attention = gs.trace(nn.functional.scaled_dot_product_attention, (q, q, q))
    assert gs.profile(attention).total["flops"] == 2 * 2 * (2 * 5 * 5 * 8)
    assert gs.profile(gs.trace(lstm, torch.randn(3, 2, 4, device=device))).total["flops"] == 2 * 6 * 24 * (4 + 6)


@pytest.mark.parametrize("kind", ["independent", "duplicate", "unused", "equal"])
def test_the_call_of_a_finding_collects_its_saving(kind):
    net = nn.Linear(4, 4)
    fn = {
        "independent": lambda a, b: net(a) + net(b),
        "duplicate": lambda a, b: net(a + b) * net(a + b),
        "unused": lambda a, b: (net(a * b), net(a + b))[1],
        "equal": lambda a, b: net(a + b) + net((a + b) * 3 / 3),
    }[kind]
    a, b = rand(3, 4), rand(3, 4)
    finding = [item for item in gs.profile(gs.trace(fn, (a, b))).findings if item["kind"] == kind][-1]
    assert finding["share"] == 0.5
    fast = eval(finding["call"].split(" or ")[-1], {"gs": gs, "fn": fn, "a": a})
    given = {"b": b} if kind == "independent" else {"a": a, "b": b}
    assert_close(fast(**given), fn(a, b), 1e-5)
    assert costly_kernels_run_by(lambda: fast(**given)) == 1


def test_names_stay_text_in_tables():
    model = nn.Sequential()
    model.add_module("[red]<b>&", nn.Linear(2, 2))
    result = gs.profile(gs.trace(model, torch.ones(2)))
    assert "[red]<b>&" in str(result)
    assert "[red]&lt;b&gt;&amp;" in result._repr_html_()


def test_profile_says_when_it_cannot_measure():
    run = gs.trace(lambda x: torch.from_numpy((x @ x).numpy()), torch.ones(2, 2))
    with pytest.warns(gs.FallbackWarning, match="NumPy"):
        assert gs.profile(run).total == {"flops": 16, "seconds": None, "output_bytes": 16, "saved_bytes": None}
    with pytest.raises(gs.GraphSurgeonError, match="takes a Run"):
        gs.profile(nn.Tanh())


def test_benchmark_counts_flops_and_memory_and_keeps_random_state(device):
    a, state = torch.randn(64, 64, device=device), random_state()
    result = gs.benchmark(
        lambda: a @ a + a @ a + torch.rand(1).item(), lambda: (a @ a).mul_(2).add_(torch.rand(1).item()), seconds=0
    )
    assert (result.agree, result.flop_ratio, result.rounds) == (True, 2, 7)
    assert result.interval[0] <= result.speedup <= result.interval[1]
    assert result.peak_bytes[0] >= 3 * a.nbytes and a.nbytes <= result.peak_bytes[1] < 2 * a.nbytes
    assert torch.equal(random_state(), state)
    assert "The results agree" in str(result) and "<table>" in result._repr_html_()
    assert json.loads(json.dumps(result.to_dict()))["flop_ratio"] == 2


@pytest.mark.parametrize("other", [{"y": torch.zeros(2)}, {"y": torch.ones(3)}, (torch.ones(2), 1), "text"])
def test_benchmark_warns_when_results_disagree(other):
    with pytest.warns(UserWarning, match="disagree"):
        assert gs.benchmark(lambda: {"y": torch.ones(2)}, lambda: other, seconds=0).agree is False


def test_advice_is_priced_on_the_whole_step():
    net, x = mlp(3, 32, 32, 1), rand(8, 3)

    def loss(x):
        points = x.detach().requires_grad_()
        (normal,) = torch.autograd.grad(net(points).sum(), points, create_graph=True)
        return net(x).abs().mean() + normal.square().mean()

    result = gs.profile(gs.trace(loss, x))
    assert [finding["call"] for finding in result.findings if finding["kind"] == "step"] == ["gs.compile(fn)"]
    assert "assume_equal" not in str(result) and "inner gradient" in str(result)
    step = gs.compile(loss)
    eager, *_, warm = (flops_of(lambda fn=fn: fn(x).backward()) for fn in (loss, step, step, step))
    assert sum(result.step.values()) == pytest.approx(eager, 0.02)  # Eager also fills `points.grad`.
    assert result.findings[0]["step_share"] == pytest.approx(1 - warm / eager, 0.02)
    assert json.loads(json.dumps(result.to_dict())) == result.to_dict()


def test_compile_is_advised_with_the_claim_that_it_needs():
    work = ray_field(4)
    calls = [finding["call"] for finding in gs.profile(gs.trace(work.loss, work.inputs), repeats=1).findings]
    assert "gs.compile(fn, assume_equal=[gs.input_of('field.net')])" in calls
