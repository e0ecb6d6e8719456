"""The private parts of `torch.func` that a followed call takes over. `tests/compile/test_forward_func.py` pins them."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms

_FUNCTORCH: Any = torch._C._functorch
_JACREV = torch.func.jacrev(lambda: None).__code__

MODULE: Any = eager_transforms
# What `jacrev` calls for its function's result, what it and `jacfwd` call for the rows of an identity matrix and to
# map over those, and what `grad` calls.
VJP, BASIS, VMAP, GRAD = "_vjp_with_argnums", "_chunked_standard_basis_for_", "vmap", "grad_and_value_impl"


@contextlib.contextmanager
def allowing_saved_hooks() -> Iterator[None]:
    """`grad` and `vjp` forbid them, also for work that is done outside of the transform."""
    autograd: Any = torch._C._autograd
    message = autograd._saved_tensors_hooks_get_disabled_error_message()
    try:
        autograd._saved_tensors_hooks_enable()
        yield
    finally:
        if message is not None:
            autograd._saved_tensors_hooks_disable(message)


def plain_vmap_level() -> int | None:
    """None unless the one transform around this is a `vmap` that allows no random draws."""
    stack = _FUNCTORCH.get_interpreter_stack() or []
    if len(stack) != 1 or stack[0].key() != _FUNCTORCH.TransformType.Vmap:
        return None
    is_plain = _FUNCTORCH.CVmapInterpreterPtr(stack[0]).randomness() == _FUNCTORCH.RandomnessType.Error
    return stack[0].level() if is_plain else None


def unbatched(value: Any) -> tuple[Any, int | None]:
    """The tensor that holds all samples, and the dimension that they lie along."""
    if isinstance(value, Tensor) and _FUNCTORCH.is_batchedtensor(value):
        return _FUNCTORCH.get_unwrapped(value), _FUNCTORCH.maybe_get_bdim(value)
    return value, None


def batched(whole: Tensor, level: int) -> Tensor:
    return _FUNCTORCH._add_batch_dim(whole, 0, level)


def batched_like(sample: Tensor, whole: Tensor) -> Tensor:
    return _FUNCTORCH._add_batch_dim(whole, _FUNCTORCH.maybe_get_bdim(sample), _FUNCTORCH.maybe_get_level(sample))


def is_whole_jacrev(frame: types.FrameType) -> bool:
    """Whether this is the frame of a function that `jacrev` made, and it takes all rows at once."""
    return frame.f_code is _JACREV and frame.f_locals["chunk_size"] is None


def jacfwd_call(mapped: Any) -> tuple[Any, tuple[Any, ...], Any, bool] | None:
    """The function, arguments, `argnums` and `has_aux`, if this is what `jacfwd` maps over its basis."""
    if getattr(mapped, "__name__", None) != "push_jvp":
        return None
    cells = dict(zip(mapped.__code__.co_freevars, mapped.__closure__, strict=True))
    func, args, argnums, has_aux = (cells[name].cell_contents for name in ("func", "args", "argnums", "has_aux"))
    return func, args, argnums, has_aux
