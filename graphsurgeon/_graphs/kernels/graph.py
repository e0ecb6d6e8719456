"""The kernel graph: a call as steps on values that never change. Writes in place have become new values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import Cost, count_flops
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, written_by
from graphsurgeon._graphs.kernels.strides import Placement, overlay

RESHAPES = frozenset("view _unsafe_view _reshape_alias squeeze unsqueeze".split())

# The names of steps that are no kernel.
RENAME = "<rename>"
OVERLAY = "<overlay>"  # `args` is (old, new): the elements of `new` where its memory is the result's, else of `old`.
HIDDEN = "<hidden>"  # `args` is (value, read, inputs): `value`, made by code that read `read` out of our sight.
SUM = "<sum>"  # Of gradients, all like the result. Their order is free.
CHECK = "<check>"  # Its `function` raises unless its inputs are as the recording found them.
ASSUMED = "<assumed>"  # `args` is (value, other), and the result is `value`. Later steps may read `other` for it.


class Value:
    """A tensor as it was at one moment."""

    __slots__ = ("device", "dtype", "held", "is_lazy", "memory", "offset", "parent", "seen", "shape", "step", "strides")

    def __init__(self, like: Tensor | Value) -> None:
        self.dtype: torch.dtype = like.dtype
        self.device: torch.device = like.device
        # Whether it shows the conjugates or the negatives of what its memory holds.
        self.is_lazy: bool = like.is_lazy if isinstance(like, Value) else like.is_conj() or like.is_neg()
        self.shape: tuple[int, ...]  # Like the strides and the offset, it may hold a `Size`, which is a formula.
        self.strides: tuple[int, ...] | None  # None for a sparse, nested or quantized tensor.
        self.offset: int
        if isinstance(like, Value):
            self.shape, self.strides, self.offset = like.shape, like.strides, like.offset
        elif _torch.is_dense(like):
            self.shape, self.strides, self.offset = tuple(like.shape), like.stride(), int(like.storage_offset())
        else:
            self.shape, self.strides, self.offset = () if like.is_nested else tuple(like.shape), None, 0
        self.step: Step | None = None  # The one that lowering met. A pass may have put another in its place.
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

    @property
    def placement(self) -> Placement:
        return Placement(self.shape, self.strides or (), self.offset)

    @property
    def kind(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.device

    def lies_as(self, other: Value) -> bool:
        is_alike = self.offset == other.offset and self.is_lazy == other.is_lazy
        return is_alike and self.shape == other.shape and self.strides == other.strides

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

    # Most steps keep these defaults.
    facts: Facts | None = None
    function: Callable[..., Tree] | None = None  # What a step that is no kernel calls, unless it passes a value on.
    result: Tree = None  # What the kernel returns, with values for its tensors.
    written: Sequence[Value] = ()  # The new states of the arguments that it writes.
    strides: Sequence[Any] = ()  # Those that its inputs had when it was recorded. The kernel may rely on them.
    draws = False
    is_gradient = False  # Whether autograd ran it, rather than the user's code.
    _flops: int | None = None

    def __init__(self, name: str, args: Sequence[Any], inputs: list[Value], origin: Any) -> None:
        self.name = name  # Of the op's functional variant.
        self.args, self.inputs = args, inputs
        self.origin = origin  # Whatever tells the user where it ran.
        self.kwargs: dict[str, Any] = {}
        self.outputs: list[Value] = []

    def replaced(self, op: Any, *args: Any, out: Value | None = None, **kwargs: Any) -> Step:
        """Another step with this one's origin, and by default its output. `op` is an ATen op, or a name."""
        facts = None if isinstance(op, str) else FACTS.of(op)
        step = Step(op if facts is None else facts.name, args, values_in(args), self.origin)
        step.facts, step.kwargs, step.is_gradient = facts, kwargs, self.is_gradient
        step.result = out or self.out
        step.outputs = [step.result]
        return step

    def with_args(self, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Step:
        """The new arguments are like the old in shape."""
        step = object.__new__(Step)
        vars(step).update(vars(self), args=args, kwargs=self.kwargs if kwargs is None else kwargs)
        step.inputs = values_in([*args, *step.kwargs.values()])
        return step

    def giving(self, result: list[Value | None], args: Sequence[Any]) -> Step:
        """This step with arguments under which it computes only some of its results."""
        step = self.with_args(args)
        step.result, step.outputs, step._flops = result, values_in(result), None
        return step

    def reading(self, others: Mapping[Value, Value]) -> Step:
        """This step, with `others` in place of some inputs."""
        if others.keys().isdisjoint(self.inputs):
            return self

        def swap(argument: Tree) -> Tree:
            if type(argument) is list:
                return list(map(swap, argument))
            return others.get(argument, argument) if type(argument) is Value else argument

        return self.with_args(list(map(swap, self.args)), {name: swap(value) for name, value in self.kwargs.items()})

    @property
    def flops(self) -> int:
        if self._flops is None:
            self._flops = 0
            if self.facts is not None and self.facts.costly and self.outputs and self.out.size:
                args, values = (substituted(list(each), _shape) for each in (self.args, self.kwargs.values()))
                kwargs = dict(zip(self.kwargs, values, strict=True))
                result = substituted(self.result, _shape)
                self._flops = count_flops([Cost(self.facts.op.overloadpacket, args, kwargs, result)])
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
    def is_free(self) -> bool:
        """Whether it does no work on elements."""
        return self.name in (RENAME, ASSUMED) if self.facts is None else self.facts.free

    @property
    def has_dynamic_shape(self) -> bool:
        if self.name in ("index", "_unsafe_index"):
            return any(index.dtype in (torch.bool, torch.uint8) for index in self.inputs[1:])
        return self.facts is not None and self.facts.dynamic

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the schema, or None if this overload has none of that name."""
        assert self.facts is not None
        position, default = places_of(self.facts).get(name, (len(self.args), None))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def run(self, tensor_of: Callable[[Value], Any], **replaced: Any) -> list[Tensor]:
        """The outputs for other inputs, which it leaves as they are. `replaced` gives other arguments, by name."""
        facts = self.facts
        if facts is None:
            if self.name in (RENAME, HIDDEN, ASSUMED):
                return [tensor_of(self.args[0])]
            given = substituted(list(self.args), tensor_of)
            if self.name == OVERLAY:
                return [overlay(given[0], given[1], self.args[1].placement, self.out.placement)]
            return (
                [functools.reduce(torch.add, given)] if self.function is None else outputs_of(self.function(*given), ())
            )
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

    def text(self, name_of: Callable[[Value], str]) -> str:
        def spelled(argument: Tree) -> str:
            if type(argument) is list:
                return f"[{', '.join(map(spelled, argument))}]"
            return name_of(argument) if type(argument) is Value else str(argument)

        given = [*map(spelled, self.args), *(f"{name}={spelled(value)}" for name, value in self.kwargs.items())]
        made = ", ".join(f"{name_of(value)}: {_type(value)}" for value in self.outputs)
        return f"{made and made + ' = '}{self.name}({', '.join(given)})"


def _type(value: Value) -> str:
    place = "" if value.device.type == "cpu" else f" on {value.device}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{place}"


def _shape(value: Value) -> torch.Size:
    return torch.Size(map(int, value.shape))


def _put(args: list[Any], kwargs: dict[str, Any], position: int, name: str, value: object) -> None:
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


def outputs_of(result: Tree, written: Sequence[Tensor]) -> list[Tensor]:
    parts = result if type(result) in (tuple, list) else (result,)
    tensors = [t for part in parts for t in (part if type(part) is list else (part,)) if isinstance(t, Tensor)]
    return tensors + [tensor for tensor in written if not any(tensor is other for other in tensors)]


def substituted(argument: Tree, tensor_of: Callable[[Value], Any]) -> Tree:
    if type(argument) is Value:
        return tensor_of(argument)
    return [substituted(item, tensor_of) for item in argument] if type(argument) is list else argument


def values_in(arguments: Sequence[Any]) -> list[Value]:
    return [v for item in arguments for v in (item if type(item) is list else (item,)) if type(v) is Value]


# It gives the earlier value that a step gives again, or the steps to run for it. None leaves the step as it is.
StepRule = Callable[[Step, Mapping[Value, Step]], Value | list[Step] | None]


@dataclass(eq=False)
class KernelGraph:
    """A function from `inputs` to `outputs`. A value that is neither an input nor a step's is a constant, and is held.

    A pass takes a graph and returns another, which shares values and unchanged steps with it. It need not keep the
    values' strides.
    """

    steps: list[Step] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    # Each time that a write reached another name for its memory: that name's value, and the written one.
    joins: list[tuple[Value, Value]] = field(default_factory=list)

    def with_steps(self, steps: list[Step], others: Mapping[Value, Value] | None = None) -> KernelGraph:
        """The same function by other steps, in which `others` stand for some outputs."""
        return KernelGraph(steps, self.inputs, [(others or {}).get(value, value) for value in self.outputs])

    def rewritten(self, rule: StepRule) -> KernelGraph:
        """The same function, with each step as `rule` has it. The rule also gets the maker of each value so far."""
        same: dict[Value, Value] = {}
        makers: dict[Value, Step] = {}
        steps: list[Step] = []
        for step in self.steps:
            found = rule(step := step.reading(same), makers)
            if isinstance(found, Value):
                same[step.out] = found
                continue
            for each in [step] if found is None else found:
                steps.append(each)
                makers.update(dict.fromkeys(each.outputs, each))
        return self.with_steps(steps, same)

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)

    @property
    def devices(self) -> set[torch.device]:
        return {value.device for step in self.steps for value in (*step.inputs, *step.outputs)}

    def makers(self) -> dict[Value, Step]:
        return {value: step for step in self.steps for value in step.outputs}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Run it step by step. `to_fx` gives quicker code."""
        made = dict(zip(self.inputs, tensors, strict=True))

        def tensor_of(value: Value) -> Tensor:
            return made[value] if value in made else value.tensor()

        for step in self.steps:
            made.update(zip(step.outputs, step.run(tensor_of), strict=True))
        return list(map(tensor_of, self.outputs))

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def name_of(value: Value) -> str:
            return names.setdefault(value, f"v{len(names)}")

        head = ", ".join(f"{name_of(value)}: {_type(value)}" for value in self.inputs)
        lines = [*(step.text(name_of) for step in self.steps), f"return {', '.join(map(name_of, self.outputs))}"]
        return "\n    ".join([f"graph({head}):", *lines])

    def release(self) -> None:
        """Let go of everything now. Values and steps refer to each other, so they would wait for the collector."""
        met = (value for step in self.steps for value in (*step.inputs, *step.outputs))
        for value in (*self.inputs, *self.outputs, *self.weights, *met):
            if value.memory is not None:
                vars(value.memory).clear()
            value.held = value.step = value.memory = None
