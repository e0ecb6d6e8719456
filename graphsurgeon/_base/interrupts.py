"""Ctrl-C can land inside the `__enter__` or `__exit__` of a mode or patch, ours or PyTorch's, and leave it on."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from graphsurgeon import _torch
from graphsurgeon._base.patching import held_patches, hold_patches
from graphsurgeon._base.tracing import local

P = ParamSpec("P")
T = TypeVar("T")


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """After an interrupt, put this thread's modes and patches back as they were before the call."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        handled, modes, patches, grad = sys.exception(), _torch.mode_stacks(), held_patches(), torch.is_grad_enabled()
        tracing = local.recorder, local.editors
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            interrupt = _interrupt_behind(error, handled)
            if interrupt is None:
                raise
            _finish_context_managers(interrupt)
            _torch.set_mode_stacks(modes)
            hold_patches(patches)
            local.recorder, local.editors = tracing
            torch.set_grad_enabled(grad)
            if _torch.is_empty_stack_error(error):  # It only came of cleaning up after the interrupt.
                raise interrupt from None
            raise

    return guarded


def _interrupt_behind(error: BaseException | None, handled: BaseException | None) -> BaseException | None:
    while error is not None and error is not handled:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _finish_context_managers(interrupt: BaseException) -> None:
    """A generator that was left suspended would run its `finally` whenever the traceback goes."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_code.co_filename == contextlib.contextmanager.__code__.co_filename:
            manager = frame.f_locals.get("self")
            if close := getattr(getattr(manager, "gen", manager), "close", None):
                with contextlib.suppress(Exception):  # Its mode may be off the stack already.
                    close()
