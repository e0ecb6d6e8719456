"""Writes that move no version counter: a run goes stale, `partial` computes again, and `checkpoint` raises."""

import copy
import ctypes
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.sgd import sgd

import graphsurgeon as gs
from graphsurgeon._base import seals
from graphsurgeon._train.memory.planner import DropPlanner
from tests.oracle import assert_close, kernels_run_by
from tests.zoo import mlp


def _swap_rows(alias):
    alias[[0, 1]] = alias[[1, 0]]


def _through_another(w, attach):
    attach(other := torch.empty(0), w)
    return other.zero_


def _fused_step(w):
    w.grad = torch.ones_like(w)
    return torch.optim.SGD([w], 0.5, fused=True).step


def _fused_function(w):
    with torch.no_grad():
        options = {"weight_decay": 0, "momentum": 0, "lr": 0.5, "dampening": 0, "nesterov": False, "maximize": False}
        sgd([w], [torch.ones_like(w)], [None], fused=True, **options)


# Each takes what it needs of a tensor, and gives the function that writes.
WRITES = {
    "one row": lambda w: lambda alias=w.data: alias.__setitem__(1, 0),
    "average": lambda w: lambda alias=w.data: alias.lerp_(torch.ones_like(alias), 0.01),
    "swap": lambda w: lambda alias=w.data: _swap_rows(alias),
    "signs": lambda w: w.data.neg_,
    "view of data": lambda w: w.data[0].detach().zero_,
    "numpy": lambda w: partial(_swap_rows, w.detach().numpy()),
    "array": lambda w: partial(w.detach().__array__().fill, 1),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).zero_,
    "capsule": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w.detach())).zero_,
    "storage": lambda w: lambda: w.untyped_storage().fill_(0),
    "storage slice": lambda w: lambda: w.untyped_storage()[4:8].fill_(0),
    "apply_": lambda w: lambda: w.detach().apply_(lambda _: 0),
    "unsafe view": lambda w: w.detach().unsafe_chunk(2)[1].zero_,
    "set_": lambda w: _through_another(w.detach(), torch.Tensor.set_),
    "another's data": lambda w: _through_another(w, lambda other, w: setattr(other, "data", w)),
    "address": lambda w: lambda: ctypes.memset(w.data_ptr(), 0, 4),
    "fused step": _fused_step,
    "fused function": lambda w: lambda: _fused_function(w),
}
ASSIGNMENTS = {
    "assigned": lambda w: lambda: setattr(w, "data", w.detach() * 2),
    "transposed": lambda w: lambda: setattr(w, "data", w.detach().t()),
    "assigned twice": lambda w: lambda: [setattr(w, "data", torch.randn(4, 4)) for _ in range(2)],
}
every_write = pytest.mark.parametrize("name", WRITES | ASSIGNMENTS)
either_time = pytest.mark.parametrize("is_early", [True, False], ids=["alias before", "alias after"])


def writer(name, tensor, is_early):
    take = (WRITES | ASSIGNMENTS)[name]
    return take(tensor) if is_early else lambda: take(tensor)()


def stale(match=""):
    return pytest.raises(gs.GraphSurgeonError, match=f"stale: .*{match}")


@pytest.fixture
def checksums(monkeypatch):
    """The size of each that is taken."""
    taken, checksum = [], seals.checksum
    monkeypatch.setattr(seals, "checksum", lambda storage, span: taken.append(len(span)) or checksum(storage, span))
    return taken


@every_write
@either_time
@pytest.mark.parametrize("where", ["0.weight", "input", "change"])
def test_a_run_goes_stale(name, is_early, where):
    model, x, value = mlp(4, 4, 4), torch.randn(4, 4), torch.randn(4, 4)
    write = writer(name, {"0.weight": model[0].weight, "input": x, "change": value}[where], is_early)
    run = gs.trace(model, x).rerun({"1": value})
    assert_close(run.rerun({}).output, model[2](value))
    write()
    for use in (lambda: run.rerun({}), lambda: run.sweep([{"2": torch.zeros(4, 4)}])):
        with stale("`1`" if where == "change" else f"`{where}`"):
            use()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.randn(4, 4))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(x * self.scale)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (lambda model: model.scale.data.zero_(), "`scale` was written"),
        (lambda model: gs.update_buffer(model, "scale", torch.ones(4, 4)), "`scale` was replaced"),
        (lambda model: model.norm.running_mean.numpy().fill(1), "`norm.running_mean` was written"),
        (lambda model: model.norm.running_var.add_(1), "`norm.running_var` was written"),
    ],
)
def test_a_buffer_that_the_call_only_read_makes_it_stale(event, message):
    run = gs.trace(model := Scaled().eval(), torch.randn(4, 4))
    event(model)
    with stale(message):
        run.rerun({})


