"""`gs.optimize` and `gs.partial`: what they share, and what they must leave alone."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from graphsurgeon._show.command.demo.ray_field import RayField, rays, two_forwards
from tests import zoo
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by, kernels_run_by
from tests.zoo import StraightThrough, mlp, rand


def warm_kernels(module, *args):
    module(*args)
    return kernels_run_by(lambda: module(*args))


def assert_same(module, fn, *args, leaves=()):
    results = []
    for call in (module, fn):
        torch.manual_seed(1)
        results.append(call(*args))
    leaves = [*args, *leaves]
    assert_same_at_every_order(results[0], leaves, results[1], leaves, tolerance=1e-5)
    return results[0]


class Normalized(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.abs().max())


def test_one_chain_remains_across_module_calls():
    layers = nn.ModuleList(Normalized(4, 4) for _ in range(3))

    def f(x):
        return sum(layer(x) for layer in layers)

    fast, x = gs.optimize(f), rand(2, 4)
    assert_same(fast, f, x, leaves=layers.parameters())
    counts = warm_kernels(fast, x)
    assert [counts[name] for name in ("abs", "max", "div", "addmm")] == [1, 1, 1, 3]
    assert len(fast.gs_report.changed) == 6


def test_a_value_and_its_gradient_share_one_forward():
    net = mlp(3, 8, 1)

    def loss(x):
        (normal,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return net(x).abs().mean() + (normal.norm(dim=-1) - 1).square().mean()

    fast, x = gs.optimize(loss), rand(5, 3)
    assert_same(fast, loss, x, leaves=net.parameters())
    assert warm_kernels(fast, x)["addmm"] == 2


def test_constants_that_only_compare_equal_do_not_merge():
    def f(n, x):
        return n + 1, n + 1.0, 1 / (x * 0.0), 1 / (x * -0.0), x.sin() + x.sin()

    assert_same(gs.optimize(f), f, torch.arange(3), torch.ones(3))


def unused_write(x):
    h = x.exp() * 1
    h[0].add_(1)
    return h + x.exp()


def written_later(x):
    a, b = x * 2, x * 2
    a.add_(1)
    return a * b


def read_around_a_write(x):
    h = x * 1
    before = h + 1
    h.mul_(2)
    return before, h + 1


def other_grad_mode(x):
    with torch.no_grad():
        fixed = x.sin()
    return fixed * x.sin()


def differentiated(x):
    a, b = x.sin(), x.sin()
    return torch.autograd.grad((a * 2 + b * b).sum(), a, create_graph=True)[0]


def unused_draw(x):
    torch.rand(3)
    return F.dropout(x) + F.dropout(x) + torch.rand(3)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (unused_write, None),
        (written_later, "written later"),
        (read_around_a_write, None),
        (other_grad_mode, None),
        (differentiated, "autograd.grad"),
        (unused_draw, None),
        (lambda x: StraightThrough.apply(x) * StraightThrough.apply(x), "custom backward"),
    ],
)
def test_what_must_not_merge(fn, reason):
    def f(x):
        return fn(x), x.cos() + x.cos()

    fast = gs.optimize(f)
    assert_same(fast, f, rand(3))
    assert fast.gs_report.graphs
    assert reason is None or any(reason in line for line in fast.gs_report.refused)


def test_outputs_stay_distinct_and_constants_stay_constant():
    fast = gs.optimize(lambda x: (x.sin(), x.sin()[:], torch.arange(2) * 2, x.exp() * 0 + x.tan())[:3])
    for _ in range(2):
        first, second, constant = fast(torch.zeros(2))
        first.add_(1)
        assert (second.tolist(), constant.tolist()) == ([0, 0], [0, 2])
        constant.zero_()
    counts = warm_kernels(fast, torch.zeros(2))
    assert [counts[name] for name in ("sin", "arange", "exp", "tan")] == [1, 0, 0, 0]


def test_a_checkpointed_block_stays_checkpointed():
    block = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Tanh())
    twin, x = copy.deepcopy(block), rand(3, 2, 2, 2)

    def build(block):
        return lambda x: checkpoint(block, x.sin() + x.sin(), use_reentrant=False).square().sum()

    found, expected = gs.optimize(build(block))(x), build(twin)(x)
    assert block[1].num_batches_tracked == 1
    assert kernels_run_by(found.backward)["convolution"] == 1
    expected.backward()
    assert_close([block.state_dict(), block[0].weight.grad], [twin.state_dict(), twin[0].weight.grad], 1e-5)


@pytest.mark.parametrize("grad", [True, False])
def test_assume_equal_runs_the_network_once(grad):
    field, (d, x) = RayField(2, 8).double(), rays(4, dtype=torch.float64)
    field.net[2].inplace = True
    fast = gs.optimize(lambda d, x: two_forwards(field, d, x), assume_equal=[gs.input_of(field.net)])
    leaves = [d, *field.parameters()]
    with torch.set_grad_enabled(grad):
        assert_same_at_every_order(fast(d, x), leaves, two_forwards(field, d, x), leaves, order=3)
        assert costly_kernels_run_by(lambda: fast(d, x)) == 3


def test_a_false_assumption_raises_and_leaves_state_alone():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    fast, a = gs.optimize(lambda a, b: net(a) + net(b), assume_equal=[gs.input_of(net)]), torch.randn(3, 2)
    fast(a, a.clone())
    state = copy.deepcopy(net.state_dict())
    with pytest.raises(gs.GraphSurgeonError, match="largest difference is 1"):
        fast(a, a + 1)
    assert_close(net.state_dict(), state, 0)
    with pytest.raises(gs.GraphSurgeonError, match="several times"):
        gs.optimize(net, assume_equal=["0"])(a)


def test_different_sites_can_be_equated():
    net, a = mlp(2, 2), rand(3, 2)
    fast, b = gs.optimize(lambda a, b: net(a) * net(b), assume_equal=[["a", "b"]]), (a * 1).detach().requires_grad_()
    assert_same(fast, lambda a, b: net(a) * net(b), a, b)
    assert costly_kernels_run_by(lambda: fast(a, b)) == 1


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4).eval()
        self.q, self.k, self.v = (nn.ModuleList(nn.Linear(4, 4) for _ in range(2)) for _ in range(3))

    def forward(self, x, context):
        context = self.norm(context)
        for q, k, v in zip(self.q, self.k, self.v, strict=True):
            x = x + (q(x) @ k(context).T).softmax(-1) @ v(context)
        return x


def test_keys_and_values_are_projected_once():
    model, context = CrossAttention(), rand(5, 4)
    bound, inputs = gs.partial(model, context=context), [rand(3, 4) for _ in range(10)]
    leaves = [context, *model.parameters()]
    assert_same_at_every_order([bound(x) for x in inputs], leaves, [model(x, context) for x in inputs], leaves, 2, 1e-4)
    assert kernels_run_by(lambda: [bound(x) for x in inputs])["addmm"] == 2 * 10
    other = rand(6, 4)
    assert_close(bound(inputs[0], context=other), model(inputs[0], other), 1e-6)


def fused_step(model, context):
    model.k[0].weight.grad = torch.ones(4, 4)
    torch.optim.Adam([model.k[0].weight], 0.5, fused=True).step()


@pytest.mark.parametrize(
    "event",
    [
        fused_step,
        lambda model, context: context.mul_(2),
        lambda model, context: model.load_state_dict(CrossAttention().state_dict()),
        lambda model, context: setattr(model.k[0], "weight", nn.Parameter(torch.ones(4, 4))),
        lambda model, context: gs.update_buffer(model.norm, "running_mean", 3),
        lambda model, context: (model.norm.train()(context + 5), model.norm.eval()),
    ],
)
def test_partial_refreshes_by_itself(event):
    model, context, x = CrossAttention(), torch.randn(5, 4), torch.randn(3, 4)
    bound = gs.partial(model, context=context)
    before = bound(x)
    event(model, context)
    assert_close(bound(x), model(x, context), 1e-6)
    assert not torch.allclose(bound(x), before)


def test_partial_follows_modes_and_forgets_at_reset():
    model, context, x = CrossAttention(), torch.randn(5, 4), torch.randn(3, 4)
    bound = gs.partial(model, context=context)
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            found, expected = bound(x), model(x, context)
        assert_close(found, expected, 1e-6)
        assert found.requires_grad == expected.requires_grad
    bound(x)
    warm = kernels_run_by(lambda: bound(x))
    bound.reset()
    assert kernels_run_by(lambda: bound(x)).total() > warm.total()
    assert_close(bound(x), model(x, context), 1e-6)
    assert_close(bound.double()(x.double()), model(x.double(), context.double()))


def test_partial_hands_out_copies_and_draws_afresh():
    def f(a, b):
        h = a.exp()
        total = a * 2
        total += b
        return h, F.dropout(h) * total

    a = torch.randn(20)
    bound = gs.partial(f, a)
    for _ in range(2):
        assert_same(bound, lambda b: f(a, b), torch.randn(20))[0].zero_()
    assert not torch.equal(bound(a)[1], bound(a)[1])


def _packed(x, lengths):
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(packed)[0]


@pytest.mark.parametrize(
    "fn",
    [
        _packed,
        lambda x, counts: (part := x.tensor_split(counts)[0]).sum() / len(part),
        lambda x, counts: x / len((counts - 2).to_sparse().values()),
        lambda x, counts: x / len(x.narrow(0, 0, counts[0])),
        lambda x, counts: x / len(counts.repeat_interleave(counts)),
    ],
)
def test_shapes_that_depend_on_values_are_guarded(fn, capsys):
    def twice(x, counts):
        return fn(x.exp() + x.exp(), counts)

    fast, x = gs.optimize(twice), torch.randn(5, 2, 3)
    for counts in ([2, 3], [4, 5], [1, 2], [2, 3]):
        assert_close(fast(x, torch.tensor(counts)), twice(x, torch.tensor(counts)))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "read",
    [
        lambda y, ids: y[0, -1, 3] - y[0, -1, 7],
        lambda y, ids: y[:, -1][:, [9, 2, 9]].exp(),
        lambda y, ids: (y.float().tanh() * torch.arange(20))[..., 1::9, :2][1].view(-1),
        lambda y, ids: y.log_softmax(-1)[0, 2, 5],
        lambda y, ids: y[1, -2, ids][1:],
        lambda y, ids: (y[0, 0], y[0, 0], y[0, 1, 0]),
    ],
)
def test_indexing_is_pushed_back(read):
    body, norm, head = (each.double() for each in (mlp(4, 8, 4), nn.LayerNorm(4), nn.Linear(4, 20)))
    x, ids = torch.randn(2, 6, 4, dtype=torch.float64, requires_grad=True), torch.tensor([4, 1, 4])
    leaves = [x, *nn.ModuleList([body, norm, head]).parameters()]

    def fn(x, ids):
        return read(head(norm(x + body(x))[:, 0:, :]), ids)

    fast = gs.optimize(fn)
    for _ in range(2):
        assert_same_at_every_order(fast(x, ids), leaves, fn(x, ids), leaves, tolerance=1e-6)
        ids = ids + 1
    assert sum("narrowed" in line for line in fast.gs_report.changed) == 3
    assert gs.benchmark(lambda: fn(x, ids), lambda: fast(x, ids), seconds=0).flop_ratio >= 6


def test_two_logits_of_a_language_model_take_two_dot_products():
    model, ids = zoo._language_model("gpt2").eval(), torch.randint(20, (1, 6))

    def fn(ids):
        logits = model(ids, use_cache=False).logits
        return logits[0, -1, 3] - logits[0, -1, 7]

    fast = gs.optimize(fn)
    result = gs.benchmark(lambda: fn(ids), lambda: fast(ids), seconds=0)
    assert result.agree and result.flops[0] - result.flops[1] == 2 * 8 * (6 * 20 - 2)


@pytest.mark.parametrize("order", [(False, True), (True, False), (False, True, False)])
def test_a_value_under_no_grad_merges_with_its_tracked_twin(order):
    net, z = mlp(4, 5, 3), rand(2, 4)

    def twice(z):
        found = []
        for is_tracked in order:
            with torch.set_grad_enabled(is_tracked):
                value = net(z)
            found.append(value * len(found))
        return found

    fast, weights = gs.optimize(twice), list(net.parameters())
    assert_same_at_every_order(fast(z), weights, twice(z), weights)
    assert costly_kernels_run_by(lambda: fast(z)) == costly_kernels_run_by(lambda: net(z))


def test_a_returned_twin_can_be_written_before_backward():
    x = rand(3).requires_grad_()
    fast = gs.optimize(lambda x: (x.exp().sum(), torch.no_grad()(torch.exp)(x)))
    for _ in range(3):
        total, twin = fast(x)
        twin.zero_()
        assert_close(torch.autograd.grad(total, x), x.exp())
    assert fast.gs_report.changed


def test_a_custom_function_keeps_its_own_forward():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    before, fast = vars(Double)["forward"], gs.optimize(lambda x: Double.apply(x) + x.exp() + x.exp())
    for _ in range(3):
        fast(torch.ones(2))
    assert vars(Double)["forward"] is before


RETURNS = {
    "one value twice": lambda m, c, x: (m(c), m(c), m(c) * x),
    "a value and a repeat's user": lambda m, c, x: (h := m(c), h.sin(), m(c).sin(), m(c).sin() * x),
    "a repeat and the first's user": lambda m, c, x: (m(c).sin(), h := m(c), h.sin() * x),
    "views": lambda m, c, x: (row := m(c)[0], row.exp(), other := m(c)[1], other * x[0], m(c)[0]),
}


@pytest.mark.parametrize("case", RETURNS)
@pytest.mark.parametrize("kind", ["optimize", "partial"])
def test_outputs_depend_on_one_another_as_in_eager(kind, case):
    def gradients(outputs):
        return torch.autograd.grad(sum((i + 1) * each.sum() for i, each in enumerate(outputs)), outputs)

    layer = nn.Linear(4, 4).double()
    context, x = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    fn = functools.partial(RETURNS[case], layer)
    module, bound = (gs.optimize(fn), [context]) if kind == "optimize" else (gs.partial(fn, context), [])
    for _ in range(2):
        assert_close(gradients(module(*bound, x)), gradients(fn(context, x)))
    assert any("linear" in change for change in module.gs_report.changed)
    assert costly_kernels_run_by(lambda: module(*bound, x)) == (1 if kind == "optimize" else 0)


def test_partial_under_inference_mode_leaves_a_buffer_that_can_be_trained_with():
    norm = nn.BatchNorm1d(2).eval()
    bound = gs.partial(lambda c, x: gs.update_buffer(norm, "running_mean", c.mean(0)) or x + 1, torch.ones(3, 2))
    with torch.inference_mode():
        bound(torch.ones(2))
    assert not norm.running_mean.is_inference()
    assert norm.running_mean.tolist() == [1, 1]
