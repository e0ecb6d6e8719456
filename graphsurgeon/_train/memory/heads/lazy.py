"""A wide result that has no elements until something needs all of them.

Autograd runs on it as on any tensor, so its history is PyTorch's own, and what reads it whole gets eager's gradients.
Only a small result of a torch function is given another history, which runs in pieces and goes past the wide tensors.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.function_kinds import Need, kind_of
from graphsurgeon._base.modes import without_autocast
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.strides import Placement
from graphsurgeon._train.memory.heads.nodes import Part, RowNode, RowPart, computed, in_order, parted
from graphsurgeon._train.memory.heads.piecewise import Head, value_of

making = threading.local()  # `is_whole` is set while a wide result is computed, which must not be put off again.


class LazyMemory:
    """What a tensor and its views would share in eager PyTorch."""

    def __init__(self, node: RowNode, head: Head, device: torch.device) -> None:
        self.node: RowNode | None = node
        self.data: Tensor | None = None
        self.head, self.size = head, max(1, node.count) * node.width
        with _torch.no_dispatch_modes():
            self.like = torch.empty(0, dtype=node.dtype, device=device)
        self.is_bypassed = False  # Whether gradients may flow to its sources without coming by it.

    def whole(self) -> Tensor:
        """From now on it has elements."""
        if self.node is not None:
            making.is_whole = True
            try:
                with _torch.bare_kernels(links_views=False):
                    self.data, self.node = _at_once(self.node).contiguous().view(-1), None
            finally:
                making.is_whole = False
        assert self.data is not None
        return self.data


def all_rows(node: RowNode, is_tracked: bool) -> RowPart:
    return RowPart(node, np.arange(node.count), in_order([node.width]), is_tracked)


def _at_once(node: RowNode) -> Tensor:
    if not node.count:
        with torch.no_grad():
            return value_of(all_rows(node, False), Head(2**62, 0, 2**62, 0), {})
    rows, sources = parted(all_rows(node, True))
    return computed(rows, rows.index, [source.read() for source in sources], {})


class Lazy(Tensor):
    """It shows a `LazyMemory`."""

    memory: LazyMemory
    place: Placement
    run_kernel: Callable[..., Tree]  # Set by the module that builds on this one.

    @staticmethod
    def of(memory: LazyMemory, place: Placement) -> Lazy:
        tensor = wrappers.placed(Lazy, memory.like, *place)
        tensor.memory, tensor.place = memory, place
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with wrappers.no_function_subclasses():
            return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with _torch.no_function_modes():
            return Lazy.run_kernel(op, args, kwargs or {})


def is_tracked(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def small_operand(tensor: Lazy) -> RowPart | Part | None:
    """None unless it can be computed without any wide value's being whole."""
    node, memory = tensor.memory.node, tensor.memory
    if node is None or not 0 < tensor.numel() <= memory.head.small:
        return None
    if memory.size <= memory.head.small:
        return Part(all_rows(node, is_tracked(tensor)), tensor.place)
    return RowPart.at(node, tensor.place, is_tracked(tensor))


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
    name, kind = kind_of(func)
    if (
        kind in (Need.SHAPE, Need.ASKS_OF_ROWS)
        or name == "storage_offset"
        or getattr(func, "__name__", "") == "__get__"
    ):
        if name == "grad_fn" and not args[0].memory.is_bypassed:  # It may get a hook.
            args[0].memory.whole()
        if name != "data":
            return func(*args, **kwargs)
    lazies = [each for each in tree_leaves((args, kwargs)) if type(each) is Lazy]
    if kind is Need.NEEDS_GRADIENT or name == "backward" or func.__name__ == "__set__":
        if not any(map(wrappers.only_orders_work, args[1:])):
            for tensor in lazies:
                _give_own_gradient(tensor, name)
        if name == "data":
            raise GraphSurgeonError(
                f"gs.checkpoint put off this tensor, so its `.data` cannot be replaced ({user_line()}). Use `copy_`."
            )
        return func(*args, **kwargs)
    if kind is Need.NEEDS_WHOLE:
        args, kwargs = tree_map_only(Lazy, lambda tensor: _ordinary(tensor, name), (args, kwargs))
        return func(*args, **kwargs)
    if func is torch.nn.functional.cross_entropy and (result := _by_tokens(*args, **kwargs)) is not None:
        return result
    old, known = {tensor.memory for tensor in lazies}, dict[RowNode, Tensor]()

    def finished(tensor: Lazy) -> Tensor:
        if tensor.memory in old or (operand := small_operand(tensor)) is None:
            return tensor
        with _torch.no_function_modes(), without_autocast():
            return value_of(operand, tensor.memory.head, known)

    return tree_map_only(Lazy, finished, func(*args, **kwargs))


def _by_tokens(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """With the classes in the middle, PyTorch would copy the logits into an order that has no rows."""
    if type(input) is not Lazy or input.ndim < 3 or target.shape != (input.shape[0], *input.shape[2:]):
        return None
    if input.stride(1) != 1 or input.memory.node is None:
        return None
    flat = input.movedim(1, -1).flatten(0, -2), target.flatten()
    loss = _call(torch.nn.functional.cross_entropy, (*flat, *args), kwargs)
    return loss.view(target.shape) if loss.ndim else loss


def _give_own_gradient(tensor: Lazy, name: str) -> None:
    if tensor.memory.is_bypassed:
        raise GraphSurgeonError(
            f"Cannot use `{name}` ({user_line()}) on this tensor: gs.checkpoint went on with a few of its rows at a "
            "time, so it has no gradient as a whole. Call `retain_grad()` on it before it is used, as in a forward "
            "hook, or raise the budget."
        )
    tensor.memory.whole()


def _ordinary(tensor: Lazy, name: str) -> Tensor:
    """A view of it that has elements."""
    tensor.memory.whole()
    if name in ("deepcopy", "reduce_ex") and tensor.is_leaf:
        return tensor.detach().requires_grad_(tensor.requires_grad)
    if name in ("set_", "resize_", "resize_as_", "as_strided_", "detach_"):
        raise GraphSurgeonError(
            f"gs.checkpoint put off this tensor, so `{name}` cannot change it ({user_line()}). Use a method that "
            "gives a new tensor, or raise the budget."
        )
    with torch.enable_grad():
        return tensor.view_as(tensor)
