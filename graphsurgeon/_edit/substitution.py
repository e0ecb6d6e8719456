"""Giving a function other tensors in place of those that it closes over, as a module does over its weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree


class Substitution(TorchFunctionMode):
    """Gives ops the new tensors in place of the old."""

    def __init__(self, new: dict[int, Tensor], check: Callable[[], None] = lambda: None) -> None:
        """`new` goes by the id of the old tensor. `check` may refuse an op that gets one."""
        self._new, self._check = new, check

    def swapped(self, value: Tree) -> Tree:
        template, leaves = tree.flatten(value)
        if self._new.keys().isdisjoint(map(id, leaves)):
            return value
        self._check()
        return tree.build(template, [self._new.get(id(leaf), leaf) for leaf in leaves])

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        args, kwargs = self.swapped((args, kwargs or {}))
        return func(*args, **kwargs)
