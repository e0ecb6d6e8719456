"""One program for all sizes, beside eager PyTorch."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from benchmarks.losses import slope
from benchmarks.sizes import SchNet, molecules
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._train.compile import fuse
from tests.compile.twins import always_compiled, assert_same_gradients, assert_same_step, first_order, flops_of
from tests.oracle import assert_close
from tests.searches import share_of
from tests.zoo import mlp

WIDTH = 6


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def program_in(step):
    assert step.gs_report.served_by == "graph", step.gs_report
    return step.gs_report.graphs[0]


def programs_for(step, fn, batches, weights=()):
    """The program that served each batch, once its step is seen to be eager's."""
    found = []
    for batch in batches:
        assert_same_step(step, fn, batch, [*(each for each in batch if isinstance(each, torch.Tensor)), *weights])
        found.append(program_in(step))
    return found


def eikonal():
    net = mlp(3, 16, 16, 1).double()
    return net, lambda x: net(x).abs().mean() + (slope(net(x), x).norm(dim=-1) - 1).square().mean()


def test_one_program_serves_every_batch_size_and_saves_work():
    net, loss = eikonal()
    step = gs.compile(loss)
    programs = programs_for(step, loss, [(points(n, 3),) for n in (40, 50, 16, 3, 2, 333, 17)], list(net.parameters()))
    assert len(set(programs[1:])) == 1
    x = points(1000, 3)
    assert flops_of(lambda: step(x).backward()) < 0.8 * flops_of(lambda: loss(x).backward())


def test_a_new_size_runs_nothing_early_and_leaves_nothing_behind():
    _, loss = eikonal()
    step = gs.compile(loss)
    for n in (40, 50, 100):
        step(points(n, 3)).backward()
    paths = step._gs_engine._memory.paths
    size, once = paths.size, flops_of(lambda: step(points(100, 3)).backward())
    assert flops_of(lambda: step(points(300, 3)).backward()) == 3 * once
    assert paths.size == size


def test_getting_ready_runs_only_one_of_the_layers_that_are_alike():
    net = nn.Sequential(*[nn.Linear(128, 128) for _ in range(8)]).double()

    def twice(x):
        return net(x).square().mean() + net(x).mean()

    step, product = gs.compile(twice), FACTS.of(torch.ops.aten.mm.default)
    with mock.patch.object(product, "call", wraps=product.call) as products:
        programs_for(step, twice, [(points(n, 128),) for n in (150, 200)], list(net.parameters()))
    assert 0 < products.call_count < 32  # A backward pass has 32.


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.linalg.cholesky(x * 2 * 2 @ x.T),
        lambda x: x[(x.exp().exp()[:, 0] > 0).long() * 10**6 - 10**6],
    ],
    ids=["checked", "index"],
)
def test_getting_ready_computes_the_floats_that_an_op_may_reject(fn):
    step = always_compiled(fn)
    batches = [(torch.eye(n, 200, dtype=torch.float64).requires_grad_(),) for n in (130, 140)]
    programs_for(step, fn, batches)


def _written(x):
    y = x * 2
    y[1:, :2] = x[:-1, 2:4].exp()
    y[-1].mul_(3)
    return y


def _attention(x):
    heads = x.view(1, x.shape[0], 2, 3).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True)


def _scatter(x):
    index = torch.arange(len(x)) // 2
    return x.new_zeros(x.shape[0] + 1, WIDTH).index_add(0, index, x)[index]


def _convolution(x):
    image = F.conv2d(x[None, None], torch.ones(2, 1, 3, 3, dtype=x.dtype), padding=1, stride=(2, 1))
    return F.max_pool2d(image, 2, ceil_mode=True)