def test_buffers_that_the_call_wrote_do_not():
    model, (x, y) = Scaled(), torch.randn(2, 4, 4)
    twin, run = copy.deepcopy(model), gs.trace(model, x)
    model(y), model.norm.running_mean.data.zero_()
    assert_close(run.rerun({0: y}).output, twin(y))


def test_reading_makes_nothing_stale_and_nor_does_a_write_that_is_undone():
    model, x = mlp(4, 4, 4), torch.randn(4, 4)
    run, bound = gs.trace(model, x), gs.partial(lambda a, b: model(a) + b, x)
    bound(x), bound(x)
    weight, clean = model[0].weight, model[0].weight.data
    weight.data.norm(), x.numpy().sum(), run["0"].detach().numpy().sum(), copy.deepcopy(model), model.float()
    weight.data = clean + 1
    weight.data = clean
    _swap_rows(weight.data), _swap_rows(weight.data)
    assert run.rerun({"1": lambda h: h * 2}).report.reused == ["linear", "tanh"]
    assert "addmm" not in kernels_run_by(lambda: bound(x))


def test_a_write_to_other_rows_of_a_dataset_makes_nothing_stale():
    model, array = mlp(4, 4), torch.randn(8, 4).numpy()
    run = gs.trace(model, torch.from_numpy(array)[2:4])
    array[:2] = array[4:] = 0
    assert_close(run.rerun({}).output, run.output)
    array[3, 3] = 0
    with stale():
        run.rerun({})


@pytest.mark.parametrize("layout", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_values_of_a_sparse_tensor_are_watched(layout):
    matrix = layout(torch.eye(4))
    run = gs.trace(lambda x: matrix @ x, torch.randn(4, 4))
    matrix.values().data.mul_(2)
    with stale("`matrix`"):
        run.rerun({})


def test_a_collective_is_a_write(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = gs.trace(torch.sin, x := torch.randn(4))
        dist.broadcast(x, 0)
        assert_close(run.rerun({}).output, x.sin())
        dist.scatter(x, [torch.ones(4)], 0)
        with stale():
            run.rerun({})
    finally:
        dist.destroy_process_group()


def test_a_write_by_a_sweeps_own_generator():
    model = mlp(4, 4, 4)
    run = gs.trace(model, torch.randn(4, 4))
    with stale("`2.weight`"):
        run.sweep({"1": model[2].weight.data.mul_(2).clone()} for _ in range(2))


def test_an_input_that_was_written_cannot_be_read_back():
    run = gs.trace(mlp(4, 4), x := torch.randn(4, 4))
    x.data.zero_()
    with stale():
        run["input"]


@pytest.mark.parametrize("name", ["one row", "numpy", "dlpack", "assigned"])
@pytest.mark.parametrize("source", ["read", "output", "hook", "data", "rerun"])
@pytest.mark.parametrize("grad", [True, False])
def test_a_value_that_was_handed_out_and_written_is_made_again(name, source, grad):
    model, kept, (x, y, z) = mlp(4, 4, 4), [], torch.randn(3, 4, 4)
    model[0].register_forward_hook(lambda _, __, h: kept.append(h.data if source == "data" else h))

    def f(x, y):
        return (h := model(x)), (h * y + kept[-1] * y).sin()

    with torch.set_grad_enabled(grad):
        run = gs.trace(f, (x, y))
        run = run.rerun({"model.2": lambda h: h * 1}) if source == "rerun" else run
        value = {"read": run["model.2"], "rerun": run["model.2"], "output": run.output[0]}.get(source, kept[0])
        value.zero_() if source == "data" else writer(name, value, False)()
        found, expected = [run.rerun({"y": z}).output, run.sweep([{"y": z}])[0], run["model.2"]], f(x, z)
        assert_close(found, [expected, expected, expected[0]])
    if grad:
        assert_close(*(torch.autograd.grad(each[1].sum(), [*model.parameters()]) for each in (found[0], expected)))


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda value: value.data.zero_()])
@torch.no_grad()
def test_a_partial_rerun_does_not_fill_in_its_values_from_written_ones(write):
    model, x = mlp(4, 4, 4), torch.randn(4, 4)
    run, other = gs.trace(model, x), x.index_fill(0, torch.tensor(0), 1)
    child = run.rerun({0: other}, partial=True)
    write(run["0"])
    assert_close(child["0"], model[0](other))


