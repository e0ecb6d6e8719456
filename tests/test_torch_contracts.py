"""What we assume of PyTorch beyond its documentation. A failure here says which assumption a release broke."""

import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import memory
from graphsurgeon._base._torch.backends import attention_backends, without_vendor_kernels
from graphsurgeon._base._torch.grad_nodes import (
    function_of,
    held_values,
    output_metas,
    output_shape,
    packed_value,
    sequence_number,
)
from graphsurgeon._graphs.autograd.history import HistoryCheck, twin
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.facts import FACTS
from tests.oracle import kernels_run_by

aten = torch.ops.aten


def test_an_alias_made_in_a_dispatch_mode_counts_the_same_writes():
    original, made = torch.ones(2, requires_grad=True).exp(), []

    class Aliasing(_torch.KernelMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            made.append(_torch.alias(original))
            return op(*args)

    with Aliasing():
        original.neg()
    original.add_(1)
    assert (_torch.version(made[0]), made[0].requires_grad, made[0].data_ptr()) == (1, False, original.data_ptr())


def test_storage_ids_follow_views():
    x = torch.ones(4)
    assert _torch.storage_id(x) == _torch.storage_id(x.data[1:]) != _torch.storage_id(x.clone())


def test_a_function_makes_its_context_in_the_callers_grad_mode_before_it_looks_up_forward(monkeypatch):
    events = []

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)

    def starts(ctx):
        events.append((function_of(ctx), torch.is_grad_enabled()))
        Probe.forward = staticmethod(lambda ctx, x: events.append(made := x + 2) or made)

    apply = Probe.apply
    monkeypatch.setattr(_torch.BackwardCFunction, "__init__", starts)
    output = apply(torch.zeros(1, requires_grad=True))
    assert events[0] == (Probe, True)
    assert events[1] is output


def test_modules_are_called_through_one_method(monkeypatch):
    monkeypatch.setattr(nn.Module, _torch.MODULE_CALL, lambda module, x: "patched")
    assert nn.Tanh()(torch.ones(1)) == "patched"


def test_function_modes_see_getters_and_autograd_grad():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones((), requires_grad=True)
    with Spy() as spy:
        torch.autograd.grad(x, x), x.shape
        with _torch.without_function_mode(spy):
            x.sin()
    assert seen == [torch.autograd.grad, torch.Tensor.shape.__get__]


def test_batch_norm_writes_without_a_version():
    norm = nn.BatchNorm1d(2)
    before = _torch.version(norm.running_mean)
    norm(torch.randn(3, 2)).sum().backward()
    assert _torch.version(norm.running_mean) == before
    assert FACTS.of(aten.native_batch_norm.default).statistics
    assert not FACTS.of(aten.native_batch_norm_backward.default).statistics


def test_random_kernels_say_so():
    for op in (aten.bernoulli_.float, aten.rrelu_with_noise.default, aten._scaled_dot_product_flash_attention.default):
        assert FACTS.of(op).random
    assert not FACTS.of(aten.mm.default).random


def test_composite_ops_are_opened_under_inference_mode():
    with torch.inference_mode(), Audit() as audit:
        nn.functional.linear(torch.ones(2, 3), torch.ones(4, 3))
    assert [cost.packet for cost in audit.costs] == [aten.mm]


def test_disabling_dispatch_hides_kernels():
    def hidden():
        with _torch.no_dispatch_modes():
            torch.ones(1)

    assert not kernels_run_by(hidden)


@pytest.mark.parametrize(
    "use", [torch.sin, lambda x: x[torch.tensor([0])], lambda x: nn.functional.layer_norm(x, (2,))]
)
def test_freed_history_shows_without_a_backward(use):
    y = use(torch.ones(2, requires_grad=True))
    check = HistoryCheck(())
    y.sum().backward(retain_graph=True)
    assert check.intact(y)
    assert check.still_holds()
    y.sum().backward()
    assert not check.still_holds()
    assert not HistoryCheck(()).intact(y)


def test_one_object_can_become_a_twin_with_the_same_history():
    real = torch.ones(2, requires_grad=True) * 2
    other = real[...]
    _torch.become(other, twin(real))
    assert other.grad_fn is real.grad_fn
    other.detach().add_(1)
    assert (real.tolist(), _torch.version(real)) == ([3, 3], 1)


def test_a_backward_pass_and_its_running_node_can_be_seen():
    seen = []
    hooks = (lambda tensor: [tensor.detach()], lambda packed: seen.append((packed, _torch.running_node())) or packed[0])
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        y = torch.ones((), requires_grad=True).sin()
    y.register_hook(lambda _: seen.append((_torch.running_pass() >= 0, _torch.backward_keeps_graph())))
    y.backward(retain_graph=True)
    assert seen == [(True, True), (packed_value(y.grad_fn, "self"), y.grad_fn)]


