"""The tree of the ops that earlier calls put off. A path through it is a pure program."""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import Source
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tree import Tree

# An argument. An int is a slot: the ops' results count up from 0, and the inputs down from -1. Anything else is a
# tuple of a type and then a constant, or the items of a sequence or slice.
Spec = Any
MAX_OPS = 100_000  # A larger tree is forgotten.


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

    def blank(self) -> Tensor:
        """An operand for an op that reads no elements."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Where(NamedTuple):
    """The code that first called an op, for reports and pictures."""

    source: Source
    calls: tuple[tuple[nn.Module, int], ...]  # The modules around it, outermost first, and which call of each.
    is_operator: bool


class DeferredOp(NamedTuple):
    """A call of a torch function. A tensor's *root* is the first slot that lies in the same memory."""

    func: Callable[..., Tree]
    args: tuple[Spec, ...]
    kwargs: tuple[tuple[str, Spec], ...]
    modes: Modes
    where: Where
    container: Any  # What makes its result of a list of items. None for a single item.
    items: tuple[Like | int | None, ...]  # A new tensor, the slot of an old one, or None.
    reads: tuple[int, ...]
    made: range
    roots: tuple[int, ...]  # Of what it made.
    writes: tuple[int, ...]  # Roots.
    flags: tuple[tuple[int, bool], ...]  # The earlier slots whose `requires_grad` it changes.
    draws: bool
    is_costly: bool
    may_fail: bool  # Whether that depends on the elements, as with an index.

    @property
    def has_effects(self) -> bool:
        return self.draws or any([root < 0 for root in self.writes])

    def call(self, values: dict[int, Tensor]) -> list[Any]:
        result = call_from(self.where.source, self.func, self.args, self.kwargs, values)
        return [result] if self.container is None else list(result)


class Alone(NamedTuple):
    """An op that cannot be put off."""

    reason: str
    only_reads: bool = False  # Whether its result has no history, and shares no memory with its operands.
    gives_tensors: bool = False


class Path:
    """The ops so far, of which `op` is the last."""

    def __init__(self, op: DeferredOp | None = None, key: Any = None) -> None:
        self.op: Any = op
        self.key = key  # Later calls keep this and drop their equal ones, which would wake the cycle collector.
        self.next: dict[Any, Path | Alone] = {}
        self.programs: dict[Hashable, Any] = {}  # For the stretches that end here.
        self.ends = 0  # How many have.
        self.needs_history = False  # Whether code after it asks autograd for more than a backward pass.
        self.gives_out_leaf = False  # Whether its op makes a leaf that outlives the stretch.
        self.reaches_like_jacfwd = False  # Whether the `jacfwd` that ends here is known to need no forward-mode AD.
        self.unsized: str | None = None  # Why the ops cannot stand for other sizes too, if that has been tried.


class Paths:
    """What the calls of one function have done so far."""

    def __init__(self) -> None:
        self.root, self.size = Path(), 0
        self.numbers: dict[Hashable, Any] = {}  # By an op's place in the call. None once they have varied.
        self.sightings: dict[Hashable, Any] = {}  # Of whole stretches, by what they are without their sizes.
        self.families: list[Any] = []
        self.left_alone: dict[Source, str] = {}  # The lines whose `torch.func` transforms are PyTorch's own, and why.

    def add(self, keys: Sequence[Hashable], ops: Sequence[DeferredOp]) -> Path:
        """The end of these ops, which need not be in the tree yet."""
        at = self.root
        for key, op in zip(keys, ops, strict=True):
            if not isinstance(path := at.next.get(key), Path):
                path = at.next[key] = Path(op, key)
                self.size += 1
            at = path
        return at


def filled(spec: Spec, values: Any) -> Any:
    if type(spec) is int:
        return values[spec]
    kind = spec[0]
    if kind is tuple or kind is list:
        return kind([filled(item, values) for item in spec[1:]])
    return slice(*[filled(item, values) for item in spec[1:]]) if kind is slice else spec[1]


def slots_in(spec: Spec) -> list[int]:
    if type(spec) is int:
        return [spec]
    return [slot for item in spec[1:] for slot in slots_in(item)] if spec[0] in (tuple, list, slice) else []


def call_from(
    source: Source, func: Callable[..., Tree], args: Iterable[Spec], kwargs: Iterable[tuple[str, Spec]], values: Any
) -> Tree:
    given = [filled(spec, values) for spec in args]
    return _from_line(source)(func, given, {name: filled(spec, values) for name, spec in kwargs})


_CALL = (lambda func, args, kwargs: func(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=4096)
def _from_line(source: Source) -> Callable[..., Tree]:
    """A caller that tracebacks, warnings and reports take for the user's line."""
    return types.FunctionType(
        _CALL.replace(co_filename=source.file, co_firstlineno=source.line), {"__builtins__": builtins}
    )


def play(
    ops: Sequence[DeferredOp],
    values: dict[int, Tensor],
    kept: Collection[int],
    after: Callable[[DeferredOp], None] | None = None,
) -> None:
    """Run the ops, and leave in `values` those results that are to be `kept`. `after` sees each op's."""
    modes, last = None, {slot: op for op in ops for slot in (*op.reads, *op.made) if slot >= 0 and slot not in kept}
    with ExitStack() as outer:
        torch.autocast_increment_nesting()  # Weights are cast once, as in the block that the ops came from.
        outer.callback(_leave_autocast)
        stack = outer.enter_context(ExitStack())
        for op in ops:
            if op.modes != modes:
                stack.close()
                modes = op.modes
                if modes != Modes(*current_modes(modes.attention is not None)):
                    modes.enter(stack)
            put(op, op.call(values), values)
            if after is not None:
                after(op)
            for slot in (*op.reads, *op.made):
                if last.get(slot) is op:
                    values.pop(slot, None)


def is_custom_function(func: Callable[..., Tree]) -> bool:
    return isinstance(getattr(func, "__self__", None), type)


def needs_values(ops: Sequence[DeferredOp], inputs: Sequence[Tensor]) -> bool:
    """Whether wrong floats could make the ops fail: by an index or a mask, a check, a draw or a custom Function."""
    likes = [*(item for op in ops for item in op.items if type(item) is Like), *map(Like.of, reversed(inputs))]
    is_float = [like.dtype.is_floating_point or like.dtype.is_complex for like in likes]  # By slot.
    for op in ops:
        reads = [is_float[slot] for slot in op.reads]
        if op.draws or is_custom_function(op.func) or (op.may_fail and all(reads)):
            return True
        if any(reads) and not all([is_float[slot] for slot in (*op.made, *op.writes)]):
            return True
    return False


def put(op: DeferredOp, results: list[Any], values: dict[int, Tensor]) -> None:
    slots = iter(op.made)
    for item, result in zip(op.items, results, strict=True):
        if item is not None:
            values[next(slots) if type(item) is Like else item] = result  # type: ignore[index]


def _leave_autocast() -> None:
    if not torch.autocast_decrement_nesting():
        torch.clear_autocast_cache()


def tensors_in(values: Sequence[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
        elif type(value) is slice:
            found += tensors_in((value.start, value.stop, value.step))
    return found
