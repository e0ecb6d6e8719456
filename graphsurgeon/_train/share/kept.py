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

from graphsurgeon._base._torch import wrappers
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.patching import MonkeyPatches

_HOLDER = -1  # In place of a thread, since any may let go of the last such tensor.


class _Watched:
    """Tensors for whose sake some patches are in place."""

    def __init__(self, install: Callable[[], None]) -> None:
        self.patches = MonkeyPatches(install)
        self._refs: dict[int, weakref.ref[Tensor]] = {}

    def add(self, tensor: Tensor) -> None:
        self._refs[id(tensor)] = weakref.ref(tensor, functools.partial(self._forget, id(tensor)))
        self.patches.hold(_HOLDER, (_HOLDER,))

    def _forget(self, key: int, _: object) -> None:
        self._refs.pop(key, None)
        if not self._refs:
            self.patches.hold(_HOLDER, ())

    def check(self, tensor: object, what: str) -> None:
        if id(tensor) in self._refs:
            _refuse(what)


def _refuse(what: str) -> None:
    raise GraphSurgeonError(
        f"Cannot use `{what}` ({user_line()}) on this tensor: gs.share went on with its distinct rows, so it has no "
        "gradient for each copy. Call `retain_grad()` on it before it is used, as in a forward hook, or call the "
        "original module."
    )


class Bypassed(torch.autograd.Function):
    """The `grad_fn` of such a tensor. It takes no hooks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.is_bypassed = True
        ctx.register_hook = ctx.register_prehook = lambda hook: _refuse("grad_fn")
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _patch_asking() -> None:
    run_backward = getattr(torch.autograd, wrappers.RUN_BACKWARD)

    def checked_backward(*args: Any, **kwargs: Any) -> Any:
        for tensor in (args[4] if len(args) > 4 else kwargs.get("inputs")) or ():
            BYPASSED.check(tensor, "torch.autograd.grad")
            if getattr(getattr(tensor, "node", None), "is_bypassed", False):
                _refuse("torch.autograd.grad")
        return run_backward(*args, **kwargs)

    BYPASSED.patches.set(torch.autograd, wrappers.RUN_BACKWARD, checked_backward)
    for name in ("retain_grad", "register_hook"):
        BYPASSED.patches.set(Tensor, name, _checked(getattr(Tensor, name)))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not any(map(wrappers.only_orders_work, args)):
            BYPASSED.check(tensor, method.__name__)
        return method(tensor, *args, **kwargs)

    return checked


def _patch_grad() -> None:
    grad: Any = Tensor.grad

    def checked(tensor: Tensor) -> Tensor | None:
        FORMER_LEAVES.check(tensor, ".grad")
        return grad.__get__(tensor)

    FORMER_LEAVES.patches.set(Tensor, "grad", property(checked, grad.__set__, grad.__delete__))


BYPASSED = _Watched(_patch_asking)
FORMER_LEAVES = _Watched(_patch_grad)  # The call made them require grad, and their gradients went to their rows.