CASES = {
    "mean": lambda x: x.mean(0),
    "variance": lambda x: x.var(0) + x.std(),
    "every other": lambda x: x[::2] * 2,
    "neighbours": lambda x: x[1:] - x[:-1],
    "last row": lambda x: x[-1] * x,
    "clamped slice": lambda x: x[:10].sum(0) + x[-1000:].sum(0),
    "chunks": lambda x: [part.exp() for part in x.chunk(2)],
    "half": lambda x: x[: len(x) // 2].exp(),
    "python ints": lambda x: x.reshape(x.shape[0] * 2, 3).sum(1).view(x.shape[0], -1) / x.shape[0],
    "a size as argument": lambda x: x[0].expand(x.shape) * x + torch.ones(x.shape, dtype=x.dtype),
    "pairs": lambda x: (x[:, None] - x).square().sum(-1).softmax(-1).tril() @ x,
    "matrix and vector": lambda x: x[:, 0] @ x + (x @ x[0]).sum(),
    "joined": lambda x: torch.cat([x, x.flip(0), x[:2]]).cumsum(0) * torch.stack([x, x]).sum(),
    "transposed": lambda x: x.T.contiguous().flatten().sin() * x.T.exp().reshape(-1),
    "padded": lambda x: F.pad(x, (0, 1, 2, 0)).repeat(2, 1).unfold(0, 2, 1),
    "diagonal": lambda x: (x @ x.T).diagonal().diag_embed() + torch.eye(len(x)),
    "norms": lambda x: F.layer_norm(x, (WIDTH,)) + F.batch_norm(x, None, None, training=True),
    "classes": lambda x: F.cross_entropy(x, torch.arange(len(x)) % WIDTH) + F.mse_loss(x, x.flip(0)),
    "largest": lambda x: x.topk(3, 0)[0] + x.max(0)[0] + x.gather(0, x.argsort(0))[:3],
    "dropout": lambda x: F.dropout(x, 0.5) + torch.randn_like(x),
    "a draw that waits": lambda x: torch.bernoulli(x.sigmoid().detach()) * x,
    "mask": lambda x: x[torch.arange(len(x)) % 3 > 0].exp(),
    "spectrum": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2j),
    "solved": lambda x: torch.linalg.solve(x @ x.T + torch.eye(len(x)), x).median(0)[0],
    "reshaped in place": lambda x: (x * 2).unsqueeze_(0).transpose_(0, 1).squeeze_(1).t_().exp(),
    "written": _written,
    "attention": _attention,
    "scatter": _scatter,
    "convolution": _convolution,
}


@pytest.mark.parametrize("name", CASES)
def test_what_follows_from_a_size_follows_it_in_one_program(name):
    fn = CASES[name]
    step = always_compiled(fn)
    programs = programs_for(step, fn, [(points(n, WIDTH),) for n in (21, 27, 35, 43, 20, 51, 32, 13)])
    assert len(set(programs[3:])) == 1 and "each size" not in "".join(step.gs_report.refused)


def assert_same_outcome(step, fn, args, leaves):
    """Eager PyTorch may reject the sizes."""
    outcomes = []
    for each in (fn, step):
        torch.manual_seed(1)
        try:
            output = each(*args)
        except (RuntimeError, IndexError, ValueError) as error:
            outcomes.append(type(error))
        else:
            outcomes.append((output, first_order(output, leaves)))
    expected, found = outcomes
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected
    else:
        assert_close(found[0], expected[0], 1e-8)
        assert_same_gradients(found[1], expected[1])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", CASES)
def test_sizes_where_ops_change_their_ways(name):
    fn = CASES[name]
    step = always_compiled(fn)
    for n in (21, 27, 35, WIDTH, 1, 10, 0, 2, 9, 3, 11):
        assert_same_outcome(step, fn, (x := points(n, WIDTH),), [x])


def test_a_batch_that_is_as_large_as_a_width_is_not_taken_for_it():
    weight = points(WIDTH, WIDTH)

    def fn(x):
        return (x @ weight).sum(0) * weight.new_ones(WIDTH), x.new_ones(x.shape[0]) * x.sum(1), x[:WIDTH] * 2

    step = always_compiled(fn)
    programs = programs_for(step, fn, [(points(n, WIDTH),) for n in (9, WIDTH, 8, 7, 12, 30)], [weight])
    assert len(set(programs[3:])) == 1


def test_sizes_that_have_been_equal_may_part():
    def fn(x, y):
        return (x @ y.T).tanh().mean() + x.mean() * y.mean()

    sizes = [(4, 4), (5, 5), (7, 7), (4, 9), (8, 3), (11, 11), (2, 12)]
    programs = programs_for(always_compiled(fn), fn, [(points(m, 3), points(n, 3)) for m, n in sizes])
    assert programs[1] is programs[2] and len(set(programs[3:])) == 1


def test_sizes_that_do_not_fit_raise_at_the_users_line():
    def fn(x, y):
        try:
            return (x[1:] * y).sum()
        except RuntimeError:
            return x.sum()

    step = always_compiled(fn)
    programs_for(step, fn, [(points(m), points(n)) for m, n in [(5, 4), (7, 6), (9, 8), (9, 5)]])


def test_an_op_without_a_rule_gets_a_program_for_each_size():
    def fn(x):
        return x.detach().histogram(3)[0] * x

    step = always_compiled(fn)
    programs = programs_for(step, fn, [(points(n, 3),) for n in (5, 7, 9, 5, 7, 9)])
    assert len(set(programs)) == 3
    assert "`histogram` has no rule for its sizes" in "".join(step.gs_report.refused)


