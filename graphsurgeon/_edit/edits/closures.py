"""The weights that a user's function closes over. A module holds them, and the function follows what that holds."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.module_tables import weights_of
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.portable import portable
from graphsurgeon._edit.substitution import Substitution
from graphsurgeon._graphs.tape.names import reachable

Homes = dict[int, tuple[nn.Module, str]]  # By the id of a weight or buffer.


def homes_in(modules: Iterable[nn.Module]) -> Homes:
    return {id(t): (m, name) for m in modules for name, t in weights_of(m).items()}


def hold(
    holder: nn.Module, label: str, action: Callable[..., Tree], homes: Homes, parents: Collection[nn.Module] = ()
) -> Callable[..., Tree]:
    """Register the modules and parameters that `action` is or closes over, and give what to call for it.

    `holder` is to be a child of `parents`, so it must not hold a module that contains one of those.
    """
    action, links = bare(action), []
    for name, value in reachable([(label, action)]):
        home = homes.get(id(value))
        if isinstance(value, nn.Module) and any(each in parents for each in value.modules()):
            continue
        if isinstance(value, (nn.Module, nn.Parameter)):
            key = (name if value is action else f"{label}.{name}").strip(".").replace(".", "_") or "new"
            while hasattr(holder, key):
                key += "_"
            if home is None:
                setattr(holder, key, value)
                home = holder, key
            else:  # The model stores it. Checkpoints of earlier releases have it here too.
                holder.register_parameter(key, None)
                holder.register_load_state_dict_pre_hook(functools.partial(drop_key, key))
        if isinstance(value, Tensor) and home is not None:
            links.append((value, *home))
    return Closure(action, links) if links else action


def drop_key(key: str, _: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    state.pop(prefix + key, None)


def bare(action: Callable[..., Tree]) -> Callable[..., Tree]:
    return action.function if type(action) is Closure else action


class Closure:
    """A function that uses the tensors that are now in the places of those that it closes over.

    `load_state_dict(assign=True)`, `to_empty`, `functional_call` and FSDP put other tensors there.
    """

    def __init__(self, function: Callable[..., Tree], links: list[tuple[Tensor, nn.Module, str]]) -> None:
        self.function, self._links = function, links

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        now = [(old, getattr(home, name)) for old, home, name in self._links]
        moved = [(old, new) for old, new in now if new is not old]
        if not moved:
            return self.function(*args, **kwargs)
        run = torch.compiler.disable(_substituting) if torch.compiler.is_dynamo_compiling() else _substituting
        return run(moved, self.function, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": portable(self.function)}


@interruptible
def _substituting(
    moved: list[tuple[Tensor, Tensor]], function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tree:
    with Substitution({id(old): new for old, new in moved}, _refuse_custom_function) as substitution:
        return substitution.swapped(function(*args, **kwargs))


def _refuse_custom_function() -> None:
    if _torch.in_custom_function():
        raise GraphSurgeonError(
            f"A weight that an edit's function closes over has been replaced, and the custom Function at "
            f"{user_line()} would send its gradient to the old one. Make the edit a module that holds the weight."
        )
