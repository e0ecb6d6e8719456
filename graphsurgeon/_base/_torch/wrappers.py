"""Private names for tensors without elements, and for meeting their ops above autograd."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
import torch.utils.module_tracker
from torch import Tensor

from graphsurgeon._base._torch import OpOverload, become, set_lazy_bits

_C: Any = torch._C
_KEY = _C.DispatchKey
_AUTOCAST = [key for name, key in _KEY.__members__.items() if name.startswith("Autocast")]

no_function_subclasses = _C.DisableTorchFunctionSubclass
PARAMETER_MARK = "_is_param"
SCRIPT_CALLABLES = _C.ScriptFunction, _C.ScriptMethod
RUN_BACKWARD = "_engine_run_backward"  # In `torch.autograd`. Both `grad` and `backward` look it up when they run.


def _key_set(*keys: Any) -> Any:
    return functools.reduce(lambda a, b: a | b, map(_C.DispatchKeySet, keys))


_AUTOGRAD_KEYS = _key_set(
    _KEY.AutogradFunctionality, _KEY.AutogradOther, _KEY.AutogradNestedTensor, _KEY.ADInplaceOrView
)
_AUTOCAST_KEYS = _key_set(*_AUTOCAST)


class Layers(NamedTuple):
    """The layers of the dispatcher that are off in this thread."""

    off: Any

    @staticmethod
    def now() -> "Layers":
        return Layers(_C._dispatch_tls_local_exclude_set())

    def without_autograd(self) -> "Layers":
        return Layers(self.off | _AUTOGRAD_KEYS)

    def with_autograd(self) -> "Layers":
        return Layers(self.off - _AUTOGRAD_KEYS)

    def without_autocast(self) -> "Layers":
        return Layers(self.off | _AUTOCAST_KEYS)

    def entered(self) -> Any:
        return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), self.off)


@functools.cache
def is_cast(op: OpOverload, device: str) -> bool:
    """Whether autocast has a rule for the op, and so is off inside it."""
    key = next((key for key in _AUTOCAST if key.name.lower() == f"autocast{device}"), None)
    return (
        key is not None
        and _C._dispatch_has_kernel(op.name())
        and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    )


def shell(cls: type, shape: Sequence[int], strides: Sequence[int], like: Any, requires_grad: bool) -> Any:
    """An instance of a tensor subclass that has no elements, and raises if native code asks for their address."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        cls, shape, strides, None, None, like.dtype, torch.strided, like.device, False, requires_grad
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def placed(cls: type, like: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    """A shell whose sizes may be `SymInt`s."""
    tensor: Tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=like.dtype, device=like.device)
    _C._set_throw_on_mutable_data_ptr(tensor)
    if like.is_conj() or like.is_neg():
        set_lazy_bits(tensor, like.is_conj(), like.is_neg())
    return tensor


def move(tensor: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> None:
    """Give a shell other sizes. Call it below autograd."""
    # The inner guard alone would leave the Meta backend switched on.
    with Layers.now().entered(), _C._DisableTorchDispatch(), _C._IncludeDispatchKeyGuard(_KEY.Meta):
        torch.ops.aten.as_strided_.default(tensor, shape, strides, offset)


@contextlib.contextmanager
def without_saved_hooks(but: Any = None) -> Iterator[None]:
    """The hooks `but`, and those under them, stay."""
    popped = []
    try:
        while (hooks := _C._autograd._top_saved_tensors_default_hooks(False)) not in (None, but):
            _C._autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        yield
    finally:
        for hooks in reversed(popped):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def is_below_autograd() -> bool:
    """Whether this runs inside a kernel, as the code of a dispatch mode does."""
    return _C._dispatch_tls_is_dispatch_key_excluded(_KEY.AutogradFunctionality) and not _C.is_inference_mode_enabled()


def is_held(tensor: Any) -> bool:
    """Whether PyTorch itself holds it, as the base of a view or for backward."""
    return tensor._use_count() > 1


def turn_into(tensor: Tensor, other: Tensor) -> bool:
    """Make a shell an ordinary tensor, at the cost of the object `other`, unless PyTorch itself holds one of them."""
    if type(other) is not Tensor or not become(tensor, other):
        return False
    other.__class__, tensor.__class__ = type(tensor), Tensor
    return True


def only_orders_work(function: object) -> bool:
    """Whether it is a hook or a custom Function that reads no gradient: FSDP's, or a FLOP counter's."""
    if getattr(function, "__qualname__", "").startswith("register_multi_grad_hook."):
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(None))
        return any(each is vars(torch.utils.module_tracker) for each in callers)
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp.")


# By this `FlopCounterMode` and its kin learn that backward has reached a module. They read no gradient.
TRACKER_HOOK = torch.utils.module_tracker, "register_multi_grad_hook"
_CHECKPOINT = "_checkpoint_without_reentrant_generator"
Block = Callable[..., Any]
Rebind = Callable[[Block, tuple[Any, ...]], tuple[Block, tuple[Any, ...]]]


def checkpoint_bypass(applies: Callable[[], bool]) -> tuple[Any, str, Block]:
    """A patch under which a non-reentrant checkpoint is a plain call of its block, whenever `applies()`."""
    module = torch.utils.checkpoint
    name = f"{_CHECKPOINT}_impl" if hasattr(module, f"{_CHECKPOINT}_impl") else _CHECKPOINT
    start = getattr(module, name)

    @functools.wraps(start)
    def bypassed(*args: Any, **kwargs: Any) -> Iterator[None]:
        if applies():
            yield
        else:
            yield from start(*args, **kwargs)

    return module, name, bypassed


def checkpoint_patch(rebind: Rebind) -> tuple[Any, str, Block]:
    """A patch under which backward runs a checkpointed block as `rebind(block, args)` says. Forward is as before."""
    module = torch.utils.checkpoint
    if (start := getattr(module, f"{_CHECKPOINT}_impl", None)) is not None:
        return module, f"{_CHECKPOINT}_impl", lambda fn, args, *rest, **more: start(*rebind(fn, args), *rest, **more)
    start = getattr(module, _CHECKPOINT)
    count = inspect.unwrap(start).__code__.co_argcount - 1

    def rebound(fn: Block, /, *given: Any, **kwargs: Any) -> Any:
        fn, args = rebind(fn, given[count:])
        return start(fn, *given[:count], *args, **kwargs)

    return module, _CHECKPOINT, rebound
