"""Users' memory stays where it is, and code or tensors that the recorder cannot follow work or fall back."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphsurgeon as gs
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by
from tests.zoo import mlp, rand

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FEATURES = {
    "rerun": lambda fn, x: gs.trace(fn, x * 2).rerun({0: x}).output,
    "sweep": lambda fn, x: gs.trace(fn, x * 2).sweep([{0: x}])[0],
    "optimize": lambda fn, x: [*map(gs.optimize(fn), [x] * 4)][-1],
    "compile": lambda fn, x: [*map(gs.compile(fn), [x] * 4)][-1],
    "partial": lambda fn, x: (lambda bound: [bound() for _ in range(4)][-1])(gs.partial(fn, x)),
    "edit": lambda fn, x: gs.rewrite(fn, gs.insert_after("output", torch.clone))(x),
    "extract": lambda fn, x: gs.rewrite(fn, gs.extract("output"))(x)["output"],
}
every_feature = pytest.mark.parametrize("feature", FEATURES)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@every_feature
def test_no_tensor_of_the_users_moves(feature, mode):
    with mode():
        net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval()), torch.randn(3, 4)
        output = FEATURES[feature](lambda x: net(x) + net(x), x)
        tensors = [x, output.detach(), *net.state_dict().values()]
        addresses = [tensor.const_data_ptr() if hasattr(tensor, "const_data_ptr") else 0 for tensor in tensors]
        assert not any(map(torch._C._is_cow_tensor, tensors))
        views = [tensor.numpy() for tensor in tensors]
        kept = FEATURES[feature](lambda x: net(x) + net(x), x), gs.trace(net, x)
        for tensor, view, address in zip(tensors, views, addresses, strict=True):
            tensor += 1
            assert np.array_equal(view, tensor.numpy()) and address in (0, tensor.data_ptr())
        del kept


def test_a_write_to_a_runs_value_reaches_no_later_result():
    net, x = mlp(4, 4, 4), torch.randn(2, 3, 4)
    run, expected = gs.trace(net, x), net(x * torch.tensor([1, 2.0]).view(2, 1, 1))
    for _ in range(2):
        with torch.no_grad():
            assert_close(run.sweep([{0: x * torch.tensor([1, 2.0]).view(2, 1, 1)}]), expected, 1e-6)
            run["0"].zero_(), run.output.zero_()
        assert_close(run.rerun({0: x.clone().requires_grad_()}).output, net(x), 1e-6)


def test_a_sweep_over_a_tensor_that_is_refilled_through_numpy():
    def refilled(tensor):
        for value in (1, 2, 3):
            tensor.numpy()[:] = value
            yield {0: tensor}

    assert gs.trace(torch.sum, torch.zeros(2)).sweep(refilled(torch.zeros(2)), metric=float) == [2, 4, 6]


@every_feature
def test_ctc_loss(feature):
    targets, x = torch.randint(1, 5, (64, 3)), torch.randn(40, 64, 5, requires_grad=True)

    def loss(x):
        return sum(F.ctc_loss(x.log_softmax(2), targets, [40] * 64, [3] * 64) for _ in "ab")

    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # The kernels differ in a parallel region.
    try:
        for found in (FEATURES[feature](loss, x), gs.trace(loss, x).output)[feature == "sweep" :]:
            assert_same_at_every_order(found, [x], loss(x), [x], order=1, tolerance=1e-4)
    finally:
        torch.set_num_threads(threads)


@every_feature
def test_writing_into_a_resized_tensor(feature):
    def fn(x):
        return torch.cat([x, x], out=(x * 2).resize_(0)) + x.exp().sum() + x.exp().sum()

    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        assert_close(FEATURES[feature](fn, x := torch.randn(3)), fn(x), 1e-6)


def _gelu(x):
    return x * (1 + torch.erf(x / 1.4)) * x.sigmoid()


@pytest.mark.parametrize("kind", ["script", "traced", "child", "function"])
@every_feature
def test_torchscript_falls_back_with_its_reason(feature, kind):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4, requires_grad=True)
    fn = {
        "script": lambda: torch.jit.script(net),
        "traced": lambda: torch.jit.trace(net, x),
        "child": lambda: nn.Sequential(torch.jit.script(net), nn.Tanh()),
        "function": lambda: (lambda gelu: lambda x: gelu(net(x)) + net(x))(torch.jit.script(_gelu)),
    }[kind]()
    expected = [fn(x) for _ in range(4)][-1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(FEATURES[feature](fn, x), expected, 1e-5)
    reasons = [str(each.message) for each in caught if each.category is gs.FallbackWarning]
    runs_the_python = feature in ("edit", "extract", "compile", "optimize", "partial")
    assert all("Script" in reason for reason in reasons) and bool(reasons) != runs_the_python
    assert_close(gs.grad(fn, x), torch.autograd.grad(expected.sum(), x), 1e-5)


def test_a_module_that_was_compiled_in_place_is_a_site():
    net, x = mlp(4, 4, 4), rand(2, 4)
    net[0].compile(backend="eager")
    expected = net[2](net[1](net[0](x) * 2)) * 2
    assert_close(gs.trace(net, x).rerun({nn.Linear: lambda h: h * 2}).output, expected)
    assert_close(gs.rewrite(net, gs.insert_after(nn.Linear, lambda h: h * 2))(x), expected)


@every_feature
def test_a_function_that_writes_to_its_input_unmarked(feature):
    class Assign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scratch, value):
            scratch.data[0] = value
            return scratch

        backward = staticmethod(lambda ctx, gradient: (gradient, gradient[0]))

    net, x = mlp(2, 2), rand(4, 2)

    def loss(x):
        return Assign.apply(x.new_zeros(2, 4, 2), net(x)).square().sum() + net(x).sum()

    weights = [] if feature == "sweep" else list(net.parameters())
    found = FEATURES[feature](loss, x)
    assert_same_at_every_order(found, weights, loss(x) if weights else loss(x).detach(), weights, tolerance=1e-4)


@pytest.mark.parametrize("feature", ["rerun", "sweep", "optimize"])
def test_flags_that_the_call_sets_belong_to_each_op(feature):
    seen = []

    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(
                (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.get_float32_matmul_precision())
            )
            return x + 1

    def fn(x):
        with torch.backends.mkldnn.flags(enabled=False), torch.backends.cudnn.flags(enabled=False):
            torch.set_float32_matmul_precision("high")
            h = Note.apply(x)
            torch.set_float32_matmul_precision("highest")
        with torch.device("meta"):
            return h.exp() + h.exp(), torch.rand(2)

    fn(torch.ones(2))
    assert FEATURES[feature](fn, torch.ones(2))[1].is_meta
    assert set(seen) == {(False, False, "high")} and torch.backends.mkldnn.enabled


def test_a_sparse_adjacency_and_counts_from_its_indices():
    adjacency, layer, x = (torch.rand(6, 6) > 0.5).float().to_sparse_csr(), nn.Linear(3, 3), torch.randn(6, 3)

    def fn(x):
        for _ in range(3):
            columns = adjacency.col_indices()
            degree = x.new_zeros(6).scatter_add_(0, columns, x.new_ones(len(columns)))
            x = adjacency @ (layer(x) + layer(x)) / (1 + degree[:, None])
        return x

    fast = gs.optimize(fn)
    assert_close(fast(x), fn(x), 1e-5)
    assert costly_kernels_run_by(lambda: fast(x)) < costly_kernels_run_by(lambda: fn(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
@every_feature
def test_a_quantized_model_counts_as_its_float_twin(feature):
    from torch.ao import quantization

    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)
    net, x = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval(), torch.rand(2, 3, 4, 4)
    quantized = copy.deepcopy(net)
    quantized.qconfig = quantization.default_qconfig
    quantization.prepare(quantized, inplace=True)(x)
    quantization.convert(quantized, inplace=True)
    assert gs.trace(quantized, x).report.flops == gs.trace(net, x).report.flops
    assert_close(FEATURES[feature](quantized, x), quantized(x))
