"""`gs.update_buffer` and `gs.check_writes`."""

import contextlib
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from tests.oracle import assert_close, gradients, loss_of
from tests.zoo import build, every_case, rand


class Scaled(nn.Module):
    def __init__(self, kind="buffer"):
        super().__init__()
        scale = torch.tensor([3.0])
        if kind == "buffer":
            self.register_buffer("scale", scale)
        else:
            self.scale = nn.Parameter(scale) if kind == "parameter" else scale

    def forward(self, x):
        return x * self.scale


@pytest.mark.parametrize("kind", ["buffer", "attribute"])
@pytest.mark.parametrize(
    "value",
    [30, 30.0, np.float64(30), np.array([0, 30])[::-2], [30], torch.tensor(30), rand(1).double() * 0 + 30],
    ids=lambda value: type(value).__name__,
)
def test_a_pending_backward_sees_the_old_value(kind, value, device):
    model, x = Scaled(kind), torch.ones(1, device=device, requires_grad=True)
    model.scale = model.scale.to(device)
    with gs.check_writes():
        y = model(x)
        gs.update_buffer(model, "scale", value)
    y.backward()
    assert x.grad == 3
    assert_close(model.scale, torch.tensor([30.0], device=device), 0)
    assert not model.scale.requires_grad
    assert ("scale" in model.state_dict()) == (kind == "buffer")


def test_a_parameter_keeps_its_identity_and_a_pending_backward_fails():
    model = Scaled("parameter")
    parameter, y = model.scale, model(rand(1))
    gs.update_buffer(model, "scale", 30)
    assert model.scale is parameter
    assert parameter.item() == 30
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


def test_autocast_sees_an_updated_parameter():
    layer = nn.Linear(1, 1, bias=False)
    with torch.autocast("cpu"):
        layer(torch.ones(1, 1))
        gs.update_buffer(layer, "weight", 2)
        assert layer(torch.ones(1, 1)).item() == 2


def test_a_running_mean_gathers_no_history():
    model, layer, expected = Scaled(), nn.Linear(2, 1), torch.tensor([3.0])
    gc.disable()
    try:
        for _ in range(100):
            batch = layer(torch.randn(4, 2))
            gs.update_buffer(model, "scale", 0.9 * model.scale + 0.1 * batch.mean())
            expected, ref = 0.9 * expected + 0.1 * batch.detach().mean(), weakref.ref(batch)
            del batch
            assert ref() is None
    finally:
        gc.enable()
    assert model.scale.grad_fn is None
    assert_close(model.state_dict()["scale"], expected, 1e-6)


def test_the_value_is_copied_at_full_precision_to_every_name():
    model, array = nn.Sequential(Scaled(), Scaled()).double(), np.array([0.1])
    model[1].scale = model[0].scale
    with torch.inference_mode():
        gs.update_buffer(model, "0.scale", array)
    array[0] = 5
    assert model[1].scale is model[0].scale
    assert not model[0].scale.is_inference()
    assert model[0].scale.item() == 0.1
    gs.update_buffer(model, "1.scale", 0.3)
    assert model[0].scale.item() == 0.3


def test_an_empty_buffer_takes_its_first_value():
    model = nn.Module()
    model.register_buffer("centre", None)
    gs.update_buffer(model, "centre", rand(3) * 2)
    assert (model.state_dict()["centre"].shape, model.centre.requires_grad) == ((3,), False)


def test_an_update_inside_a_trace_happens_once():
    model = Scaled()

    def f(x):
        gs.update_buffer(model, "scale", model.scale + x)
        return model(x)

    run = gs.trace(f, torch.ones(1))
    assert run.rerun({"x": torch.full((1,), 2.0)}, verify=True).output.item() == 10
    assert model.scale.item() == 4


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("scal", 1, "Did you mean `scale`"),
        ("a.b", 1, "no tensor `a.b`"),
        ("training", 1, "does not store a tensor"),
        ("scale", torch.ones(2), r"shape \(1,\), and the value has \(2,\)"),
        ("scale", "big", "with a str"),
        ("scale", None, "with a NoneType"),
        ("scale", 1j, "complex"),
    ],
)
def test_a_bad_update_changes_nothing(name, value, message):
    model = Scaled()
    with pytest.raises(gs.GraphSurgeonError, match=message):
        gs.update_buffer(model, name, value)
    assert model.scale.item() == 3


def multiply_data(model):
    model.scale.data.mul_(10)


def assign_data(model):
    model.scale.data = torch.tensor([30.0])


def write_numpy(model):
    model.array[0] = 30


def write_in_place(model):
    model.scale.mul_(10)


def on_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


