"""Noticing a parent that computes with an edited child's weights, and does not call the child."""

import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NoReturn

from torch import nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.module_tables import tables_of, weights_of
from graphsurgeon._base.errors import GraphSurgeonError, is_user_code
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.names import global_names


def refuse_bypass(label: str) -> NoReturn:
    raise GraphSurgeonError(
        f"Cannot edit `{label}`: its parent uses its weights without calling it. Leave it out of the site, and edit "
        "the layer before it or the parent."
    )


def weight_names(module: nn.Module) -> set[str]:
    return {name for table in tables_of(module)[:2] for name in table}


def names_in_forward(module: nn.Module) -> frozenset[str]:
    """Those that its `forward` mentions, with the methods and the functions of its file that this leads to.

    Watching slows every op, so this picks whom to watch. `forward` is among them only where it may be a child's.
    """
    cls: Any = type(module)
    assigned = vars(module).get("forward")  # As a trainer's, which may compute the loss from the head's weight.
    return _names_of_class(cls) if assigned is None else _names_of_class(cls) | _names_from(cls, [assigned])


@functools.lru_cache(maxsize=1024)
def _names_of_class(cls: type) -> frozenset[str]:
    return _names_from(cls, [vars(base).get("forward") for base in cls.__mro__])


def _names_from(cls: type, waiting: list[Any]) -> frozenset[str]:
    names, seen = set[str](), {}
    while waiting:
        function = getattr(found := waiting.pop(), "__func__", found)
        if not callable(function) or id(function) in seen:
            continue
        seen[id(function)] = function
        waiting.append(getattr(function, "__wrapped__", None))
        if isinstance(function, types.FunctionType):
            own = set(global_names(function.__code__))
            names |= own if is_user_code(function.__code__) and "super" not in own else own - {"forward"}
            waiting += [vars(base).get(name) for name in own for base in cls.__mro__ if base is not nn.Module]
            helpers = (function.__globals__.get(name) for name in own)
            waiting += [f for f in helpers if type(f) is types.FunctionType and f.__module__ == function.__module__]
    return frozenset(names)


def within_reach(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules below it that its `forward` can name."""
    names, waiting, seen = names_in_forward(parent), [parent], {parent}
    while waiting:
        is_indexed = isinstance(module := waiting.pop(), (nn.Sequential, nn.ModuleList, nn.ModuleDict))
        for name, child in tables_of(module)[2].items():
            if child is not None and child not in seen and (is_indexed or name in names):
                seen.add(child)
                waiting.append(child)
                yield child


def requiring_calls(labels: dict[nn.Module, str], called: Collection[nn.Module], call: Callable[[], Tree]) -> Tree:
    """Make the call of a parent that names a child's `forward`. Nothing shows a call of that, so each must be seen."""
    result = call()
    for module, label in labels.items():
        if module not in called:
            raise GraphSurgeonError(
                f"Cannot edit `{label}`: its parent does not call it, and may call its `forward` directly. Swap the "
                "module with gs.apply, or leave it out of the site."
            )
    return result


def watching(
    labels: dict[nn.Module, str], running: list[nn.Module], called: Collection[nn.Module], call: Callable[[], Tree]
) -> Tree:
    """Make the call, and raise if it used the weights of one of these modules and that is not in `called` by then.

    `running` is the stack of modules that are being called. One that has the same weight, by a tie, may use it.
    """
    try:
        with Reads(lambda: storages_of(running[-1:])) as reads:
            result = call()
    except AttributeError as error:
        if not (isinstance(error.obj, nn.Module) and error.obj in labels and error.obj not in called):
            raise
        if isinstance(error, GraphSurgeonError):  # The weights are there, behind what was inserted after them.
            refuse_bypass(labels[error.obj])
        raise GraphSurgeonError(
            f"Cannot edit `{labels[error.obj]}`: its parent reads its `{error.name}`, which the new module lacks. "
            "Give it one, or edit the parent."
        ) from error
    refuse_reads(labels, called, reads.storages)
    return result


def refuse_reads(labels: dict[nn.Module, str], called: Collection[nn.Module], read: set[int]) -> None:
    """Raise if the weights of one of these modules are in the storages that were `read`, and it was not called."""
    for module, label in labels.items():
        if module not in called and not read.isdisjoint(storages_of([module])):
            refuse_bypass(label)


def storages_of(modules: Iterable[nn.Module]) -> list[int]:
    own = [tensor for module in modules for tensor in weights_of(module).values()]
    with _torch.no_function_modes():
        return _torch.storage_ids(own)


class Reads(_torch.KernelMode):
    """Notes the memory that kernels take, other than what is `allowed` at that moment."""

    def __init__(self, allowed: Callable[[], Collection[int]] = tuple) -> None:
        self.storages: set[int] = set()
        self._allowed = allowed

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        self.storages.update({*_torch.storage_ids(tree.flatten((args, kwargs))[1])}.difference(self._allowed()))
        return op(*args, **(kwargs or {}))
