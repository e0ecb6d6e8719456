"""Tensors that outlive their sharing. One whose rows fed later work is not on the path of that work's gradient.

Asking for a gradient at it would give only a part, so that raises. Nothing else is different about it, and so what asks
is patched, for as long as any such tensor lives.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._errors import GraphSurgeonError, user_line
from graphsurgeon._torch import wrappers

_bypassed: dict[int, Any] = {}  # By id: a weak reference, and the history that it had.
_HOLDER = -1  # In place of a thread, since any may let go of the last such tensor.


def refuse_gradient(what: str) -> None:
    raise GraphSurgeonError(
        f"Cannot use `{what}` ({user_line()}) on this tensor: gs.share went on with its distinct rows, so it has no "
        "gradient for each copy. Call `retain_grad()` on it before it is used, in a forward hook, or call the original."
    )


def mark_bypassed(tensor: Tensor) -> None:
    key = id(tensor)
    _bypassed[key] = weakref.ref(tensor, lambda _: _forget(key))
    _patches.hold(_HOLDER, (_HOLDER,))


def _forget(key: int) -> None:
    _bypassed.pop(key, None)
    if not _bypassed:
        _patches.hold(_HOLDER, ())


def _install() -> None:
    run_backward = getattr(torch.autograd, wrappers.RUN_BACKWARD)

    def checked_backward(*args: Any, **kwargs: Any) -> Any:
        if any([id(each) in _bypassed for each in (args[4] if len(args) > 4 else kwargs.get("inputs")) or ()]):
            refuse_gradient("torch.autograd.grad")
        return run_backward(*args, **kwargs)

    _patches.set(torch.autograd, wrappers.RUN_BACKWARD, checked_backward)
    for name in ("retain_grad", "register_hook"):
        _patches.set(Tensor, name, _checked(getattr(Tensor, name), name))


def _checked(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if id(tensor) in _bypassed and not any(map(wrappers.only_orders_work, args)):
            refuse_gradient(name)
        return method(tensor, *args, **kwargs)

    return checked


_patches = MonkeyPatches(_install)


class FormerLeaf(Tensor):
    """The call made it require grad, and its gradient went to its distinct rows."""

    __torch_function__ = _torch.no_torch_function

    @property
    def grad(self) -> Any:  # type: ignore[override]
        refuse_gradient(".grad")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_().__reduce_ex__(protocol)