@every_write
@either_time
@pytest.mark.parametrize("where", ["weight", "bound"])
def test_partial_computes_again(name, is_early, where):
    model, context, x = mlp(4, 4, 4), torch.randn(4, 4), torch.randn(4, 4)
    write = writer(name, model[0].weight if where == "weight" else context, is_early)
    bound = gs.partial(lambda context, x: model(context) * x, context)
    for _ in range(2):
        bound(x)
        assert "addmm" not in kernels_run_by(lambda: bound(x))
        write()
        assert_close(bound(x), model(context) * x)


@pytest.mark.parametrize("norm", [nn.functional.batch_norm, nn.functional.instance_norm])
def test_partial_notices_statistics_that_have_no_counter(norm):
    mean, variance, context = torch.zeros(4), torch.ones(4), torch.randn(2, 4, 3)

    def f(context, x):
        return norm(context, mean, variance, None, None, False).exp() * x

    bound = gs.partial(f, context)
    bound(context)
    assert "exp" not in kernels_run_by(lambda: bound(context))
    norm(context + 5, mean, variance, None, None, True)
    assert_close(bound(context), f(context, context))


def test_a_write_to_the_tensor_that_a_function_gave_makes_the_run_stale():
    value, (x, y) = torch.randn(4), torch.randn(2, 4)

    def f(x, y):
        return (h := gs.mark(x + 1, "h")).exp() * y + h * y

    child = gs.trace(f, (x, y)).rerun({"h": lambda _: value})
    value.data.zero_()
    with stale("`h`"):
        child.rerun({"y": x})


@pytest.fixture
def drops_all(monkeypatch):
    def plan(self, _):
        return self.plain._replace(peak=0, states=[1] * len(self.plain.states))

    monkeypatch.setattr(DropPlanner, "plan", plan)


def _gradients(wrap, name, is_early, where, warm):
    torch.manual_seed(0)
    model, x = mlp(4, 4, 4, 4), torch.randn(4, 4, requires_grad=True)
    step = wrap(lambda x: model(x).sin().sum())
    for _ in range(warm):
        torch.autograd.grad(step(x), x)
    write = writer(name, {"first": model[0].weight, "bias": model[0].bias, "input": x}[where], is_early)
    loss = step(x)
    write()
    return torch.autograd.grad(loss, [x, *model.parameters()])


@pytest.mark.parametrize("name", WRITES)
@either_time
@pytest.mark.parametrize("where", ["first", "input"])
@pytest.mark.parametrize("warm", [0, 1], ids=["survey", "planned"])
def test_checkpoint_does_not_recompute_from_what_was_written(name, is_early, where, warm, drops_all):
    with pytest.raises(gs.GraphSurgeonError, match=r"recompute from `.*(weight|x)`.*Write to it after backward"):
        _gradients(lambda fn: gs.checkpoint(fn, budget=0.5), name, is_early, where, warm)


@pytest.mark.parametrize(("name", "where"), [("assigned", "first"), ("assigned", "input"), ("numpy", "bias")])
def test_checkpoint_gives_eagers_gradients_where_it_still_has_the_old_values(name, where, drops_all):
    found = _gradients(lambda fn: gs.checkpoint(fn, budget=0.5), name, False, where, 1)
    assert_close(found, _gradients(lambda fn: fn, name, False, where, 1), 0)


