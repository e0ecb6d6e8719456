"""Noticing a parent that computes with an edited child's weights, and does not call the child."""

import functools
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from torch import nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree, own_attributes
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._tape.names import global_names


def refuse_bypass(label: str) -> NoReturn:
    raise GraphSurgeonError(
        f"Cannot edit `{label}`: its parent uses its weights without calling it. Leave it out of the site, or edit "
        "the parent."
    )


def weight_names(module: nn.Module) -> set[str]:
    return {name for table in _torch.tables(module)[:2] for name in table}


def names_in_forward(module: nn.Module) -> frozenset[str]:
    """Those that its `forward` mentions, with the methods and the functions of its file that this leads to.

    Watching slows every op, so this picks whom to watch. It never decides that an edit fails.
    """
    cls: Any = type(module)
    assigned = vars(module).get("forward")  # As a trainer's, which may compute the loss from the head's weight.
    return _names_of_class(cls) if assigned is None else _names_of_class(cls) | _names_from(cls, [assigned])


@functools.lru_cache(maxsize=1024)
def _names_of_class(cls: type) -> frozenset[str]:
    return _names_from(cls, [vars(base).get("forward") for base in cls.__mro__])


def _names_from(cls: type, waiting: list[Any]) -> frozenset[str]:
    names, seen = {"forward"}, set()
    while waiting:
        function = getattr(found := waiting.pop(), "__func__", found)
        if (inner := own_attributes(function).get("__wrapped__")) is not None and function not in seen:
            waiting.append(inner)
        if isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            names.update(own := set(global_names(function.__code__)))
            waiting += [vars(base).get(name) for name in own for base in cls.__mro__ if base is not nn.Module]
            helpers = (function.__globals__.get(name) for name in own)
            waiting += [f for f in helpers if type(f) is types.FunctionType and f.__module__ == function.__module__]
    return frozenset(names)


def within_reach(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules below it that its `forward` can name."""
    names, waiting, seen = names_in_forward(parent), [parent], {parent}
    while waiting:
        is_indexed = isinstance(module := waiting.pop(), (nn.Sequential, nn.ModuleList, nn.ModuleDict))
        for name, child in _torch.tables(module)[2].items():
            if child is not None and child not in seen and (is_indexed or name in names):
                seen.add(child)
                waiting.append(child)
                yield child


def watching(labels: dict[nn.Module, str], called: Collection[nn.Module], call: Callable[[], Tree]) -> Tree:
    """Make the call, and raise if it used the weights of one of these modules and that is not in `called` by then."""
    try:
        with Reads() as reads:
            result = call()
    except AttributeError as error:
        if not (isinstance(error.obj, nn.Module) and error.obj in labels and error.obj not in called):
            raise
        raise GraphSurgeonError(
            f"Cannot edit `{labels[error.obj]}`: its parent reads its `{error.name}`, which the new module lacks. "
            "Give it one, or edit the parent."
        ) from error
    with _torch.no_function_modes():
        for module, label in labels.items():
            own = (tensor for table in _torch.tables(module)[:2] for tensor in table.values() if tensor is not None)
            used = {
                id(tensor) for tensor in own if module not in called and _torch.storage_id(tensor) in reads.storages
            }
            if used and used - {id(p) for other in called for p in other.parameters(recurse=False)}:  # Or it is tied.
                refuse_bypass(label)
    return result


class Reads(_torch.KernelMode):
    """Notes the memory that kernels take."""

    def __init__(self) -> None:
        self.storages: set[int] = set()

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        self.storages.update(_torch.storage_ids(tree.flatten((args, kwargs))[1]))
        return op(*args, **(kwargs or {}))
