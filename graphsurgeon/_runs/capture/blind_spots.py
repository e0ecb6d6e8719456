"""What no function mode sees: a custom Function's `apply`, and the choice of a fused attention layer.

Recording, sharing and following all need these patches. They hold one set together, since with a set each, a thread
that ended first would take off those of another.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import function_of
from graphsurgeon._base._torch.wrappers import SCRIPT_CALLABLES
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree

STAND_IN_KINDS: list[Any] = []  # Each `StandIns` adds itself.
_wrapped: set[type] = set()


@functools.cache
def function_starts() -> SimpleNamespace:
    """Patch its `hear`, which gets each new context.

    The method that calls it stays for good: setting one walks the class of every Function, which takes 0.1 ms.
    """
    starts = SimpleNamespace(hear=lambda ctx: None)
    _torch.BackwardCFunction.__init__ = lambda ctx, *_: starts.hear(ctx)  # type: ignore[method-assign]
    return starts


def _hear(ctx: _torch.AutogradNode) -> None:
    """`Function.apply` makes its context first, while the caller's grad mode still shows, and then looks up `forward`.

    `apply` itself cannot be patched: users keep it under other names, and from torch 2.14 it is native.
    """
    if _torch.is_checkpoints_own(function := function_of(ctx)):
        return
    with _patches.lock:
        if _patches.blocks and function not in _wrapped:
            _wrapped.add(function)
            _patches.set(function, "forward", staticmethod(_watched(function, function.forward)))
    for kind in STAND_IN_KINDS:
        kind.function_starts()
    if local.recorder is not None and not local.recorder.builder.depth:
        local.recorder.function_starts(ctx)


def _watched(function: Any, forward: Callable[..., Tree]) -> Callable[..., Tree]:
    @functools.wraps(forward)
    def watched(*args: Tree, **kwargs: Tree) -> Tree:
        if local.recorder is not None and local.recorder.starting is not None:
            return local.recorder.function_call(forward, args, kwargs)
        for kind in STAND_IN_KINDS:
            if kind.takes(function, args, kwargs):
                return kind.applied_again(function, args, kwargs)
        return forward(*args, **kwargs)

    return watched


def _on_real_tensors(call: Callable[..., Tree]) -> Callable[..., Tree]:
    """Optimized TorchScript makes autograd nodes of its own, which would be linked to stand-ins."""

    def on_real(script: Any, /, *args: Any, **kwargs: Any) -> Tree:
        for kind in STAND_IN_KINDS:
            if kind.mode() is not None:
                args, kwargs = kind.made_real((args, kwargs))
        return call(script, *args, **kwargs)

    return on_real


def _without_our_modes(has_torch_function: Callable[[Iterable[object]], bool]) -> Callable[[Iterable[object]], bool]:
    """Attention layers leave their fused path under any function mode. In an encoder, its padded positions differ."""

    def has_other_torch_function(tensors: Iterable[object]) -> bool:
        caller = sys._getframe(1)
        if not caller.f_globals["__name__"].startswith("torch.nn.modules."):
            return has_torch_function(tensors)
        if any([editor.needs_children for editor in local.editors]):
            return True
        if caller.f_code is nn.TransformerEncoder.forward.__code__:
            ours = tuple([kind.cls for kind in STAND_IN_KINDS if kind.mode() is not None])
            tensors = [each for each in tensors if not isinstance(each, ours)]
        with ExitStack() as stack:
            for mode in reversed(_torch.mode_stacks()[0]):
                if mode in (local.recorder, local.sharing, local.following):
                    stack.enter_context(_torch.without_function_mode(mode))
            return has_torch_function(tensors)

    return has_other_torch_function


def _install() -> None:
    _patches.set(function_starts(), "hear", _hear)
    _patches.undo.append(_wrapped.clear)
    _patches.set(torch.overrides, "has_torch_function", _without_our_modes(torch.overrides.has_torch_function))
    for script in SCRIPT_CALLABLES:
        _patches.set(script, "__call__", _on_real_tensors(script.__call__))


_patches = MonkeyPatches(_install)
covering_blind_spots = _patches.installed
