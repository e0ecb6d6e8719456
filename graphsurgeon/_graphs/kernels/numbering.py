"""Value numbering: equal numbers stand for equal values. Kernel graphs and tapes both find their repeats by it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.graph import SUM, Value
from graphsurgeon._graphs.kernels.sizes.symbols import SYMBOLIC

_COMMUTATIVE = frozenset(("add", "mul", SUM))
_TENSORS = (Value, Tensor)


class Numbering(dict[Hashable, int]):
    """Gives the next number to each key that is new."""

    def __missing__(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))


def argument_key(argument: Tree, number_of: Callable[[Any], Hashable]) -> Hashable:
    if isinstance(argument, _TENSORS):
        return number_of(argument)
    if type(argument) in (list, tuple):
        return tuple([argument_key(item, number_of) for item in argument])
    return (type(argument), argument) if type(argument) in SYMBOLIC else tree.frozen(argument)


def kernel_key(
    op: Hashable, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], number_of: Callable[[Any], int]
) -> Hashable:
    """Equal for kernels that do the same to tensors of equal numbers."""
    given: list[Any] = [argument_key(argument, number_of) for argument in args]
    if name in _COMMUTATIVE and not kwargs and all([isinstance(argument, _TENSORS) for argument in args]):
        given.sort()
    return op, *given, *[(key, argument_key(kwargs[key], number_of)) for key in sorted(kwargs)]