def test_an_op_that_fixes_a_size_is_named_and_soon_left_alone():
    def fn(x):
        return x[len(x) - 3] * x

    step = always_compiled(fn)
    for n in range(10, 18):
        assert_same_outcome(step, fn, (x := points(n, 20),), [x])
    assert "takes a size as a plain number" in "".join(step.gs_report.refused)
    assert len(step._gs_engine._memory.programs) <= 6


def test_other_gradients_may_be_asked_for_at_later_sizes():
    def fn(x):
        return x.exp().mean(), x.reshape(x.shape[0] * 3).sin().var()

    step = always_compiled(fn)
    programs_for(step, fn, [(points(n, 3),) for n in (5, 7, 9, 10)])
    inputs = [points(n, 3) for n in (11, 12, 13)]
    for x, found in zip(inputs, [step(x) for x in inputs], strict=True):
        slopes = [torch.autograd.grad(each[1], x, retain_graph=True)[0] for each in (found, fn(x))]
        curves = [torch.autograd.grad(slope(each[1], x).square().sum(), x)[0] for each in (found, fn(x))]
        assert_close([slopes[0], curves[0]], [slopes[1], curves[1]], 1e-8)


def test_a_whole_step_with_a_mask_a_value_that_is_read_and_running_statistics():
    def trained(wrap):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
        optimizer, served = torch.optim.SGD(net.parameters(), 0.1), []

        def step(x):
            inside = x[x.detach().norm(dim=-1) < 2]
            loss = net(inside).square().mean() * (2 if x.detach().max().item() > 0 else 1) / len(inside)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        step = wrap(step)
        for n in range(30, 100, 7):
            step(points(n, 3))
            served.append(getattr(step, "gs_report", None))
        return net.state_dict(), served

    (found, reports), (expected, _) = trained(always_compiled), trained(lambda step: step)
    assert_close(found, expected, 1e-8)
    assert len({report.graphs[0] for report in reports[4:]}) == 1


def test_a_force_field_whose_atoms_and_pairs_vary():
    torch.manual_seed(0)
    net = SchNet(8, 1, gaussians=5)
    step, programs = always_compiled(net.loss), []
    for batch in [molecules(2) for _ in range(6)]:
        batch[1].requires_grad_()
        assert_same_step(step, net.loss, batch, list(net.parameters()), 1e-3)
        programs.append(program_in(step))
    assert len(set(programs[2:])) == 1


def test_inductor_compiles_once_for_all_sizes():
    def fn(x, index):
        return x.new_zeros(x.shape[0]).index_add(0, index, x[index].sin().sum(1)).var()

    sizes = [(20, 50), (24, 60), (31, 44), (40, 77), (25, 25)]
    batches = [(points(n, 3), torch.randint(n, (n + m,))[n:]) for n, m in sizes]  # The offsets vary too.
    step = gs.compile(fn, fuse=True)
    programs = programs_for(step, fn, batches[:2])
    with mock.patch.object(fuse, "inductor", wraps=fuse.inductor) as inductor:
        assert set(programs_for(step, fn, batches[2:])) == {programs[1]}
    inductor.assert_not_called()


def test_a_second_derivative_stays_in_forward_mode():
    net = mlp(2, 16, 16, 1).double()

    def loss(x):
        first = slope(net(x), x)
        return sum(slope(first[:, i], x)[:, i] for i in range(2)).square().mean()

    step = gs.compile(loss)
    programs = programs_for(step, loss, [(points(n, 2),) for n in (300, 400, 16, 2, 77)], list(net.parameters()))
    assert len(set(programs[1:])) == 1 and "forward mode" in "".join(step.gs_report.changed)


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_one_program_serves_under_other_modes(mode):
    net = mlp(3, 16, 16, 1).float()

    def fn(x):
        return net(x).view(x.shape[0]).mean(0) + net(x)[1:]

    step, programs = gs.compile(fn), []
    for n in (40, 50, 16, 33):
        with mode():
            x = torch.randn(n, 3)
            assert_close(step(x), fn(x), 1e-2)
        programs.append(program_in(step))
    assert len(set(programs[1:])) == 1


def test_a_claim_is_used_and_checked_at_every_size():
    net = mlp(3, 16, 16, 1).double()

    def fn(x, y):
        return net(x).square().mean() + net(y).mean()

    step = gs.compile(fn, assume_equal=[gs.input_of(net)])
    batches = [(x := points(n, 3), x.detach().clone()) for n in (40, 50, 16, 33)]
    assert len(set(programs_for(step, fn, batches, list(net.parameters()))[1:])) == 1
    with pytest.raises(gs.GraphSurgeonError, match="assume_equal"):
        step(points(20, 3), points(20, 3))


