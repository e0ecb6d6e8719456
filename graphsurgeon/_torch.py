"""Every private PyTorch name that we use. `tests/test_torch_contracts.py` pins what we assume of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch.autograd.function import BackwardCFunction as BackwardCFunction
from torch.fx.graph import _Namespace
from torch.fx.node import _get_qualified_name
from torch.nn.attention import _cur_sdpa_kernel_backends
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

FxNamespace = _Namespace
fx_name = _get_qualified_name
no_function_modes = _C.DisableTorchFunction
no_dispatch_modes = _C._DisableTorchDispatch
any_autocast = _C._is_any_autocast_enabled
in_func_transform = _C._are_functorch_transforms_active
is_copy_on_write = _C._is_cow_tensor
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
MODULE_CALL = "_call_impl"

_storage_id = _C._storage_id
_lazy_clone = torch._lazy_clone
_top_saved_hooks = _C._autograd._top_saved_tensors_default_hooks


class KernelMode(TorchDispatchMode):
    """A dispatch mode that leaves alone the process-wide flags of its base, which threads would race on."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports dynamo, which takes a second, and wraps every kernel call.

    def __enter__(self) -> Any:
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


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares memory until either side is written."""
    if tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized:
        try:
            return _lazy_clone(tensor)
        except RuntimeError:  # Memory that PyTorch does not own, such as a NumPy array's.
            pass
    return tensor.clone()


def version(tensor: Tensor) -> int:
    """The count of in-place writes that autograd knows of. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def become(tensor: Tensor, other: Tensor) -> None:
    """Make the Python object `tensor` stand for what `other` is. `other` must not be used again."""
    _C._swap_tensor_impl(tensor, other)


def is_held_by_torch(tensor: Tensor) -> bool:
    return tensor._use_count() > 1


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    return _top_saved_hooks(False)


def attention_backends() -> tuple[Any, ...]:
    """The enabled attention backends, in order of priority."""
    return tuple(_cur_sdpa_kernel_backends(with_priority=True))


def is_composite(op: OpOverload) -> bool:
    """Whether the op is only a sequence of other ops. Modes meet these under `inference_mode` alone."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return _C._dispatch_has_kernel(name) and has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def call_composite(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def schema_arguments(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def function_of(ctx: Any) -> Any:
    """The custom Function that an autograd node belongs to."""
    return ctx._forward_cls


def saved_slots(node: Any) -> list[str]:
    """The names under which an autograd node keeps tensors for backward."""
    return [name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")]


def raw_saved(node: Any, name: str) -> Any:
    """A handle on a saved tensor, or a tuple of them. Its `.data` is None once backward has freed it."""
    return getattr(node, "_raw_saved_" + name)


def unpack_saved(node: Any, name: str) -> Any:
    return node.saved_tensors if name == "tensors" and hasattr(node, "_forward_cls") else getattr(node, "_saved_" + name)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def has_global_forward_hooks() -> bool:
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)


def fake_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True  # type: ignore[attr-defined]


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


@contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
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
