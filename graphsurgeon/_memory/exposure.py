"""Tells a call's stash when memory is handed to code that runs no kernels: NumPy, Triton, or sharding that frees it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphsurgeon import _torch
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.tree import Tree

_watcher = threading.local()


def _exposing(method: Callable[..., Tree]) -> Callable[..., Tree]:
    @functools.wraps(method)
    def exposing(self: Any, *args: Any, **kwargs: Any) -> Any:
        stash = getattr(_watcher, "stash", None)
        if stash is not None and (not isinstance(self, Tensor) or _torch.has_plain_memory(self)):
            stash.expose(self.untyped_storage() if isinstance(self, Tensor) else self)
        return method(self, *args, **kwargs)

    return exposing


_without_hooks = torch.autograd.graph.disable_saved_tensors_hooks


@contextlib.contextmanager
def _stepping_aside(message: str) -> Iterator[None]:
    """`torch.func` refuses to start under saved-tensor hooks."""
    stash, hooks = getattr(_watcher, "stash", None), _torch.saved_tensor_hooks()
    with contextlib.ExitStack() as stack:
        if stash is not None and hooks is not None and hooks[0] == stash.pack:
            stash.uncovered = "`torch.func`"
            ours = torch.autograd.graph.saved_tensors_hooks(*hooks)
            ours.__exit__()
            stack.callback(ours.__enter__)
        with _without_hooks(message):
            yield


_METHODS = [(Tensor, "numpy"), (Tensor, "data_ptr"), (Tensor, "__dlpack__"), (UntypedStorage, "resize_")]
_REPLACEMENTS = [(owner, name, _exposing(getattr(owner, name))) for owner, name in _METHODS]


def _install() -> None:
    for replacement in (*_REPLACEMENTS, (torch.autograd.graph, "disable_saved_tensors_hooks", _stepping_aside)):
        _patches.set(*replacement)


_patches = MonkeyPatches(_install)


@contextlib.contextmanager
def watching_exposure(stash: Any) -> Iterator[None]:
    outer, _watcher.stash = getattr(_watcher, "stash", None), stash
    try:
        with _patches.installed():
            yield
    finally:
        _watcher.stash = outer
