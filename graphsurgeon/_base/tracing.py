"""The trace and the edits that this thread is in."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class _ThisThread(threading.local):
    """What the library has in progress in the current thread."""

    recorder: Any = None
    sharing: Any = None  # The call in progress whose rows are shared.
    following: Any = None  # The call in progress whose ops are put off.
    keeps_values = False  # Whether a sparse derivative is in progress, which holds every value of its call.
    editors: tuple[Any, ...] = ()  # Those of the rewritten modules whose original code is running, outermost first.


local = _ThisThread()


def make_ordinary(value: object) -> None:
    """Make the tensors in it ordinary, in place, if they are shared or put off. A recording needs their memory."""
    if local.sharing is not None:
        local.sharing.made_whole("a recording", "it needs ordinary tensors", value)
    if local.following is not None:
        local.following.need_values("a recording needs values")


def escape_any_trace(what: str) -> None:
    """Tell a trace in progress that its recording will not cover its call, and why."""
    if local.recorder is not None and not local.recorder.builder.depth:
        local.recorder.builder.escape(what)


def outside_any_trace(what: str) -> ExitStack:
    """Escape, and also hide a block from the trace."""
    escape_any_trace(what)
    stack = ExitStack()
    if local.recorder is not None:
        stack.enter_context(local.recorder.builder.paused())
    return stack


@contextmanager
def not_followed(reason: str) -> Iterator[None]:
    """For a block that works on autograd's own graph: all tensors have values, and its ops run at once."""
    if (following := local.following) is not None:
        following.need_values(reason)
    try:
        local.following = None
        yield
    finally:
        local.following = following
