"""What no mode shows to those who hand out stand-ins: tensors that have a shape, and no elements or history.

No mode sees a custom Function's `apply`, and by the time that `forward` starts it has linked its node to the stand-ins.
So it is applied again, inside, to the real tensors. The results go out in stand-ins, on which the outer `apply` can set
what it likes.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import SCRIPT_CALLABLES
from graphsurgeon._base.patching import MonkeyPatches, compiler_paused
from graphsurgeon._base.tree import Tree
from graphsurgeon._runs.capture.contexts import function_starts

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Tree]


class StandIns(MonkeyPatches):
    """The patches for stand-ins of one `kind`, whose function mode in this thread is `mode()`."""

    def __init__(
        self,
        kind: type,
        mode: Callable[[], Any],
        apply: Apply,
        made_real: Callable[[Tree], Tree],
        is_wanted: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        """`apply(function, args, kwargs)` stands for a Function that is given one, or that `is_wanted` anyway."""
        super().__init__(self._patch)
        self._kind, self._mode, self._apply, self._caller = kind, mode, apply, threading.local()
        self._made_real, self._is_wanted = made_real, is_wanted
        self._wrapped: set[type] = set()

    @contextmanager
    def handed_out(self) -> Iterator[None]:
        with self.installed(), compiler_paused():
            yield

    @contextmanager
    def passing(self, function: Any) -> Iterator[None]:
        """For a block in which `apply` calls the Function itself."""
        outer, self._caller.passes = getattr(self._caller, "passes", None), function
        try:
            yield
        finally:
            self._caller.passes = outer

    def _patch(self) -> None:
        start, has_torch_function = function_starts().hear, torch.overrides.has_torch_function

        def has_other_torch_function(tensors: Iterable[object]) -> bool:
            """Attention layers leave their fused path under any mode. In an encoder, its padded positions differ."""
            caller = sys._getframe(1)
            while caller.f_back is not None and caller.f_globals["__name__"].startswith("graphsurgeon."):
                caller = caller.f_back
            if (mode := self._mode()) is None or not caller.f_globals["__name__"].startswith("torch.nn.modules."):
                return has_torch_function(tensors)
            if caller.f_code is nn.TransformerEncoder.forward.__code__:
                tensors = [each for each in tensors if not isinstance(each, self._kind)]
            with _torch.without_function_mode(mode):
                return has_torch_function(tensors)

        def starts(ctx: Any) -> None:
            """`apply` makes its context under the caller's grad mode, and then looks up `forward`."""
            function, self._caller.had_grad = _torch.function_of(ctx), torch.is_grad_enabled()
            with self.lock:
                if self.blocks and function not in self._wrapped and not _torch.is_checkpoints_own(function):
                    self._wrapped.add(function)
                    self.set(function, "forward", staticmethod(self._again(function, function.forward)))
            start(ctx)

        self.set(function_starts(), "hear", starts)
        self.set(torch.overrides, "has_torch_function", has_other_torch_function)
        for kind in SCRIPT_CALLABLES:
            self.set(kind, "__call__", self._on_real(kind.__call__))
        self.undo.append(self._wrapped.clear)

    def _on_real(self, call: Callable[..., Tree]) -> Callable[..., Tree]:
        """Optimized TorchScript makes autograd nodes of its own, which would be linked to the stand-ins."""

        def on_real(script: Any, /, *args: Any, **kwargs: Any) -> Tree:
            if self._mode() is not None:
                args, kwargs = self._made_real((args, kwargs))
            return call(script, *args, **kwargs)

        return on_real

    def _again(self, function: Any, forward: Callable[..., Tree]) -> Callable[..., Tree]:
        @functools.wraps(forward)
        def again(*args: Any, **kwargs: Any) -> Tree:
            if not any([isinstance(each, self._kind) for each in (*args, *kwargs.values())]) and (
                getattr(self._caller, "passes", None) is not None or not self._is_wanted(function)
            ):
                return forward(*args, **kwargs)
            is_context = bool(args) and isinstance(args[0], _torch.BackwardCFunction)
            with torch.set_grad_enabled(self._caller.had_grad), _torch.forward_ad_enabled(True):
                return self._apply(_torch.function_of(args[0]) if is_context else function, args[is_context:], kwargs)

        return again
