"""The moment at which a custom Function's `apply` makes its context, which no mode sees."""

import functools
from types import SimpleNamespace

from graphsurgeon._base import _torch


@functools.cache
def function_starts() -> SimpleNamespace:
    """Patch its `hear`, which gets each new context.

    The method that calls it stays for good: setting one walks the class of every Function, which takes 0.1 ms.
    """
    starts = SimpleNamespace(hear=lambda ctx: None)
    _torch.BackwardCFunction.__init__ = lambda ctx, *_: starts.hear(ctx)  # type: ignore[method-assign]
    return starts