CALLS = {
    "plain": lambda model, x: model(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "unsaved": lambda model, x: checkpoint(lambda x: x * (model.scale + 0), x, use_reentrant=False),
    "save_on_cpu": on_cpu,
}


@pytest.mark.parametrize("write", [multiply_data, assign_data, write_numpy, write_in_place])
@pytest.mark.parametrize("call", list(CALLS))
def test_an_overwrite_raises_and_names_the_tensor_and_the_lines(call, write):
    model, x = Scaled(), rand(1)
    model.array = model.scale.numpy()
    with gs.check_writes():
        y = CALLS[call](model, x)
        write(model)
    where = "through NumPy" if write is write_numpy else f"at test_state.py:{write.__code__.co_firstlineno + 1}"
    with pytest.raises(
        gs.GraphSurgeonError, match=rf"`Scaled.scale` was .* at test_state.py:\d+, and was then .*{where}"
    ):
        y.backward()


@pytest.mark.parametrize(
    ("call", "write"), [("plain", multiply_data), ("plain", assign_data), ("checkpoint", write_in_place)]
)
def test_pytorch_alone_gives_the_wrong_gradient(call, write):
    model, x = Scaled(), rand(1)
    y = CALLS[call](model, x)
    write(model)
    y.backward()
    assert x.grad == 30


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensors_values_count(sparse):
    matrix = sparse(torch.eye(2))
    with gs.check_writes():
        loss = torch.sparse.mm(matrix, rand(2, 1)).sum()
        loss.backward(retain_graph=True)
        matrix.values().data.mul_(2)
    with pytest.raises(gs.GraphSurgeonError, match="overwritten"):
        loss.backward()


@pytest.mark.parametrize("call", ["checkpoint", "reentrant"])
def test_a_buffer_replaced_under_a_checkpoint_is_caught(call):
    model = Scaled()
    with gs.check_writes():
        y = CALLS[call](model, rand(1))
        gs.update_buffer(model, "scale", 30)
        with pytest.raises(gs.GraphSurgeonError, match=r"checkpointed block.*another value"):
            y.backward()


def test_a_shuffle_and_an_intermediate_are_caught():
    with gs.check_writes():
        loss = (rand(4) * 1).exp()
        array = loss.detach().numpy()
        loss = loss.sum()
    array[:] = array[::-1].copy()
    with pytest.raises(gs.GraphSurgeonError, match=r"The result of Exp of shape \(4,\)"):
        loss.backward()


def test_statistics_count_in_eval_mode():
    norm = nn.BatchNorm1d(2).eval()
    with gs.check_writes():
        loss = norm(rand(3, 2)).sum()
        norm.train()(rand(3, 2))
        with pytest.raises(gs.GraphSurgeonError, match=r"BatchNorm1d\.running_"):
            loss.backward()


@pytest.mark.parametrize("call", ["plain", "checkpoint", "reentrant", "save_on_cpu"])
def test_ordinary_training_raises_nothing_and_trains_the_same(call, device):
    def train(context):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.RReLU(inplace=True), nn.Dropout(), Scaled()).to(
            device
        )
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        with context():
            for _ in range(3):
                first, second = (CALLS[call](model, rand(5, 4).to(device)) for _ in range(2))
                (first * second).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                model[4].scale.data.mul_(0.9)
        return model.state_dict()

    assert_close(train(gs.check_writes), train(contextlib.nullcontext), 1e-6)


@every_case
def test_no_false_alarm_on_any_awkward_model(name):
    case, twin = build(name), build(name)
    with gs.check_writes():
        output = case.call()
        found = gradients(output, case.leaves(), case.order)
        if (loss := loss_of(output)) is not None:
            loss.backward()
    assert_close(found, gradients(twin.call(), twin.leaves(), twin.order), case.tolerance)


def test_it_works_with_traces_in_and_around_it():
    model, x = Scaled(), rand(1)
    with gs.check_writes():
        run = gs.trace(model, x)
        run.output.backward()
        new = run.rerun({})
    multiply_data(model)
    with pytest.raises(gs.GraphSurgeonError, match=r"Scaled\.scale"):
        new.output.backward()


def test_it_leaves_nothing_behind():
    hooks = torch.autograd.graph.saved_tensors_hooks
    before = hooks.__enter__
    gc.disable()
    try:
        with pytest.raises(ValueError, match="mine"), gs.check_writes(), gs.check_writes():
            ref = weakref.ref(rand(2).exp())
            raise ValueError("mine")
        assert ref() is None
    finally:
        gc.enable()
    assert (hooks.__enter__, torch._C._len_torch_dispatch_stack()) == (before, 0)


def test_a_plain_object_may_hold_the_tensor():
    holder, x = types.SimpleNamespace(radius=torch.ones(2)), torch.ones(2, requires_grad=True)
    loss = (x * holder.radius).sum()
    gs.update_buffer(holder, "radius", 3)
    assert (holder.radius.tolist(), torch.autograd.grad(loss, x)[0].tolist()) == ([3, 3], [1, 1])
