"""One call of an ATen op on values that may be held as rows, and the table of rules for those."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import without_saved_hooks
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import cost_of
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.graph import places_of
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.partitions import Partition
from graphsurgeon._train.share.rows import Rows, Shape


class Postponed:
    """Base of values that have no elements yet. `deferred` computes them, if anyone needs that."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    deferred: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


Value: TypeAlias = Tensor | Rows | Postponed
VALUES = (Tensor, Rows, Postponed)


def mapped(argument: Tree, function: Callable[[Any], Any], kinds: Any = VALUES) -> Tree:
    """Kernels take and give tensors singly, or in flat lists."""
    if isinstance(argument, kinds):
        return function(argument)
    if type(argument) in (list, tuple):
        return type(argument)([mapped(item, function, kinds) for item in argument])
    return argument


def leaves(argument: Tree, kinds: Any = VALUES) -> Iterator[Any]:
    for item in argument if type(argument) in (list, tuple) else (argument,):
        if isinstance(item, kinds):
            yield item
        elif type(item) in (list, tuple):
            yield from leaves(item, kinds)


class RowKernel:
    """An op with its arguments."""

    given: list[Tensor]  # Its operands as the user's code has them.
    shapes: list[Shape]  # Of a view's results.
    ran_on: list[Tensor] | None = None  # If its rule came down to the op itself: the tensors that it got.
    only_reshapes = False
    result: Tree = None  # As the user's code gets it.
    target: Tensor | None = None  # The rows that it may write in place. It copies any others first.

    def __init__(self, batch: Batch, facts: Facts, args: Tree, kwargs: dict[str, Any]) -> None:
        self.batch, self.facts, self.name, self.args, self.kwargs = batch, facts, facts.name, args, kwargs
        self.operands: list[Any] = list(leaves((*args, *kwargs.values())))

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the schema, or None if this overload has none of that name."""
        position, default = places_of(self.facts).get(name, (len(self.args), None))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def with_operands(self, operands: list[Any], **replaced: Any) -> tuple[list[Any], dict[str, Any]]:
        given = iter(operands)
        args = list(mapped(self.args, lambda _: next(given)))
        kwargs = {name: mapped(value, lambda _: next(given)) for name, value in self.kwargs.items()}
        for name, value in replaced.items():
            if (position := places_of(self.facts)[name][0]) < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return args, kwargs

    def run(self, operands: list[Tensor], on: Partition | None = None, **replaced: Any) -> Tree:
        """On these tensors in place of its operands. They hold the rows of `on`, or else are whole."""
        if self.facts.writes and operands[0] is not self.target:
            operands = [operands[0].clone(), *operands[1:]]
        self.ran_on = None if replaced else operands
        return self._called(*self.with_operands(operands, **replaced), on)

    def run_as_it_is(self) -> Tree:
        return self._called(self.args, self.kwargs, None)

    def _called(self, args: Any, kwargs: dict[str, Any], on: Partition | None) -> Tree:
        result = self.facts.call(*args, **kwargs)
        if self.facts.costly:
            self.batch.tally.add(cost_of(self.facts.op, tuple(args), kwargs, result), on)
        return result


# It gives what the op does, with values for tensors, or raises `NeedsWhole`. It leaves its operands as they are.
Rule = Callable[[RowKernel], Tree]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return register


class Deferred:
    """One result of a kernel on whole tensors, which is computed only if someone needs it.

    Skipped padding and the scores of hand-written attention are such. It keeps no activation of the values that are
    deferred themselves, so a chain of these costs next to no memory.
    """

    def __init__(self, kernel: RowKernel, number: int, run: Callable[[Callable[[], Tree]], Tree]) -> None:
        """`run` makes a call under the modes that the kernel had."""
        self._inputs = [getattr(operand, "deferred", None) or operand for operand in kernel.operands]
        self._states = self._states_now(kernel.batch)
        args, kwargs = kernel.with_operands([_HOLE] * len(self._inputs))
        self._kernel, self._number, self._run = RowKernel(kernel.batch, kernel.facts, args, kwargs), number, run
        self._result: Tensor | None = None
        for each in self._inputs:
            if isinstance(each, Tensor):
                kernel.batch.readers.setdefault(_torch.storage_id(each), weakref.WeakSet()).add(self)

    def _states_now(self, batch: Batch) -> list[Any]:
        held = [each.data if isinstance(each, Rows) else each for each in self._inputs]
        return [batch.state_of(each) for each in held if isinstance(each, Tensor)]

    def check(self) -> None:
        if self._states != self._states_now(self._kernel.batch):
            raise GraphSurgeonError(
                f"gs.share put off a `{self._kernel.name}` whose result is needed at {user_line()}, but one of its "
                "inputs has since been written in place. Write to a clone, or call the original module."
            )

    def whole(self) -> Tensor:
        stack = [self]
        while self._result is None:
            waiting = [each for each in stack[-1]._inputs if isinstance(each, Deferred) and each._result is None]
            if waiting:
                stack += waiting
            elif (last := stack.pop())._result is None:
                last._result = list(leaves(last._run(last._compute)))[last._number]
                last._inputs, last._states = [], []
        return self._result

    def _compute(self) -> Tree:
        self.check()
        operands: list[Any] = [
            each._result if isinstance(each, Deferred) else each.expanded() if isinstance(each, Rows) else each
            for each in self._inputs
        ]
        if self._kernel.name in ("view", "_unsafe_view"):
            operands[0] = operands[0].contiguous()
        return self._kernel.run(operands)


class Given(Deferred):
    """An input, whose padded positions need no computing."""

    def __init__(self, tensor: Tensor) -> None:
        self._result = tensor.clone()


_HOLE = Postponed()


def whole(value: Value, strides: Any = None) -> Tensor:
    """The tensor that a value stands for, with its padded positions."""
    if isinstance(value, Tensor):
        return value
    if value.deferred is None:
        assert isinstance(value, Rows)
        return value.expanded(strides)
    return value.deferred.whole() if isinstance(value, Postponed) else _out_of_turn(value.deferred)


def _out_of_turn(deferred: Deferred) -> Tensor:
    """A checkpointed block will not compute it again, so it must not see what is saved for it."""
    with without_saved_hooks():
        return deferred.whole()


def before_write(batch: Batch, tensor: Tensor) -> None:
    """The tensor is about to be written, or may be from now on, perhaps without autograd's knowing."""
    storage = _torch.storage_id(tensor)
    for deferred in list(batch.readers.pop(storage, ())):
        _out_of_turn(deferred)
    batch.uncounted_writes[storage] += 1
