"""Tells a call's stash when memory is handed to code that runs no kernels: NumPy, Triton, or sharding that frees it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.seals import Route, listening

_watcher = threading.local()


def _expose(route: Route, value: Tensor | UntypedStorage) -> None:
    stash = _watcher.stash
    if isinstance(value, UntypedStorage) or (isinstance(value, Tensor) and _torch.has_plain_memory(value)):
        with _torch.no_function_modes():
            storage = value.untyped_storage() if isinstance(value, Tensor) else value
        stash.expose(storage) if route is Route.RAW else stash.aliased.add(id(storage))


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


def _install() -> None:
    _patches.set(torch.autograd.graph, "disable_saved_tensors_hooks", _stepping_aside)


_patches = MonkeyPatches(_install)


@contextlib.contextmanager
def watching_exposure(stash: Any) -> Iterator[None]:
    outer, _watcher.stash = getattr(_watcher, "stash", None), stash
    try:
        with _patches.installed(), listening(_expose):
            yield
    finally:
        _watcher.stash = outer
