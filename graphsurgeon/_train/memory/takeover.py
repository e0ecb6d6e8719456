"""Inside a call under a budget, the plan replaces the model's own checkpoints, and steps aside for `torch.func`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import checkpoint_bypass
from graphsurgeon._base.patching import MonkeyPatches

_thread = threading.local()
_without_hooks = torch.autograd.graph.disable_saved_tensors_hooks


def _applies() -> bool:
    """Not in other threads, nor under hooks that the call has set up itself."""
    hooks = _torch.saved_tensor_hooks()
    return getattr(_thread, "pack", ()) == (hooks and hooks[0])


@contextlib.contextmanager
def _stepping_aside(message: str) -> Iterator[None]:
    """`torch.func` refuses to start under saved-tensor hooks."""
    with contextlib.ExitStack() as stack:
        if _applies() and (hooks := _torch.saved_tensor_hooks()) is not None:
            hooks[0].__self__.uncovered = "`torch.func`"
            ours = torch.autograd.graph.saved_tensors_hooks(*hooks)
            ours.__exit__()
            stack.callback(ours.__enter__)
        with _without_hooks(message):
            yield


def _install() -> None:
    _patches.set(*checkpoint_bypass(_applies))
    _patches.set(torch.autograd.graph, "disable_saved_tensors_hooks", _stepping_aside)


_patches = MonkeyPatches(_install)


@contextlib.contextmanager
def taking_over(pack: Any) -> Iterator[None]:
    """`pack` is the method by which a stash saves tensors, or None."""
    outer = getattr(_thread, "pack", ())
    try:
        _thread.pack = pack
        with _patches.installed():
            yield
    finally:
        _thread.pack = outer
