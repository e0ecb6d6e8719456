"""Every layer makes the same calls on the same rows. Most come down to the function itself, on the rows alone.

Once a call has shown that, those like it skip the way through ATen ops and rules, which costs five times as much.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.share.dispatch import Dispatcher, no_view
from graphsurgeon._train.share.kernel import RowKernel, mapped
from graphsurgeon._train.share.rows import Rows
from graphsurgeon._train.share.shared import Cell, Shared

_CONSTANTS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}


class _Shortcut(NamedTuple):
    """How one kind of call went."""

    like: Cell | None = None  # Its result's, without data. None if that is the first argument itself.
    gathered: tuple[tuple[int, Tensor, Hashable, Tensor], ...] = ()  # Places, tensors, their states, and their rows.
    view: Callable[[Tensor], Tensor] | None = None  # Indexing skips what is a no-op on the whole, so it is not reused.
    work: tuple[Any, ...] = ()


def _spelled(argument: Any, tensors: list[Any]) -> Any:
    """All that the rules can read of an argument, but for the elements. It raises `TypeError` for an odd one."""
    kind = type(argument)
    if kind is Shared:
        rows = argument.cell.get()
        if type(rows) is not Rows or rows.deferred is not None:
            raise TypeError
        tensors.append(argument)
        return rows.partition, rows.axes, rows.shape, argument.cell.strides, rows.data.dtype, rows.data.device
    if kind in _CONSTANTS:
        return kind, argument
    if kind is Tensor or kind is torch.nn.Parameter:
        tensors.append(argument)
        return argument.shape, argument.stride(), argument.dtype, argument.requires_grad
    if kind is slice:
        return slice, _spelled((argument.start, argument.stop, argument.step), tensors)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind, *[_spelled(item, tensors) for item in argument]
    raise TypeError


class Shortcuts:
    """Those of one shared call."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._batch = dispatcher, dispatcher.batch
        self._known: dict[Hashable, _Shortcut | None] = {}

    def call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
        tensors: list[Any] = []
        try:
            with _torch.no_function_modes():
                given = [_spelled(each, tensors) for each in (*args, *kwargs.values())]
        except (TypeError, RuntimeError):
            return self._dispatcher.call(name, func, args, kwargs)
        key = func, torch.is_grad_enabled(), _torch.any_autocast(), *kwargs, *given
        if (known := self._known.get(key)) is not None:
            with _torch.no_function_modes():
                if all([self._batch.state_of(tensors[i]) == state for i, _, state, _ in known.gathered]):
                    return self._taken(known, tensors, func, args, kwargs)
        kernels: list[RowKernel] = []
        start = len(self._batch.tally.work)
        result = self._dispatcher.call(name, func, args, kwargs, kernels)
        if key not in self._known:
            with _torch.no_function_modes():
                self._known[key] = self._learned(kernels, tensors, result, start)
        return result

    def _learned(self, kernels: list[RowKernel], tensors: list[Any], result: Tree, start: int) -> _Shortcut | None:
        """Only a single op qualifies, after any casts. Several might be given numbers that depend on the batch."""
        if not kernels:
            return _Shortcut() if result is tensors[0] else None
        *casts, kernel = kernels
        if type(result) is not Shared or type(rows := result.cell.value) is not Rows or result is not kernel.result:
            return None
        if kernel.facts.has_effects or any([cast.name != "_to_copy" or cast.ran_on is None for cast in casts]):
            return None
        like = Cell(rows.with_data(None), result.cell.strides, remake=result.cell.remake)
        if kernel.facts.view and (casts or len(tensors) > 1 or kernel.name.startswith(("detach", "unsafe_"))):
            return None
        if kernel.only_reshapes:
            return _Shortcut(like, view=operator.methodcaller("reshape", rows.data.shape))
        if kernel.ran_on is None:
            return None
        if kernel.facts.view:
            op, rest, options = kernel.facts.call, kernel.args[1:], kernel.kwargs
            is_direct = kernel.ran_on[0] is kernel.operands[0].data
            return _Shortcut(like, view=lambda data: op(data, *rest, **options)) if is_direct else None
        gathered = []
        for given, value, used in zip(kernel.given, kernel.operands, kernel.ran_on, strict=True):
            if used is not (value.data if isinstance(value, Rows) else value):
                places = [i for i, each in enumerate(tensors) if each is given]
                if type(given) is not Tensor or given.requires_grad or not places:
                    return None
                gathered += [(i, given, self._batch.state_of(given), used) for i in places]
        return _Shortcut(like, tuple(gathered), None, tuple(self._batch.tally.work[start:]))

    def _taken(self, known: _Shortcut, tensors: list[Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if (like := known.like) is None:
            return tensors[0]
        operands: list[Any] = [
            each if (cell := getattr(each, "cell", None)) is None else cell.value.data for each in tensors
        ]
        for i, _, _, rows in known.gathered:
            operands[i] = rows
        if known.view is not None:
            data = known.view(operands[0])
        else:
            left = iter(operands)
            args = mapped(args, lambda _: next(left), Tensor)
            data = func(*args, **{name: mapped(value, lambda _: next(left), Tensor) for name, value in kwargs.items()})
        assert isinstance(like.value, Rows)
        if like.remake is not None:
            cell = Cell(like.value.with_data(data), like.strides, tensors[0].cell, like.remake)
            cell.is_detached = tensors[0].cell.is_detached or not torch.is_grad_enabled()
            return self._dispatcher.held(cell)
        if data.requires_grad:
            for tensor, operand in zip(tensors, operands, strict=True):
                if type(tensor) is Shared and operand.requires_grad:
                    tensor.cell.memory.is_read = True
        if known.work and self._batch.tally.is_open:
            self._batch.tally.work += known.work
        return self._dispatcher.held(Cell(like.value.with_data(no_view(data)), like.strides))
