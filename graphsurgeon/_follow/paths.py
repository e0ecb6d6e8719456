"""The tree of the ops that earlier calls put off. A path through it is a pure program."""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tree import Tree
from graphsurgeon._errors import Source

# An argument. An int is a slot: the ops' results count up from 0, and the inputs down from -1. Anything else is a
# tuple of a type and then a constant, or the items of a sequence or slice.
Spec = Any
Program = Callable[..., Sequence[Tensor]]


class Like(NamedTuple):
    """All that code can ask of a tensor without its elements."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> Like:
        return Like(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


class Op(NamedTuple):
    """A call of a torch function."""

    func: Callable[..., Tree]
    args: tuple[Spec, ...]
    kwargs: tuple[tuple[str, Spec], ...]
    modes: Modes
    source: Source
    container: Any  # What makes its result of a list of items. None for a single item.
    items: tuple[Like | int | None, ...]  # A new tensor, the slot of an old one, or None.
    may_fail: bool  # Whether that depends on the elements, as with an index.

    def call(self, values: dict[int, Tensor]) -> list[Any]:
        args = [filled(spec, values) for spec in self.args]
        result = _from_line(self.source)(self.func, args, {name: filled(spec, values) for name, spec in self.kwargs})
        return [result] if self.container is None else list(result)


class Path:
    """The ops so far. It ends with `op`, or where that is None, before an op that cannot be put off."""

    def __init__(self, op: Op | None = None, reason: str | None = None) -> None:
        self.op, self.reason = op, reason
        self.next: dict[Hashable, Path] = {}
        self.numbers: dict[Hashable, float | None] = {}  # The number that each next op has had. None once it varied.
        self.programs: dict[tuple[int, ...], Any] = {}  # For the slots that are still held when it ends here.
        self.needs_history = False  # Whether code after it asks autograd for more than a backward pass.


def filled(spec: Spec, values: dict[int, Tensor]) -> Any:
    if type(spec) is int:
        return values[spec]
    kind = spec[0]
    if kind is tuple or kind is list:
        return kind([filled(item, values) for item in spec[1:]])
    return slice(*[filled(item, values) for item in spec[1:]]) if kind is slice else spec[1]


_CALL = (lambda func, args, kwargs: func(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=4096)
def _from_line(source: Source) -> Callable[..., Tree]:
    """A caller that tracebacks, warnings and reports take for the user's line."""
    return types.FunctionType(
        _CALL.replace(co_filename=source.file, co_firstlineno=source.line), {"__builtins__": builtins}
    )


def play(ops: Sequence[Op], values: dict[int, Tensor], kept: Callable[[int, Tensor], Tensor] | None = None) -> None:
    """Run the ops, and add their results to `values`. `kept(slot, result)` gives what stands for each."""
    slot, modes = 0, None
    with ExitStack() as outer:
        torch.autocast_increment_nesting()  # Weights are cast once, as in the block that the ops came from.
        outer.callback(_leave_autocast)
        stack = outer.enter_context(ExitStack())
        for op, done in zip(ops, _last_uses(ops), strict=True):
            if op.modes != modes:
                stack.close()
                modes = op.modes
                if modes != Modes(*current_modes(modes.attention is not None)):
                    modes.enter(stack)
            results = op.call(values)
            for i, item in enumerate(op.items):
                if type(item) is Like:
                    values[slot], results[i] = results[i] if kept is None else kept(slot, results[i]), None
                    slot += 1
            for each in done if kept is not None else ():
                del values[each]


def _leave_autocast() -> None:
    if not torch.autocast_decrement_nesting():
        torch.clear_autocast_cache()


def _last_uses(ops: Sequence[Op]) -> list[list[int]]:
    """For each op, the results that no later one reads."""
    last, slot = {}, 0
    for i, op in enumerate(ops):
        made = range(slot, slot := slot + sum(type(item) is Like for item in op.items))
        last.update(dict.fromkeys((*made, *slots_in((tuple, *op.args, *(spec for _, spec in op.kwargs)))), i))
    found: list[list[int]] = [[] for _ in ops]
    for each, i in last.items():
        found[i] += [each] * (each >= 0)
    return found


def slots_in(spec: Spec) -> list[int]:
    if type(spec) is int:
        return [spec]
    return [slot for item in spec[1:] for slot in slots_in(item)] if spec[0] in (tuple, list, slice) else []


def program_of(ops: Sequence[Op], held: Sequence[int]) -> Program:
    """A function of the path's inputs that gives the tensors in these slots."""

    def program(*inputs: Tensor) -> list[Tensor]:
        values = {-1 - i: tensor for i, tensor in enumerate(inputs)}
        play(ops, values)
        return [values[slot] for slot in held]

    return program
