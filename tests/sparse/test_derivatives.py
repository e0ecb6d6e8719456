"""`gs.jacobian` and `gs.hessian` against eager PyTorch, with the work that they save."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from graphsurgeon._ask.sparse import derivatives, reach

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop", "ignore:Sparse CSR")
LAPLACE = torch.tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]], dtype=torch.float64)
BAND = torch.ones(30, 30, dtype=torch.float64).tril(1).triu(-1).cumsum(0).tril(1).triu(-1)


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def stencil(u):
    p = F.pad(u, (1, 1, 1, 1))
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u + u.exp()


def in_place(x):
    out = torch.zeros_like(x)
    out[1:-1] = x[2:].exp() + x[:-2].exp()
    out[::2].mul_(3)
    return out.add_(x.mul_(2))


def springs(x):
    return (x.diff(dim=0).norm(dim=1) - 1).square().sum()


def check(derivative, fn, x, *others):
    oracle = functional.hessian if derivative._is_hessian else functional.jacobian
    found = derivative(x, *others)
    assert found.layout == torch.sparse_coo and found.is_coalesced()
    assert_close(found.to_dense(), oracle(lambda x: fn(x.clone(), *others), x).reshape(-1, x.numel()))
    return found


@pytest.fixture
def detections(monkeypatch):
    log, detect = [], derivatives.detect
    monkeypatch.setattr(derivatives, "detect", lambda pullback: log.append(1) or detect(pullback))
    return log


JACOBIANS = {
    "stencil": (stencil, (12, 12), "reverse", 7),
    "convolution": (lambda u: F.conv2d(u.sin(), LAPLACE[None, None], padding=1), (1, 1, 12, 12), "reverse", 7),
    "periodic": (lambda x: x.roll(1) * x.roll(-1) + x, (30,), "reverse", 3),
    "in place": (in_place, (30,), "reverse", 3),
    "banded matrix": (lambda x: BAND @ x.tanh(), (30,), "reverse", 3),
    "COO matrix": (lambda x: BAND.to_sparse() @ x.tanh(), (30,), "reverse", 3),
    "CSR matrix": (lambda x: BAND.to_sparse_csr() @ x.tanh(), (30, 2), "reverse", 3),
    "sparse.mm": (lambda x: torch.sparse.mm(BAND.to_sparse(), x.tanh()), (30, 2), "reverse", 3),
    "a full row": (lambda x: torch.cat([x.sin(), x.square().sum()[None]]), (30,), "reverse", 2),
    "a full column": (lambda x: x[1:].sin() * x[0], (30,), "forward", 2),
    "by sample": (lambda x: F.layer_norm(x, (4,)).softmax(1), (20, 4), "reverse", 4),
    "a complex factor": (lambda x: (x * 1j).exp().imag, (30,), "reverse", 1),
    "detached": (lambda x: x * x.sum().detach(), (30,), "reverse", 1),
    "under a condition": (lambda x: torch.where(x > x.mean(), x.sin(), x), (30,), "reverse", 1),
}
HESSIANS = {
    "springs": (springs, (20, 2), "reverse", 6),
    "Rosenbrock": (lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), (30,), "reverse", 3),
    "arrowhead": (lambda x: (x[1:] * x[0]).sin().sum(), (30,), "symmetric", 2),
    "edges": (lambda x: (x[torch.arange(29)] - x[torch.arange(1, 30)]).abs().pow(3).mean(), (30,), "reverse", 3),
    "a complex divisor": (lambda x: (x / (2 + 1j)).exp().real.sum(), (30,), "reverse", 1),
    "cross entropy": (lambda x: F.cross_entropy(x, torch.arange(20) % 3), (20, 3), "reverse", 3),
}


@pytest.mark.parametrize("name", JACOBIANS | HESSIANS)
def test_entries_are_eagers_and_the_pattern_is_tight_and_found_once(name, detections):
    fn, shape, mode, colors = (JACOBIANS | HESSIANS)[name]
    derivative = (gs.jacobian if name in JACOBIANS else gs.hessian)(fn)
    for _ in range(2):
        found = check(derivative, fn, rand(*shape))
    assert (derivative.mode, derivative.colors, len(detections)) == (mode, colors, 1)
    assert torch.equal(derivative.pattern.to_dense(), found.to_dense() != 0)
    assert not found.requires_grad


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)),
        lambda: nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.BatchNorm1d(3), nn.MaxPool1d(2)).eval(),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
        lambda: lambda x, cell=nn.GRU(4, 2, batch_first=True).double(): cell(x)[0],  # noqa: B008
        lambda: lambda x: checkpoint(lambda x: x.sin() * x.roll(1, 2), x, use_reentrant=False),
    ],
)
def test_modules_keep_their_samples_apart(make):
    model = make()
    derivative = gs.jacobian(model.double() if isinstance(model, nn.Module) else model)
    check(derivative, model, rand(6, 2, 4))
    assert derivative.colors <= 8


def test_all_colours_take_one_pass_after_one_call():
    calls, passes = [], []

    def fn(u):
        calls.append(u.register_hook(lambda _: passes.append(1)))
        return stencil(u)

    gs.jacobian(fn)(rand(12, 12))
    assert (len(calls), len(passes)) == (1, 2)  # The other pass shows the pattern.


def test_units_that_are_off_and_factors_that_are_zero_stay_in_the_pattern(detections):
    weight, step = torch.zeros(20, dtype=torch.float64, requires_grad=True), [0.1]

    def fn(x, factor):
        return x.relu() * step[0] + x.roll(1) * factor + x.roll(2) * weight

    derivative = gs.jacobian(fn)
    check(derivative, fn, -rand(20).abs(), torch.zeros(20).double())
    step[0], weight.data = 0.2, rand(20)
    assert check(derivative, fn, rand(20), rand(20)).values().numel() == 60
    assert len(detections) == 1


def test_changed_indices_masks_state_branches_and_shapes_are_detected(detections):
    state = {"shift": 1, "mask": torch.arange(20) < 5, "scale": np.zeros(20)}

    def fn(x, index):
        picked = x[index] + x.roll(state["shift"])[:20] * state["mask"] + x[-20:] * torch.from_numpy(state["scale"])
        return picked if x[0] > 0 else picked.flip(0)

    x, index, derivative = rand(30).abs(), torch.arange(20), gs.jacobian(fn)
    changes = [
        lambda: None,
        lambda: index.data.copy_(torch.randperm(20)),
        lambda: state["mask"].logical_not_(),
        lambda: state.update(shift=3),
        lambda: state["scale"].fill(1e-30),
        lambda: x.neg_(),
        lambda: x.set_(rand(40)),
    ]
    for count, change in enumerate(changes, 1):
        change()
        check(derivative, fn, x, index)
        check(derivative, fn, x, index)
        assert len(detections) == count


def test_a_mask_that_picks_as_many_other_elements_is_detected(detections):
    def fn(x, mask):
        return x[mask].sin()

    derivative = gs.jacobian(fn)
    for parity in (0, 1, 0):
        check(derivative, fn, rand(20), torch.arange(20) % 2 == parity)
    assert len(detections) == 2


def test_a_changed_sparse_matrix_and_a_selection_by_value_are_followed():
    def product(x, matrix):
        return matrix @ x

    derivative = gs.jacobian(product)
    for matrix in (BAND, BAND.flip(0)):
        check(derivative, product, rand(30), matrix.to_sparse())
    derivative = gs.jacobian(lambda x: x[x > 0])
    for signs in ([1, -1, 1], [-1, 1, 1], [-1, -1, -1]):
        x = torch.tensor(signs).double()
        assert_close(derivative(x).to_dense(), torch.eye(3).double()[x > 0])


def test_random_draws_and_buffers_move_as_in_one_call(detections):
    x, calls = rand(30), torch.zeros(())
    derivative = gs.jacobian(lambda x: F.dropout(x, 0.5) + calls.add_(1))
    for seed in range(2):
        torch.manual_seed(seed)
        found, after = derivative(x).to_dense(), torch.get_rng_state()
        torch.manual_seed(seed)
        assert_close(found, F.dropout(torch.ones_like(x), 0.5).diag())
        assert torch.equal(after, torch.get_rng_state())
    assert (calls, len(detections)) == (2, 1)


@pytest.mark.parametrize("name", ["stencil", "a full column", "springs", "arrowhead"])
@pytest.mark.parametrize("is_tracked", [True, False])
def test_the_result_can_be_differentiated(name, is_tracked):
    inner, shape, *_ = (JACOBIANS | HESSIANS)[name]
    x, weight = rand(*shape).requires_grad_(is_tracked), rand(*shape).requires_grad_()
    ours, oracle = (gs.jacobian, functional.jacobian) if name in JACOBIANS else (gs.hessian, functional.hessian)
    found = ours(lambda x: inner(x * weight))(x).values().square().sum()
    expected = oracle(lambda x: inner(x * weight), x, create_graph=True).square().sum()
    targets = [weight, x] if is_tracked else [weight]
    assert_close(torch.autograd.grad(found, targets), torch.autograd.grad(expected, targets))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_by_another_argument(mode):
    with mode():
        x = rand(5)
        found = gs.jacobian(lambda a, b, *, c: a * b * c, wrt=1)(x, x, c=x * 2)
    assert_close(found.to_dense(), (2 * x * x).diag())
    assert not found.requires_grad


def with_backward(backward):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())

    Custom.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Custom.apply


def test_a_custom_backward_decides_the_pattern():
    fn = with_backward(lambda grad: grad.roll(3) + grad)
    assert check(gs.jacobian(fn), fn, rand(30)).values().numel() == 60


@pytest.mark.parametrize("backward", [lambda g: torch.from_numpy(np.roll(g.numpy(), 1)), lambda g: g / g.norm()])
def test_a_backward_that_is_hidden_or_not_linear_falls_back(backward):
    fn = with_backward(backward)
    with pytest.warns(gs.FallbackWarning, match="dense method"):
        check(gs.jacobian(fn), fn, rand(12))


def test_symmetry_is_not_used_where_detach_breaks_it():
    def fn(x):
        return (x[1:] * x[0]).sin().sum() + x[0].detach() * x[1:].sum() + x.sum().detach() * 0

    def lopsided(x):
        return fn(x) + (x[1:] * with_backward(lambda g: 2 * g)(x[:1])).sum()

    for each in (fn, lopsided):
        derivative = gs.hessian(each)
        check(derivative, each, rand(8))
    assert derivative.mode != "symmetric"


def test_constants_scalars_and_empty_tensors():
    assert not gs.jacobian(lambda x: torch.ones(3))(rand(4)).to_dense().any()
    assert not gs.hessian(torch.sum)(rand(4)).values().numel()
    assert gs.hessian(lambda x: x**3)(torch.tensor(2.0)).to_dense().tolist() == [[12]]
    assert gs.jacobian(torch.sin)(rand(0)).shape == gs.hessian(torch.sum)(rand(0)).shape == (0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_low_precision_and_infinite_entries(dtype):
    x = torch.rand(12, 12).to(dtype)
    assert_close(gs.jacobian(stencil)(x).to_dense(), functional.jacobian(stencil, x).reshape(144, 144))
    assert gs.jacobian(torch.sqrt)(torch.tensor([0, 4], dtype=dtype)).values().tolist() == [torch.inf, 0.25]


def test_a_derivative_that_pytorch_lacks_names_the_next_step():
    def energy(q):
        return F.scaled_dot_product_attention(q, q, q).square().sum()

    with pytest.raises(gs.GraphSurgeonError, match=r"derivative that PyTorch lacks.*SDPBackend.MATH"):
        gs.hessian(energy)(rand(6, 1, 2, 2))
    with sdpa_kernel(SDPBackend.MATH):
        check(gs.hessian(energy), energy, rand(6, 1, 2, 2))


def test_a_dense_pattern_says_so():
    def fn(x):
        return x.softmax(0)

    with pytest.warns(gs.FallbackWarning, match="gains nothing.*400 entries"):
        check(gs.jacobian(fn), fn, rand(20))


@pytest.mark.parametrize("fn", [lambda x: x - x.mean(), lambda x: x.cumsum(0), lambda x: x.sort().values])
def test_a_pattern_that_would_not_fit_is_refused(fn):
    with pytest.raises(gs.GraphSurgeonError, match=r"test_derivatives.py.*GB.*500,000 x 500,000"):
        gs.jacobian(fn)(torch.rand(500_000))


def test_finding_the_pattern_takes_room_for_its_entries_only(monkeypatch):
    monkeypatch.setattr(reach, "max_entries", lambda: 8 * 100 * 100)
    assert gs.jacobian(stencil)(rand(100, 100)).values().numel() == 5 * 100 * 100 - 4 * 100
    assert gs.hessian(lambda x: (x[1:] * x[0]).sin().sum())(rand(10_000)).values().numel() == 3 * 10_000 - 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.jacobian(3), "a module or a function"),
        (lambda: gs.jacobian(torch.sin, wrt=(0, 1)), "position or name"),
        (lambda: gs.jacobian(torch.sin, wrt=1)(rand(2)), "only 1 positional"),
        (lambda: gs.jacobian(torch.sin)(torch.arange(2)), "torch.int64"),
        (lambda: gs.jacobian(lambda x: (x, x))(rand(2)), "got a tuple"),
        (lambda: gs.hessian(torch.sin)(rand(2)), "needs one number"),
        (lambda: torch.func.vmap(gs.jacobian(torch.sin))(rand(2, 2)), "under torch.func"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(gs.GraphSurgeonError, match=message):
        call()


@pytest.mark.parametrize("wrt", [1, "y"])
def test_wrt_is_a_position_or_a_name_however_the_argument_is_passed(wrt):
    x, y = torch.randn(30), torch.randn(30)
    derivative = gs.jacobian(lambda x, y: x * y.sin(), wrt=wrt)
    for found in (derivative(x, y), derivative(x, y=y), derivative(y=y, x=x)):
        torch.testing.assert_close(found.to_dense(), (x * y.cos()).diag())
