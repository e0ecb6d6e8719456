"""The kernels of a step that autograd sees, with their tensors."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, FILLS, Facts, written_by
from graphsurgeon._graphs.kernels.graph import Step, Value, outputs_of
from graphsurgeon._graphs.kernels.sizes.sizing import elements_of, formulas_of, placement_of
from graphsurgeon._graphs.kernels.sizes.symints import SYM_TYPES
from graphsurgeon._graphs.tape.tape import FUNCTION, GRAD, Node

# The names of steps that are no kernel.
CUSTOM = "<custom>"  # A custom Function.
GRADIENT = "<gradient>"  # An inner `autograd.grad`.
WRITTEN = "<written>"  # Its first input, after writes that went through other names.

CHEAPER = "reverse mode is cheaper"

_KEEP_FILLS = frozenset("_to_copy clone detach expand unsqueeze squeeze".split())


class StaysReverse(GraphSurgeonError):
    """A derivative cannot be carried forward. The message says why."""


class _Name(NamedTuple):
    """What a tensor stood for when it was last seen."""

    tensor: Tensor
    value: Value
    writes: int  # To its memory, until then.
    is_tracked: bool


class History(_torch.KernelMode):
    """A value has a step only where autograd would pass a gradient back, so `detach` and `no_grad` end a path."""

    def __init__(self, as_formulas: bool = False) -> None:
        """Sizes that vary are `SymInt`s, which ops take. `as_formulas` makes them numbers to reason about."""
        super().__init__()
        self._as_formulas = as_formulas
        self.steps: list[Step] = []
        self.fills: dict[Value, float] = {}  # The values whose elements are all one known number.
        self.reads: list[tuple[list[Value], list[Value]]] = []  # Of every kernel: what it read, and what it gave.
        self.node: Node | None = None
        self._names: dict[int, _Name] = {}
        self._homes: dict[Value, _Name] = {}
        self._writes: dict[int, list[Value]] = defaultdict(list)  # By storage.

    def described(self, tensor: Tensor) -> Value:
        value = Value(elements_of(tensor))
        if formulas_of(tensor) is not None:
            value.shape = tuple(placement_of(tensor).shape if self._as_formulas else tensor.shape)
        return value

    def value_of(self, tensor: Tensor) -> Value:
        name, writes = self._names.get(id(tensor)), self._writes[_memory(tensor)]
        if name is not None and name.writes == len(writes) and name.is_tracked == tensor.requires_grad:
            return name.value
        value = self.bind(tensor, self.described(tensor))
        if name is not None and name.writes != len(writes) and tensor.requires_grad:
            self._add(Step(WRITTEN, (), [name.value, *writes[name.writes :]], self.node), [value])
        return value

    def bind(self, tensor: Tensor, value: Value, is_tracked: bool | None = None) -> Value:
        is_tracked = tensor.requires_grad if is_tracked is None else is_tracked
        name = _Name(tensor, value, len(self._writes[_memory(tensor)]), is_tracked)
        self._names[id(tensor)] = self._homes[value] = name
        return value

    def forget(self, tensor: Tensor) -> None:
        self._names.pop(id(tensor), None)

    def release(self) -> None:
        """Let go of all tensors now. A seal would take them for aliases of the weights."""
        self._names.clear()
        self._homes.clear()

    def is_tracked(self, value: Value) -> bool:
        return self._homes[value].is_tracked

    def tensor_of(self, value: Value) -> Tensor:
        tensor, _, writes, is_tracked = self._homes[value]
        if writes != len(self._writes[_memory(tensor)]) or (is_tracked and not tensor.requires_grad):
            raise StaysReverse("a value that they need is changed in place")
        return tensor if is_tracked or not tensor.requires_grad else tensor.detach()

    def during(self, node: Node | None, function: Callable[..., Tree], *args: Any, **kwargs: Any) -> Tree:
        """Calls `function`, whose kernels are those of `node`."""
        self.node, first = node, len(self.steps)
        if node is not None and node.kind in (FUNCTION, GRAD):
            return self._whole(node, function, args, kwargs)
        with self:
            result = function(*args, **kwargs)
        for step in self.steps[first:]:  # Only now has autograd said which results have a history.
            for value in step.outputs:
                name = self._homes[value]
                if not name.tensor.requires_grad:
                    value.step, self._homes[value] = None, name._replace(is_tracked=False)
        return result

    def _whole(self, node: Node, function: Callable[..., Tree], args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        given = tree.flatten((args, kwargs))[1]
        inputs = list(map(self.value_of, given))
        result = function(*args, **kwargs)
        for tensor in given if node.writes else ():
            self._writes[_memory(tensor)] += inputs
        made = [tensor for tensor in tree.flatten(result)[1] if tensor.requires_grad and not _is_among(tensor, given)]
        step = Step(CUSTOM if node.kind is FUNCTION else GRADIENT, inputs, inputs, node)
        self._add(step, [self.bind(tensor, self.described(tensor)) for tensor in made])
        return result

    def _add(self, step: Step, outputs: list[Value]) -> None:
        step.outputs = outputs
        self.steps.append(step)
        for value in outputs:
            value.step = step

    def _convert(self, argument: Tree, found: list[Value]) -> Tree:
        if isinstance(argument, Tensor):
            found.append(self.value_of(argument))
            return found[-1]
        if self._as_formulas and type(argument) in SYM_TYPES:
            return argument.node.value
        return [self._convert(item, found) for item in argument] if type(argument) in (list, tuple) else argument

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        facts, kwargs, inputs = FACTS.of(op), kwargs or {}, list[Value]()
        step = Step(facts.name, self._convert(args, inputs), inputs, self.node)
        step.facts, step.kwargs = facts, {name: self._convert(value, inputs) for name, value in kwargs.items()}
        is_tracked = torch.is_grad_enabled() and facts.name != "detach" and any(map(self.is_tracked, inputs))
        written = written_by(facts, args, kwargs) if facts.has_effects else []
        before = {id(tensor): self.value_of(tensor) for tensor in written}
        result = facts.call(*args, **kwargs)
        made = outputs_of(result, written)
        outputs = list(map(self.described, made))
        for tensor, value in zip(made, outputs, strict=True):
            if id(tensor) in before:
                self._writes[_memory(tensor)].append(value)
            if id(tensor) not in before or is_tracked or not self.is_tracked(before[id(tensor)]):
                self.bind(tensor, value, is_tracked and _may_have_history(facts, value))
            else:  # A write that autograd does not see leaves the old history on new elements.
                self._homes[value] = _Name(tensor, value, -1, False)
        if is_tracked and any(map(self.is_tracked, outputs)):
            self._add(step, outputs)
        elif outputs and (fill := self._fill(step)) is not None:
            self.fills[outputs[0]] = fill
        if not facts.shaped:
            self.reads.append((inputs, outputs))
        return result

    def _fill(self, step: Step) -> float | None:
        if step.name in _KEEP_FILLS and step.inputs:  # A Python number may stand for the tensor.
            fill = self.fills.get(step.inputs[0])
            return fill if fill in (0, 1) else None  # Any dtype holds these.
        fill = step["s"] if step.name == "scalar_tensor" else step["fill_value"] if "full" in step.name else None
        return fill if type(fill) in (int, float) else FILLS.get(step.name)


def _memory(tensor: Tensor) -> int:
    return _torch.storage_id(elements_of(tensor))


def _may_have_history(facts: Facts, value: Value) -> bool:
    is_number = value.dtype.is_floating_point or value.dtype.is_complex
    return is_number and not facts.shaped


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any([tensor is other for other in others])


def sources_of(value: Value) -> Sequence[Value]:
    return () if value.step is None else value.step.inputs


def in_order(
    values: Iterable[Value], done: Container[Value] = (), sources: Callable[[Value], Iterable[Value]] = sources_of
) -> Iterator[Value]:
    """These values and all that they come from, earliest first, without what is `done` by its turn."""
    stack, seen = [(value, False) for value in values], set()
    while stack:
        value, is_ready = stack.pop()
        if value in done:
            continue
        if is_ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack += [(value, True), *((source, False) for source in sources(value))]
