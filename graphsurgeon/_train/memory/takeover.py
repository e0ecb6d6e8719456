"""Inside a call under a budget, the plan takes the place of the model's own `torch.utils.checkpoint` calls."""

import contextlib
import threading
from collections.abc import Iterator

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import checkpoint_bypass
from graphsurgeon._base.patching import MonkeyPatches

_thread = threading.local()


def _applies() -> bool:
    """Not in other threads, nor under hooks that the call has set up itself."""
    hooks = _torch.saved_tensor_hooks()
    return getattr(_thread, "pack", ()) == (hooks and hooks[0])


def _install() -> None:
    _patches.set(*checkpoint_bypass(_applies))


_patches = MonkeyPatches(_install)


@contextlib.contextmanager
def taking_over(pack: object) -> Iterator[None]:
    """`pack` is the hook that saves tensors for the plan, or None."""
    outer = getattr(_thread, "pack", ())
    try:
        _thread.pack = pack
        with _patches.installed():
            yield
    finally:
        _thread.pack = outer
