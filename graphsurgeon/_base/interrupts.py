"""An exception can land inside the `__enter__` or `__exit__` of a mode or patch, ours or PyTorch's, and leave it on.

Ctrl-C does, and so does whatever a signal handler or a profiler hook raises, such as a timeout.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

from graphsurgeon._base import _torch
from graphsurgeon._base.patching import held_patches, hold_patches
from graphsurgeon._base.tracing import local

P = ParamSpec("P")
T = TypeVar("T")
_SWITCHES = ("__enter__", "__exit__", "close")


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """After any exception, put this thread's modes and patches back as they were before the call."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        handled, modes, patches, grad = sys.exception(), _torch.mode_stacks(), held_patches(), torch.is_grad_enabled()
        tracing = local.recorder, local.editors, local.following
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            chain = list(_chain(error, handled))
            for each in chain:
                _finish_context_managers(each)
            _torch.set_mode_stacks(modes)
            hold_patches(patches)
            local.recorder, local.editors, local.following = tracing
            torch.set_grad_enabled(grad)
            cause = next((each for each in chain if not _torch.is_empty_stack_error(each)), error)
            if cause is not error:  # That only came of cleaning up after the cause.
                raise cause from None
            raise

    return guarded


def _chain(error: BaseException | None, handled: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised in handling, back to the one from before the call."""
    while error is not None and error is not handled:
        yield error
        error = error.__context__


def _finish_context_managers(error: BaseException) -> None:
    """A generator that was left suspended would run its `finally` whenever the traceback goes."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_filename == contextlib.contextmanager.__code__.co_filename and code.co_name in _SWITCHES:
            manager = frame.f_locals.get("self")
            if close := getattr(getattr(manager, "gen", manager), "close", None):
                with contextlib.suppress(Exception):  # Its mode may be off the stack already.
                    close()
