"""A call as a list of steps on values that never change. Writes in place have become new values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._kernels.cost import Cost, count_flops
from graphsurgeon._kernels.facts import Facts, written_by

RESHAPES = frozenset("view _unsafe_view _reshape_alias squeeze unsqueeze".split())

# The names of steps that are no kernel.
RENAME = "<rename>"
OVERLAY = "<overlay>"  # `args` is (old, new): the elements of `new` where its memory is the result's, else of `old`.
HIDDEN = "<hidden>"  # `args` is (value, read, inputs): `value`, made by code that read `read` out of our sight.


class Value:
    """A tensor as it was at one moment."""

    __slots__ = ("dtype", "held", "memory", "offset", "parent", "seen", "shape", "step", "strides")

    def __init__(self, like: Tensor | Value) -> None:
        self.dtype: torch.dtype = like.dtype
        self.shape: tuple[int, ...]
        self.strides: tuple[int, ...] | None  # None for a sparse, nested or quantized tensor.
        self.offset: int
        if isinstance(like, Value):
            self.shape, self.strides, self.offset = like.shape, like.strides, like.offset
        elif _torch.is_dense(like):
            self.shape, self.strides, self.offset = tuple(like.shape), like.stride(), int(like.storage_offset())
        else:
            self.shape, self.strides, self.offset = () if like.is_nested else tuple(like.shape), None, 0
        self.step: Step | None = None
        self.held: Tensor | None = None
        self.parent: Value | None = None  # The value that this is a view, another name or a later state of.
        self.memory: Any = None
        self.seen = 0  # How many of the writes to its memory it shows.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def lies_as(self, other: Value) -> bool:
        return (self.shape, self.strides, self.offset) == (other.shape, other.strides, other.offset)

    def descends_from(self, other: Value) -> bool:
        value: Value | None = self
        while value is not None and value is not other:
            value = value.parent
        return value is not None

    def tensor(self) -> Tensor:
        """Its elements. Those that a later write replaced are computed again. Never write to the result."""
        made: dict[Value, Tensor] = {}
        stack = [self]
        while self.held is None:
            step = stack[-1].step
            assert step is not None
            if missing := [value for value in step.inputs if value.held is None and value not in made]:
                stack += missing
                continue
            if stack.pop() not in made:
                outputs = step.run(lambda value: made[value] if value.held is None else value.held)
                made.update(zip(step.outputs, outputs, strict=True))
            self.held = made.get(self)
        return self.held


class Step:
    """A kernel with values for its tensors. Its outputs are its results, and then what else it wrote."""

    __slots__ = ("_flops", "args", "draws", "facts", "inputs", "kwargs", "name", "origin", "outputs")

    def __init__(self, name: str, args: Sequence[Any], inputs: list[Value], origin: Any) -> None:
        self.name = name  # Of the op's functional variant.
        self.args, self.inputs = args, inputs
        self.origin = origin  # Whatever tells the user where it ran.
        self.kwargs: dict[str, Any] = {}
        self.facts: Facts | None = None
        self.outputs: list[Value] = []
        self.draws = False
        self._flops: int | None = None

    @property
    def flops(self) -> int:
        if self._flops is None:
            self._flops = 0
            if self.facts is not None and self.facts.costly and self.out.size:
                args, values = (substituted(list(each), _shape) for each in (self.args, self.kwargs.values()))
                kwargs = dict(zip(self.kwargs, values, strict=True))
                self._flops = count_flops([Cost(self.facts.op.overloadpacket, args, kwargs, _shape(self.out))])
        return self._flops

    @property
    def out(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs, without those that only receive a result."""
        assert self.facts is not None
        if not (self.facts.writes and self.kwargs):
            return self.inputs
        written = {name for _, name in self.facts.writes}
        return values_in([*self.args, *(value for name, value in self.kwargs.items() if name not in written)])

    @property
    def has_dynamic_shape(self) -> bool:
        if self.name in ("index", "_unsafe_index"):
            return any(index.dtype in (torch.bool, torch.uint8) for index in self.inputs[1:])
        return self.facts is not None and torch.Tag.dynamic_output_shape in getattr(self.facts.op, "tags", ())

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the schema, or None if this overload has none of that name."""
        assert self.facts is not None
        position, default = places_of(self.facts).get(name, (len(self.args), None))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def run(self, tensor_of: Callable[[Value], Any], **replaced: Any) -> list[Tensor]:
        """The outputs for other inputs, which it leaves as they are. `replaced` gives other arguments, by name."""
        facts = self.facts
        if facts is None:
            return [overlaid(self, tensor_of) if self.name == OVERLAY else tensor_of(self.args[0])]
        if self.name in RESHAPES and self.inputs[0].dtype == self.out.dtype:  # The input may have other strides now.
            return [tensor_of(self.inputs[0]).reshape(self.out.shape)]
        args = [substituted(value, tensor_of) for value in self.args]
        kwargs = {name: substituted(value, tensor_of) for name, value in self.kwargs.items()}
        for name, value in replaced.items():
            _put(args, kwargs, places_of(facts)[name][0], name, value)
        for position, name in (*facts.writes, *facts.statistics):
            old = args[position] if position < len(args) else kwargs.get(name)
            _put(args, kwargs, position, name, _copy(old))
        return outputs_of(facts.call(*args, **kwargs), written_by(facts, args, kwargs))


def _shape(value: Value) -> torch.Size:
    return torch.Size(value.shape)


def _put(args: list[Any], kwargs: dict[str, Any], position: int, name: str, value: Any) -> None:
    if position < len(args):
        args[position] = value
    else:
        kwargs[name] = value


def _copy(old: Any) -> Any:
    return old.clone() if isinstance(old, Tensor) else old and [tensor.clone() for tensor in old]


@functools.cache
def places_of(facts: Facts) -> dict[str, tuple[int, Any]]:
    arguments = _torch.schema_arguments(facts.op) if isinstance(facts.op, _torch.OpOverload) else []
    return {argument.name: (i, argument.default_value) for i, argument in enumerate(arguments)}


def outputs_of(result: Any, written: Sequence[Tensor]) -> list[Tensor]:
    parts = result if type(result) in (tuple, list) else (result,)
    tensors = [t for part in parts for t in (part if type(part) is list else (part,)) if isinstance(t, Tensor)]
    return tensors + [tensor for tensor in written if not any(tensor is other for other in tensors)]


def substituted(argument: Any, tensor_of: Callable[[Value], Any]) -> Any:
    if type(argument) is Value:
        return tensor_of(argument)
    return [substituted(item, tensor_of) for item in argument] if type(argument) is list else argument


def values_in(arguments: Sequence[Any]) -> list[Value]:
    return [v for item in arguments for v in (item if type(item) is list else (item,)) if type(v) is Value]


def box_in(inner: Value, outer: Value) -> tuple[slice, ...] | None:
    """The slices of `outer` that are the elements of `inner`, in their order, if there are such."""
    if inner.strides is None or outer.strides is None or not inner.size:
        return None
    rest, starts = inner.offset - outer.offset, [0] * outer.ndim
    for dim in sorted(range(outer.ndim), key=outer.strides.__getitem__, reverse=True):
        if outer.shape[dim] > 1:
            if not outer.strides[dim]:
                return None
            starts[dim], rest = divmod(rest, outer.strides[dim])
    wanted = [(size, stride) for size, stride in zip(inner.shape, inner.strides, strict=True) if size > 1]
    box = []
    for start, size, stride in zip(starts, outer.shape, outer.strides, strict=True):
        length = wanted.pop(0)[0] if wanted and size > 1 and wanted[0][1] == stride else 1
        if not 0 <= start <= size - length:
            return None
        box.append(slice(start, start + length))
    return None if rest or wanted else tuple(box)


def positions_in(source: Value, target: Value) -> Tensor:
    """For each element of `target`, the flat position of the element of `source` in the same memory, or -1."""

    def addresses(value: Value) -> Tensor:
        found = torch.tensor(value.offset, device="cpu")
        for size, stride in zip(value.shape, value.strides or (), strict=True):
            found = found[..., None] + torch.arange(size, device="cpu") * stride
        return found

    had, wanted = addresses(source).flatten(), addresses(target)
    table = torch.full((int(torch.cat([had, wanted.flatten(), had.new_zeros(1)]).max()) + 1,), -1, device="cpu")
    table[had] = torch.arange(len(had), device="cpu")
    return table[wanted]


def overlaid(step: Step, tensor_of: Callable[[Value], Tensor]) -> Tensor:
    (old, new), out = step.args, step.out
    tensor = tensor_of(new)
    if old is not None and (box := box_in(new, out)) is not None:
        result = tensor_of(old).clone()
        result[box] = tensor.reshape(result[box].shape)
        return result
    if not (new.size and out.size):
        return tensor.new_zeros(out.shape) if old is None else tensor_of(old)
    positions = positions_in(new, out).to(tensor.device)
    taken = tensor.reshape(-1)[positions]
    return taken if old is None else torch.where(positions >= 0, taken, tensor_of(old))


@dataclass(eq=False)
class KernelGraph:
    steps: list[Step] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    # Each time that a write reached another name for its memory: that name's value, and the written one.
    joins: list[tuple[Value, Value]] = field(default_factory=list)

    def release(self) -> None:
        """Let go of all tensors now. Values and steps refer to each other, so they would wait for the collector."""
        for step in self.steps:
            for value in (*step.inputs, *step.outputs):
                value.held = None
