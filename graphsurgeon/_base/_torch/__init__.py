"""This folder has every private PyTorch name in use. `tests/test_torch_contracts.py` pins what we assume of each."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch.autograd import profiler_legacy
from torch.autograd.function import BackwardCFunction as BackwardCFunction
from torch.fx.graph import _Namespace
from torch.fx.node import _get_qualified_name
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import _CheckpointFrame

_C: Any = torch._C

AutogradNode: TypeAlias = Any  # A `grad_fn`. Each kind has a class of its own, and PyTorch gives types for none.
CheckpointFrame = _CheckpointFrame
FxNamespace = _Namespace
fx_name = _get_qualified_name
no_function_modes = _C.DisableTorchFunction
with_function_modes = _C._EnableTorchFunction
no_torch_function = _C._disabled_torch_function_impl
no_dispatch_modes = _C._DisableTorchDispatch
any_autocast = _C._is_any_autocast_enabled
count_dispatch_modes = _C._len_torch_dispatch_stack
in_func_transform = _C._are_functorch_transforms_active
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
forward_ad_enabled = torch.autograd.forward_ad._set_fwd_grad_enabled
running_node = _C._current_autograd_node
running_pass = _C._current_graph_task_id
next_sequence_number = _C._autograd._get_sequence_nr
will_run = _C._will_engine_execute_node  # Raises for a leaf whose gradient `autograd.grad` returns.
copy_all = torch._foreach_copy_
MODULE_CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"

_storage_id = _C._storage_id
_IN_PLACE_OR_VIEW = _C.DispatchKey.ADInplaceOrView
_top_saved_hooks = _C._autograd._top_saved_tensors_default_hooks


class KernelMode(TorchDispatchMode):
    """A dispatch mode that leaves alone the process-wide flags of its base, which threads would race on."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports dynamo, which takes a second, and wraps every kernel call.

    def __enter__(self) -> Self:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, and unique while they live."""
    try:
        return _storage_id(tensor)
    except RuntimeError:  # Sparse and opaque layouts have no storage.
        return id(tensor)


def storage_ids(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_storage_id, tensors))
    except RuntimeError:
        return list(map(storage_id, tensors))


def sparse_values(tensor: Tensor) -> Tensor:
    """The dense tensor in which a sparse one keeps its values, or any other tensor itself."""
    if tensor.is_sparse:
        return tensor._values()
    return (
        tensor.values()
        if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
        else tensor
    )


def component_storages(tensor: Tensor) -> list[int]:
    """The storages inside a tensor that is not strided."""
    if tensor.is_sparse:
        return [storage_id(tensor._values()), storage_id(tensor._indices())]
    names = ("values", "offsets", "crow_indices", "col_indices", "ccol_indices", "row_indices")
    found = []
    for name in names:
        with contextlib.suppress(RuntimeError, AttributeError):
            found.append(storage_id(getattr(tensor.detach(), name)()))
    return found


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether its storage, sizes and strides say all about its elements."""
    keys = _C._dispatch_keys(tensor).raw_repr()
    if (found := _PLAIN_KEYS.get(keys)) is None:
        is_wrapper = has_own_dispatch(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor)
        is_empty = tensor.is_meta or tensor._is_zerotensor() or _C._functorch.is_legacy_batchedtensor(tensor)
        found = _PLAIN_KEYS[keys] = is_dense(tensor) and not (is_wrapper or is_empty)
    return found


_PLAIN_KEYS: dict[int, bool] = {}


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor shows it."""
    return _C._storage_Use_Count(storage._cdata) > 1


def set_lazy_bits(tensor: Tensor, is_conj: bool, is_neg: bool) -> None:
    _C._set_conj(tensor, is_conj)
    _C._set_neg(tensor, is_neg)


def alias(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A tensor without history that shares memory and the count of writes, also inside a dispatch mode."""
    with no_dispatch_modes(), _C._SetExcludeDispatchKeyGuard(_IN_PLACE_OR_VIEW, False):
        return tensor.detach() if shape is None or shape == tensor.shape else tensor.detach().view(shape).detach()


def version(tensor: Tensor) -> int:
    """The count of in-place writes that autograd knows of. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor | None]) -> list[int]:
    """`version` of each, and zero for None."""
    try:
        return [0 if tensor is None else tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor is None else version(tensor) for tensor in tensors]


def set_version(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def history_of(tensor: Tensor) -> AutogradNode:
    """`grad_fn`. Like `is_leaf`, that raises for a view from a `no_grad` block once its base has been written."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:
        return True


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def become(tensor: Any, other: Any) -> bool:
    """Make the object `tensor` stand for the new tensor `other`, unless PyTorch itself holds one of them."""
    if any(each._use_count() > 1 for each in (other, tensor)):  # A swap would corrupt their reference counts.
        return False
    try:
        _C._swap_tensor_impl(tensor, other)
    except RuntimeError:  # It is held weakly, as by a profiler that records shapes. Nothing else tells that.
        return False
    return True


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    return _top_saved_hooks(False)


@contextlib.contextmanager
def bare_kernels(links_views: bool = True) -> Iterator[None]:
    """Kernels run as they are written, unseen by autograd. Grad mode is on, or a CPU LSTM would keep no workspace."""
    below = _C._AutoDispatchBelowAutograd if links_views else _C._AutoDispatchBelowADInplaceOrView
    with no_function_modes(), _C._DisableAutocast(), below(), torch.enable_grad():
        yield


