"""The switches that change what an op does without being among its arguments."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.backends import attention_backends, backend_flags, set_backend_flags

_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)
_ANY_AUTOCAST_SEES_ALL = set(_DEVICES) <= {"cpu", "cuda", "xpu"}


class Modes(NamedTuple):
    """The settings that an op ran under, such as grad mode and autocast, which can be entered again."""

    grad: bool
    inference: bool
    dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype, bool], ...]  # Device, dtype and caching, where it is on.
    saved_hooks: tuple[Any, Any] | None
    backends: tuple[Any, ...]  # As `backend_flags` gives them.
    attention: tuple[SDPBackend, ...] | None = None  # Noted only for the nodes that may use it.
    region: int | None = None  # Which checkpointed block this is in. Only rewritten modules act on it.

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            self.enter(stack)
            yield

    def enter(self, stack: ExitStack) -> None:
        """Switch to these modes until `stack` closes."""
        if self.inference != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(self.inference))
        if self.grad != torch.is_grad_enabled():
            stack.enter_context(torch.set_grad_enabled(self.grad))
        if self.dtype != torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)
        if self.backends != (flags := backend_flags()):
            stack.callback(set_backend_flags, flags)
            set_backend_flags(self.backends)
        ambient = _autocast()
        if self.autocast != ambient:
            for device, _, _ in ambient:
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype, cache in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=cache))
        if self.saved_hooks is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.saved_hooks))
        if self.attention is not None and self.attention != attention_backends():
            stack.enter_context(torch.nn.attention.sdpa_kernel(list(self.attention), set_priority=True))


@contextmanager
def plain_kernels() -> Iterator[None]:
    """For the library's own arithmetic, which must record no history and feel no autocast."""
    with torch.no_grad(), without_autocast():
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device, _, _ in _autocast():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _autocast() -> tuple[tuple[str, torch.dtype, bool], ...]:
    if _ANY_AUTOCAST_SEES_ALL and not _torch.any_autocast():
        return ()
    cache = torch.is_autocast_cache_enabled()
    return tuple((d, torch.get_autocast_dtype(d), cache) for d in _DEVICES if torch.is_autocast_enabled(d))


def is_checkpoints(hooks: tuple[Any, Any] | None) -> bool:
    """Whether these saved-tensor hooks are those of a checkpointed block, perhaps wrapped by `check_writes`."""
    return (
        hooks is not None
        and _torch.kind_of_saved_hooks((getattr(hooks[0], "checked", None) or hooks)[0]) == "checkpoint"
    )


def current_modes(attention: bool = False, backends: tuple[Any, ...] | None = None) -> tuple[Any, ...]:
    """The fields of `Modes`, as a plain tuple because this runs for every op."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        _autocast(),
        _torch.saved_tensor_hooks(),
        backends or backend_flags(),
        attention_backends() if attention else None,
    )
