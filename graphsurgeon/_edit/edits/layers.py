"""The modules that `apply` puts into a model. Pickles of edited models name them."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.closures import Homes, bare, hold
from graphsurgeon._edit.portable import portable


def first_input(*args: Any, **kwargs: Any) -> Tree:
    return next(iter((*args, *kwargs.values())))


class Removed(nn.Identity):
    """Passes on the first of any arguments."""

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        return first_input(*args, **kwargs)


class Skipped(Removed):
    """Gives its first input, and then for each of `others` the argument at that position or keyword, or None."""

    def __init__(self, others: list[int | str | None]) -> None:
        super().__init__()
        self.others = others

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return first_input(*args, **kwargs), *map(given.get, self.others)


def remains_of(module: nn.Module, keeps: Sequence[str] = (), others: list[int | str | None] | None = None) -> nn.Module:
    """What stands in for a removed module: the children that it `keeps`, in turn, or else one that passes input on."""
    if keeps:
        new: nn.Module = nn.Sequential(OrderedDict((name, module.get_submodule(name)) for name in keeps))
    elif others is not None:
        new = Skipped(others)
    else:
        new = nn.Identity() if list(inspect.signature(module.forward).parameters) in (["input"], ["x"]) else Removed()
    new.training = module.training
    return new


class GraphSurgeonAttributeError(GraphSurgeonError, AttributeError):
    """A layer's weights, children and methods do not show through `Followed`, and `hasattr` says so."""


class Followed(nn.Sequential):
    """A module and what comes after it. The first takes any arguments, and its settings still show."""

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        return self[1](self[0](*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            first = vars(self).get("_modules", {}).get("0")
            if name.startswith("_") or not hasattr(first, name):
                raise
            found = vars(first).get(name, self)
            if found is self or isinstance(found, Tensor):
                raise GraphSurgeonAttributeError(
                    f"{user_line()} reads `{name}` of a {type(first).__name__} that gs.insert_after has put in a "
                    f"Sequential, and so could pass by the edit. Read `layer[0].{name}`. If that code calls the layer "
                    "too, gs.insert_after(gs.op(name, within=layer), new) keeps the layer in place. If it does not, "
                    "edit the layer before this one, or the parent."
                ) from None
            return found


class FunctionLayer(nn.Module):
    """A function as a module, with the modules and parameters that it closes over as its own."""

    def __init__(self, function: Callable[..., Tree], homes: Homes, parents: Collection[nn.Module]) -> None:
        super().__init__()
        self.function = bare(function)  # Set first, so that nothing that it closes over takes this name.
        self.function = hold(self, "", function, homes, parents)

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        return self.function(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "function": portable(self.function)}


def as_module(action: Callable[..., Tree], homes: Homes, parents: Collection[nn.Module]) -> nn.Module:
    return action if isinstance(action, nn.Module) else FunctionLayer(action, homes, parents)
