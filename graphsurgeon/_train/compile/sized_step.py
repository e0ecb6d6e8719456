"""Recording a step once for all the sizes that its inputs and its whole-number arguments may have."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.graph import Value
from graphsurgeon._graphs.kernels.hollow import Run
from graphsurgeon._graphs.kernels.sizes.sizing import (
    call_sized,
    elements_of,
    formulas_of,
    on_elements,
    placement_of,
    sized,
)
from graphsurgeon._graphs.kernels.sizes.symbols import Marked, Sizes, Unsized, Values, formula, mapped, packed_strides
from graphsurgeon._graphs.kernels.sizes.symints import symbolic
from graphsurgeon._graphs.tape.tape import BOUNDARY, GUARD, Node
from graphsurgeon._train.compile.script import Around, call_unless_guard
from graphsurgeon._train.compile.watcher import StepWatcher


class VaryingSizes(NamedTuple):
    """What varies between the calls of one step. In the script's nodes, the arguments that vary are `Marked`."""

    sizes: Sizes
    inputs: Sequence[tuple[Sequence[int], Sequence[int]]]  # The shape and the strides of each, as formulas.


class SizedWatcher(StepWatcher):
    """Its values have formulas for sizes, and so do its steps for the arguments that came from sizes."""

    def __init__(self, first: Node, run: Run, varying: VaryingSizes) -> None:
        super().__init__(first, functools.partial(call_sized, run=run))
        self._varying = varying

    def stand_in(self, tensor: Tensor, position: int) -> Tensor:
        return sized(tensor, *mapped(self._varying.inputs[position], self._varying.sizes.own))

    def seed_for(self, result: Tensor) -> Tensor:
        shape = placement_of(result).shape
        return sized(super().seed_for(elements_of(result)), shape, packed_strides(shape))

    def source(self, tensor: Tensor) -> Value:
        return super().source(elements_of(tensor))

    def value_of(self, tensor: Tensor) -> Value:
        return super().value_of(elements_of(tensor))

    def _value(self, tensor: Tensor) -> Value:
        value = Value(tensor)
        if (place := formulas_of(tensor)) is not None:
            value.shape, value.strides, value.offset = tuple(place.shape), tuple(place.strides), place.offset
        return value

    def _is_reshaped(self, tensor: Tensor, value: Value) -> bool:
        return placement_of(tensor)[:2] != (value.shape, value.strides)

    def _call(self, node: Node, tensors: list[Tensor]) -> Tree:
        return _call_with(node, tensors, lambda marked: symbolic(self._varying.sizes.own(marked.size)))

    def _kernel(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return on_elements(super()._kernel, facts, args, kwargs)

    def _check_contents(self, value: Value, tensor: Tensor) -> None:
        if formulas_of(tensor) is not None:
            raise Unsized("it reads the elements of a tensor whose sizes vary")
        super()._check_contents(value, tensor)


def calling_at(sizes: Values) -> Around:
    """What calls a script's nodes as eager PyTorch would, where the symbols have these values."""

    def call(node: Node, tensors: list[Tensor]) -> Tree:
        if node.kind in (GUARD, BOUNDARY):
            return None
        return _call_with(node, tensors, lambda marked: formula(marked.size)(sizes))

    return call if sizes else call_unless_guard


def _call_with(node: Node, tensors: list[Tensor], number: Callable[[Marked], int | torch.SymInt]) -> Tree:
    args = [mapped(tree.build(each, tensors), number) for each in node.args]
    return node.func(*args, **{name: mapped(tree.build(each, tensors), number) for name, each in node.kwargs.items()})