def test_checkpoint_allows_reads_and_an_update_of_each_weight_once_it_has_its_gradient(drops_all):
    def trained(wrap):
        torch.manual_seed(0)
        model = mlp(4, 4, 4, 4)
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda w: w.data.sub_(w.grad, alpha=0.1).numpy().any() and None)
        step = wrap(model)
        for _ in range(3):
            loss = step(torch.randn(4, 4)).sum()
            model[0].weight.data.norm()
            loss.backward()
        return model.state_dict()

    assert_close(trained(lambda model: gs.checkpoint(model, budget=0.5)), trained(lambda model: model), 0)


def test_checkpoint_notices_a_write_to_a_result_and_one_through_numpy_inside_the_call(drops_all):
    x, layer = torch.randn(4, 4, requires_grad=True), nn.Linear(4, 4)
    kept, loss = gs.checkpoint(lambda x: (h := (x + 1).exp(), (h + 1).sin().sum()), budget=0.5)(x)
    kept.data.zero_()
    with pytest.raises(gs.GraphSurgeonError, match="written through"):
        loss.backward()
    array = layer.weight.detach().numpy()
    with pytest.raises(gs.GraphSurgeonError, match="written through"):
        gs.checkpoint(lambda x: (layer(x).sin().sum(), array.fill(0))[0], budget=0.5)(x).backward()


def test_rewire_refuses_after_an_uncounted_write():
    x = torch.ones(2, requires_grad=True)
    _, rewire = gs.rewirable(x * x, wrt=[x])
    x.data.neg_()
    with pytest.raises(gs.GraphSurgeonError, match=r"`wrt\[0\]` was written"):
        rewire(lambda x: x * x)


@pytest.mark.parametrize("grad", [True, False])
def test_no_checksum_is_taken_while_nothing_has_escaped(grad, checksums, drops_all):
    model, x, y = mlp(4, 4, 4, 4), torch.randn(4, 4), torch.randn(4, 4)
    model[2].requires_grad_(False)
    bound, small = gs.partial(lambda a, b: model(a) * b, x), gs.checkpoint(model, budget=0.5)
    for _ in range(2):
        assert kernels_run_by((small(x) + small(y)).sin().sum().backward)["addmm"]
    with torch.set_grad_enabled(grad):
        outputs = [bound(y) for _ in range(3)]
        first, second = gs.trace(model, x), gs.trace(model, y)
        outputs += [first.rerun({"1": second["1"]}).rerun({"3": torch.sin}), first.sweep([{0: y}, {0: y}])]
    assert checksums == []
    model[2].weight.data.norm()
    checksums.clear()
    first.rerun({})
    assert checksums == [model[2].weight.nbytes]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files are mapped")
def test_weights_that_are_mapped_from_a_checkpoint_have_not_escaped(tmp_path, checksums):
    model = mlp(4, 4, 4)
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    run = gs.trace(model, torch.randn(4, 4))
    run.rerun({})
    assert checksums == []
    model[0].weight.detach().numpy().fill(0)
    with stale():
        run.rerun({})


def test_a_weight_on_an_array_has():
    array, model = torch.randn(4, 4).numpy().copy(), mlp(4, 4)
    model[0].weight = nn.Parameter(torch.from_numpy(array))
    run = gs.trace(model, torch.randn(4, 4))
    array[1] = 0
    with stale():
        run.rerun({})


_LAST_SEAL = """
import gc, weakref, torch, graphsurgeon as gs
run = gs.trace(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(4, 4))
storage = weakref.ref(run["0"].data.untyped_storage())
assert "data" in vars(torch.Tensor)
del run
gc.collect()
assert storage() is None and torch.ones(1).data == 1 and "data" not in vars(torch.Tensor)
"""


def test_a_seal_keeps_no_memory_and_its_patches_go_with_it():
    """In a process of its own, since other tests leave runs alive."""
    subprocess.run([sys.executable, "-c", _LAST_SEAL], check=True)


def test_torch_compile_traces_through_the_patches():
    def f(x):
        x.data.mul_(2)
        return x.data + torch.from_numpy(x.numpy() + 1)

    run = gs.trace(torch.sin, x := torch.ones(3))
    assert_close(torch.compile(f, backend="aot_eager", fullgraph=True)(x), f(torch.ones(3)))
    torch.compiler.reset()
    with stale():
        run.rerun({})