def test_a_program_for_all_sizes_is_drawn():
    _, loss = eikonal()
    step = gs.compile(loss)
    for n in (40, 50, 60):
        step(points(n, 3)).backward()
    assert "partly merged" in gs.draw(step).source


def test_optimize_needs_no_trial_run_at_a_new_size():
    layer = nn.Linear(4, 4)
    step = gs.optimize(lambda x: layer(x) + layer(x))
    for n in range(2, 8):
        assert_close(step(x := torch.randn(n, 4)), 2 * layer(x), 1e-6)
    assert flops_of(lambda: step(torch.randn(100, 4))) == 2 * flops_of(lambda: layer(torch.randn(100, 4)))
    assert len(step._gs_engine._memory.paths.families) == 1


def test_a_fourier_layer_that_writes_into_a_complex_slice():
    weight = torch.randn(4, 4, 3, dtype=torch.complex128, requires_grad=True)

    def layer(x):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros(x.shape[0], 4, x.shape[-1] // 2 + 1, dtype=weight.dtype)
        kept[:, :, :3] = torch.einsum("bix,iox->box", spectrum[:, :, :3], weight)
        return torch.fft.irfft(kept, n=x.shape[-1])

    batches = [(points(b, 4, n),) for b, n in [(2, 16), (5, 20), (7, 18), (9, 32)]]
    assert len(set(programs_for(always_compiled(layer), layer, batches, [weight])[1:])) == 1


@pytest.mark.filterwarnings("ignore:.*conjugate view")
@pytest.mark.parametrize("part", [slice(None), slice(1, 3)], ids=["whole", "part"])
def test_a_write_through_a_conjugate_view_is_never_taken_for_a_plain_one(part):
    def fn(x):
        z = x * (1 + 2j)
        z.conj()[part].mul_(1j)
        return torch.view_as_real(z * z)

    step = always_compiled(fn)
    for n in (5, 5, 7, 9):
        assert_same_outcome(step, fn, (x := points(n),), [x])


def _branch(h, scale):
    return h.sin() if len(h) % 2 else h * scale


def _shifted_in_place(h, scale):
    h = h.clone()
    h[len(h) // 2 :] += scale
    return h


# Each takes a matrix of any sizes, and a number that changes.
MOVES = [
    *(_branch, _shifted_in_place, lambda h, _: h.tanh(), lambda h, _: h.T, lambda h, scale: h * scale),
    *(lambda h, _: h[:5], lambda h, _: h[::2], lambda h, _: h[:, 1:], lambda h, _: h[-3:], lambda h, _: h.chunk(2)[0]),
    *(lambda h, _: h - h.mean(0), lambda h, _: h / (1 + h.var(1, keepdim=True, correction=0)), lambda h, _: h.flip(0)),
    *(lambda h, _: h @ h.T.tanh(), lambda h, _: torch.cat([h, h.cos()]), lambda h, _: h.softmax(0) * len(h)),
    *(
        lambda h, _: h.reshape(h.shape[1], h.shape[0]),
        lambda h, _: h + torch.arange(h.shape[1]),
        lambda h, _: h * h[:1],
    ),
    *(lambda h, _: h[h.detach().sum(1) > -0.3], lambda h, _: h + slope(h.sin().sum(1), h), lambda h, _: F.dropout(h)),
    *(lambda h, _: h.squeeze(0).unsqueeze(0).flatten(0, -2), lambda h, _: h.contiguous() + h.exp().clamp_max(2)),
    *(lambda h, _: h.cos() if h.detach().sum().item() > 0 else h, lambda h, _: h.sum(0).expand(h.shape) + h),
]


@pytest.mark.search
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("seed", range(max(200, share_of(200))))
def test_generated_programs_with_changing_sizes_numbers_and_branches(seed):
    generator, weight = random.Random(seed), points(WIDTH, WIDTH)
    chains = [generator.choices(MOVES, k=generator.randint(1, 4)) for _ in range(2)]

    def fn(x, scale):
        results = []
        for chain in chains:
            h = x @ weight if x.shape[1] == WIDTH else x.sin()
            for move in chain:
                h = move(h, scale)
            results.append(h)
        return results

    step, is_wide, served = always_compiled(fn), generator.random() < 0.5, 0
    for _ in range(14):
        rows = generator.choice([0, 1, 2, WIDTH, *range(3, 20)])
        x = points(rows, WIDTH if is_wide else generator.choice([1, rows, *range(2, 9)]))
        assert_same_outcome(step, fn, (x, generator.random()), [x, weight])
        served += step.gs_report.served_by == "graph"
    assert served
