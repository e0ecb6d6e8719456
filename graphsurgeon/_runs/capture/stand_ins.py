"""What no mode shows to those who hand out stand-ins: tensors that have a shape, and no elements or history.

No mode sees a custom Function's `apply`, and by the time that `forward` starts it has linked its node to the stand-ins.
So it is applied again, inside, to the real tensors. The results go out in stand-ins, on which the outer `apply` can set
what it likes.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import function_of
from graphsurgeon._base.patching import compiler_paused
from graphsurgeon._base.tree import Tree
from graphsurgeon._runs.capture.blind_spots import STAND_IN_KINDS, covering_blind_spots

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Tree]


class StandIns:
    """Serves the stand-ins of class `cls`, whose function mode in this thread is `mode()`."""

    def __init__(
        self,
        cls: type,
        mode: Callable[[], Any],
        apply: Apply,
        made_real: Callable[[Tree], Tree],
        is_wanted: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        """`apply(function, args, kwargs)` stands for a Function that is given one, or that `is_wanted` anyway."""
        self.cls, self.mode, self.made_real = cls, mode, made_real
        self._apply, self._is_wanted, self._caller = apply, is_wanted, threading.local()
        STAND_IN_KINDS.append(self)

    @contextmanager
    def handed_out(self) -> Iterator[None]:
        with covering_blind_spots(), compiler_paused():
            yield

    @contextmanager
    def passing(self, function: Any) -> Iterator[None]:
        """For a block in which `apply` calls the Function itself."""
        outer, self._caller.passes = getattr(self._caller, "passes", None), function
        try:
            yield
        finally:
            self._caller.passes = outer

    def function_starts(self) -> None:
        self._caller.had_grad = torch.is_grad_enabled()

    def takes(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if any([isinstance(each, self.cls) for each in (*args, *kwargs.values())]):
            return True
        return getattr(self._caller, "passes", None) is None and self._is_wanted(function)

    def applied_again(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """In place of its `forward`."""
        is_context = bool(args) and isinstance(args[0], _torch.BackwardCFunction)
        with torch.set_grad_enabled(self._caller.had_grad), _torch.forward_ad_enabled(True):
            return self._apply(function_of(args[0]) if is_context else function, args[is_context:], kwargs)