@functools.cache
def device_controls() -> list[tuple[Any, str]]:
    """The functions that order or launch a device's work without a kernel. Names that users import lead to these."""
    cuda = torch.cuda
    places = {cuda: "synchronize set_stream", _C: "_cuda_synchronize _cuda_setStream", cuda.CUDAGraph: "replay"}
    places |= {cuda.Stream: "wait_event wait_stream synchronize", cuda.Event: "record wait synchronize"}
    places |= {torch.accelerator: "synchronize set_stream"}
    return [(owner, name) for owner, names in places.items() for name in names.split() if hasattr(owner, name)]


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def placeholder_like(cls: type, like: Any) -> Any:
    """An instance of a tensor subclass that has no elements of its own."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)


def is_composite(op: OpOverload) -> bool:
    """Whether the op is a sequence of other ops wherever it has no kernel. Modes meet that under `inference_mode`."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return _C._dispatch_has_kernel(name) and has(name, "CompositeImplicitAutograd")


def devices_with_kernels(op: OpOverload) -> frozenset[str]:
    has = _C._dispatch_has_kernel_for_dispatch_key
    return frozenset(key.lower() for key in ("CPU", "CUDA", "MPS", "XPU") if has(op.name(), key))


def call_composite(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def bare_op(op: Any) -> Any:
    """The op without its Python wrapper."""
    return op._op if type(op) is OpOverload else op


def schema_arguments(op: OpOverload) -> list[torch.Argument]:
    return op._schema.arguments


@functools.cache
def signature(op: OpOverload) -> list[tuple[str, str]]:
    """The name and type of each argument."""
    return [(argument.name, str(argument.type)) for argument in schema_arguments(op)]


def cpu_allocations(work: Callable[[], object]) -> list[int] | None:
    """The bytes of each allocation, and negated of each release, that `work` makes. None under another profiler.

    The newer profiler logs to stderr, and takes a second to start.
    """
    if _C._autograd._profiler_enabled():
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = profiler_legacy.profile(profile_memory=True).config()
    _C._autograd._enable_profiler_legacy(config)
    try:
        work()
    finally:
        threads = _C._autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"]


def kind_of_saved_hooks(pack: object) -> str:
    """Whose pack hook this is: "checkpoint" for a checkpointed block, "internal" for PyTorch's other machinery."""
    name = getattr(pack, "__qualname__", "")
    if name.startswith("_checkpoint_hook."):
        return "checkpoint"
    return "internal" if name.startswith(("_recomputation_hook.", "_swap_with_cloned.")) else "other"


def is_checkpoints_own(function: type) -> bool:
    """Whether it is the Function in which `checkpoint` keeps its inputs on torch 2.11. It computes nothing."""
    return (function.__module__, function.__name__) == ("torch.utils.checkpoint", "_NoopSaveInputs")


def in_custom_function() -> bool:
    """Whether this runs inside a custom Function's `forward`, which alone turns off forward-mode AD."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, forward-mode AD or a custom Function."""
    return in_func_transform() or in_forward_ad() or in_custom_function()


def is_packed_weights(value: Any) -> bool:
    """Whether it holds a quantized layer's weights, which never change."""
    return type(value) is _C.ScriptObject and ".classes.quantized." in value._type().qualified_name()


def has_own_dispatch(tensor: Tensor) -> bool:
    return has_own_dispatch_type(type(tensor))


def has_own_dispatch_type(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The very table that autograd calls them from."""
    return tensor._backward_hooks or {}


def fake_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True


takes_default_device = _device_constructors().__contains__


def default_device() -> torch.device | None:
    """The one that `torch.device` or `torch.set_default_device` has set, if any."""
    return next((mode.device for mode in reversed(mode_stacks()[0]) if type(mode) is DeviceContext), None)


def foreign_function_mode() -> TorchFunctionMode | None:
    """One that does more than to set the default device."""
    return next((mode for mode in mode_stacks()[0] if type(mode) is not DeviceContext), None)


def is_custom_op(func: object) -> bool:
    name = func.name() if isinstance(func, OpOverload) else getattr(func, "_qualified_op_name", "aten::")
    return not name.startswith("aten::")


def is_higher_order(func: object) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


@contextlib.contextmanager
def without_function_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Take `mode` off the stack for a block, if it is on top."""
    count = _C._len_torch_function_stack()
    on_top = count > 0 and _C._get_function_stack_at(count - 1) is mode
    if on_top:
        _C._pop_torch_function_stack()
    try:
        yield
    finally:
        if on_top:
            _C._push_on_torch_function_stack(mode)


def mode_stacks() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, from the bottom up."""
    return (
        list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))),
        list(map(_C._get_dispatch_stack_at, range(count_dispatch_modes()))),
    )


@contextlib.contextmanager
def without_modes(but: Sequence[Any] = ()) -> Iterator[None]:
    """`but` has dispatch modes that are to be on."""
    stacks = mode_stacks()
    try:
        set_mode_stacks(([], list(but)))
        yield
    finally:
        set_mode_stacks(stacks)


def set_mode_stacks(stacks: tuple[list[Any], list[Any]]) -> None:
    if mode_stacks()[1] != stacks[1]:
        while count_dispatch_modes():
            _C._pop_torch_dispatch_stack(None)
        for mode in stacks[1]:
            _C._push_on_torch_dispatch_stack(mode)
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in stacks[0]:
        _C._push_on_torch_function_stack(mode)


def is_empty_stack_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "pop from empty mode stack" in str(error)
