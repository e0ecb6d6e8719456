"""Ops with formulas for their sizes. They give placeholders their shapes at sizes that no call has had."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from graphsurgeon._graphs.kernels.sizes.symbols import Formula, Values, formula, is_symbolic
from graphsurgeon._train.follow.paths import Alone, DeferredOp, Like, Path, Spec

Key = tuple[Any, ...]  # An op's function, arguments, keywords and modes, and what is known of each new input.
Layout = tuple[Sequence[int], Sequence[int]]  # A shape and strides.


def split(key: Key) -> tuple[Hashable, list[int]]:
    """A key's skeleton, and the whole numbers that were in it: each new input's layout, and then the arguments."""
    numbers: list[int] = []
    met, rest = iter(key[4:]), []
    for item in met:
        if type(item) is torch.Size:
            numbers += (*item, *next(met))
        rest.append((torch.Size, len(item)) if type(item) is torch.Size else item)
    args = _blank((tuple, *key[1]), numbers)
    return (key[0], args, *[(name, _blank(spec, numbers)) for name, spec in key[2]], key[3], *rest), numbers


def ranks_in(key: Key) -> list[int]:
    """Of the new inputs."""
    return [len(item) for item in key[4:] if type(item) is torch.Size]


def _blank(spec: Spec, numbers: list[int]) -> Hashable:
    if type(spec) is int:
        return spec
    kind = spec[0]
    if kind is tuple or kind is list or kind is slice:
        return kind, *[_blank(item, numbers) for item in spec[1:]]
    if kind is torch.Size:
        numbers += spec[1]
        return kind, len(spec[1])
    if kind is int or issubclass(kind, np.integer):
        numbers.append(int(spec[1]))
        return (kind,)
    return spec


def with_numbers(op: DeferredOp, numbers: Sequence[Any]) -> DeferredOp:
    """The op with other whole numbers among its arguments, in the order of `split`."""
    rest = iter(numbers)
    args = _refilled((tuple, *op.args), rest)[1:]
    return op._replace(args=args, kwargs=tuple([(name, _refilled(spec, rest)) for name, spec in op.kwargs]))


def _refilled(spec: Spec, numbers: Iterator[Any]) -> Spec:
    if type(spec) is int:
        return spec
    kind = spec[0]
    if kind is tuple or kind is list or kind is slice:
        return kind, *[_refilled(item, numbers) for item in spec[1:]]
    if kind is torch.Size:
        return tuple, *[(int, next(numbers)) for _ in spec[1]]
    is_number = kind is int or issubclass(kind, np.integer)
    return (int, number) if is_number and type(number := next(numbers)) is not int else spec


class Form(Path):
    """The ops so far, at all the sizes that its guards and those of the forms before it admit."""

    def __init__(
        self, op: DeferredOp, key: Key, inputs: list[Layout], arguments: list[int], symbols: range, places: list[int]
    ):
        """It is the first to meet the `symbols`, which are at these `places` among the numbers of its key."""
        super().__init__(op, key)
        self.inputs, self.arguments, self._symbols, self._places = inputs, arguments, symbols, places
        numbers = [*(number for shape, strides in inputs for number in (*shape, *strides)), *arguments]
        self._skeleton = split(key)[0]
        self._numbers = formula(numbers) if is_symbolic(numbers) else None
        self.guards: Formula | None = None
        self.layouts: Formula | None = None  # Of its new results, if they vary.
        self.alone: dict[Hashable, Alone] = {}  # The next ops that cannot be put off, by their skeletons.

    def admits(self, key: Key, values: list[int]) -> bool:
        """It adds the values of its symbols to those of the earlier ones."""
        if self._numbers is None:
            if key != self.key:
                return False
        else:
            skeleton, numbers = split(key)
            if skeleton != self._skeleton:
                return False
            values[self._symbols.start :] = [numbers[place] for place in self._places]
            if self._numbers(values) != numbers:
                return False
        return self.guards is None or self.guards(values)

    def values_among(self, values: list[int]) -> Values:
        return tuple(values[: self._symbols.stop])

    def op_for(self, key: Key, values: list[int]) -> DeferredOp:
        op: DeferredOp = self.op
        items = op.items
        if self.layouts is not None:
            layouts = self.layouts(values)
            items = tuple([_laid(item, layouts.pop(0)) if type(item) is Like else item for item in items])
        return tuple.__new__(DeferredOp, (op.func, key[1], key[2], *op[3:6], items, *op[7:]))


def _laid(like: Like, layout: Layout) -> Like:
    return tuple.__new__(Like, (torch.Size(layout[0]), layout[1], *like[2:]))


class Cursor:
    """How far one stretch agrees with a family, which is the forms of the ops of an earlier one."""

    def __init__(self, family: list[Form]) -> None:
        self.family, self.count = family, 0
        self.values: list[int] = []
        self._taken: Key | None = None  # The latest key that the next form has admitted.

    @property
    def at(self) -> Form:
        return self.family[self.count - 1]

    def catches_up(self, keys: list[Key]) -> bool:
        while self.count < len(keys) and (keys[self.count] is self._taken or self.takes(keys[self.count])):
            self.count += 1
        return self.count == len(keys)

    def takes(self, key: Key) -> bool:
        is_taken = self.count < len(self.family) and self.family[self.count].admits(key, self.values)
        self._taken = key if is_taken else None
        return is_taken


class Oracle:
    """It knows the next op of a stretch that has left the tree, if any family does."""

    def __init__(self, families: list[list[Form]], keys: list[Key]) -> None:
        """`keys` grows with the stretch."""
        self._cursors, self._keys = list(map(Cursor, reversed(families))), keys

    def agreeing(self) -> Iterator[Cursor]:
        """The families that have all the ops so far. The newest come first."""
        for cursor in list(self._cursors):
            if cursor.catches_up(self._keys):
                yield cursor
            else:
                self._cursors.remove(cursor)

    def next(self, key: Key) -> tuple[Form, DeferredOp] | tuple[Alone | None, None]:
        for cursor in self.agreeing():
            if cursor.takes(key):
                form = cursor.family[cursor.count]
                return form, form.op_for(key, cursor.values)
            if cursor.count and cursor.at.alone and (alone := cursor.at.alone.get(split(key)[0])) is not None:
                return alone, None
        return None, None