def test_a_checkpoints_hooks_can_be_told_from_others():
    kinds = []

    def block(x):
        kinds.append(_torch.kind_of_saved_hooks(_torch.saved_tensor_hooks()[0]))
        return x.sin()

    torch.utils.checkpoint.checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert kinds == ["checkpoint", "internal"]


def test_versions_can_be_put_back():
    x = torch.ones(1).add_(1)
    _torch.set_version(x, 0)
    assert _torch.version(x) == 0


def test_attention_backends_and_saved_tensor_hooks_can_be_read():
    backend = torch.nn.attention.SDPBackend.MATH
    with torch.nn.attention.sdpa_kernel(backend), torch.autograd.graph.saved_tensors_hooks(abs, abs):
        assert (attention_backends(), _torch.saved_tensor_hooks()) == ((backend,), (abs, abs))
    assert _torch.saved_tensor_hooks() is None


def test_autograd_nodes_tell_their_order_shapes_and_saved_tensors():
    x, count = torch.ones(2, requires_grad=True), _torch.next_sequence_number()
    node = x.sin().grad_fn
    assert (sequence_number(node), output_metas(node)) == (count, ([(2,)], [torch.float32]))
    assert held_values(node, "self")[0].data_ptr() == x.data_ptr()


def test_cpu_allocations_can_be_listed():
    assert _torch.cpu_allocations(lambda: torch.empty(100).sum().item())[0] == 400


def test_an_autograd_node_can_be_called_and_leaves_broadcast_dimensions_to_the_engine():
    bias = torch.ones(3, requires_grad=True)
    node = (torch.ones(2, 3) * bias).grad_fn
    assert node(torch.ones(2, 3))[1].shape == (2, 3)
    assert output_shape(*node.next_functions[1]) == (3,)


def test_a_recurrent_layer_runs_as_plain_ops_without_vendor_kernels():
    before = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    with without_vendor_kernels():
        output = torch.nn.LSTM(2, 2)(torch.ones(3, 1, 2))[0]
    assert "Stack" in output.grad_fn.name()
    assert (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled) == before


def test_gradient_hooks_show_on_their_tensor():
    weight = torch.ones(1, requires_grad=True)
    with weight.register_hook(torch.neg):
        assert _torch.has_gradient_hooks(weight)
    assert not _torch.has_gradient_hooks(weight)


def test_backward_says_which_nodes_it_will_run_and_whether_it_keeps_the_graph():
    a, b = (torch.ones(1, requires_grad=True) for _ in "ab")
    result, seen = a * b, []
    nodes = [node for node, _ in result.grad_fn.next_functions]
    result.register_hook(lambda _: seen.append([*map(_torch.will_run, nodes), _torch.backward_keeps_graph()]))
    result.backward(inputs=[b], retain_graph=True)
    result.backward()
    assert seen == [[False, True, True], [True, True, False]]


def test_bare_kernels_record_no_history_and_ignore_autocast():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), _torch.bare_kernels():
        result = aten.mm.default(x, x)
    assert (result.grad_fn, result.dtype) == (None, torch.float32)


def test_autograd_calls_hooks_from_their_table():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append("old"))
    hooks = _torch.gradient_hooks(x)
    hooks[next(iter(hooks))] = lambda _: seen.append("new")
    x.backward()
    assert seen == ["new"]


def test_a_storage_keeps_its_python_object_while_it_lives():
    x = torch.ones(2)
    storage = weakref.ref(x.untyped_storage())
    assert storage() is x.untyped_storage()
    del x
    assert storage() is None


def test_forward_mode_shows():
    with torch.autograd.forward_ad.dual_level():
        assert _torch.in_forward_ad()
    assert not _torch.in_forward_ad()


def test_a_storage_counts_the_tensors_on_it():
    x = torch.ones(4)
    storage = x.untyped_storage()
    assert (memory.key_of(storage), memory.count_tensors_on(storage)) == (_torch.storage_id(x), 1)
    aliases = [x.data, x[1:], x.detach(), torch.from_dlpack(x.detach())]
    assert memory.count_tensors_on(storage) == 1 + len(aliases) and storage.resizable()
    aliases[0].zero_(), aliases[3].zero_()
    assert _torch.version(x) == 0
    x.numpy()
    assert not storage.resizable() and not torch.from_numpy(x.numpy()).untyped_storage().resizable()


def test_the_ways_out_of_a_tensors_memory_are_there_to_patch():
    names = {name for _, name in (*memory.RAW_ACCESS, *memory.UNCOUNTED, *memory.FUSED_STEPS, *memory.COLLECTIVES)}
    assert names >= {"numpy", "_to_dlpack", "to_dlpack", "data_ptr", "fill_", "_fused_adam_", "broadcast", "allreduce"}
    x = torch.ones(2)
    assert memory.address_of(x.untyped_storage()) == memory.DATA.__get__(x).data_ptr()
