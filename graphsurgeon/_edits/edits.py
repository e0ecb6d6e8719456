"""The edits that a user asks `apply` or `rewrite` for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from graphsurgeon._errors import GraphSurgeonError, require_callable


@dataclass(frozen=True)
class Edit:
    """What is to be done where. It belongs to no model yet."""

    kind: str
    site: Any
    new: Any = None


def replace(site: Any, new: Callable[..., Any]) -> Edit:
    """An edit: call `new`, with the same arguments, in place of each module or op at `site`."""
    require_callable("gs.replace", new)
    return Edit("replace", site, new)


def insert_after(site: Any, new: Callable[..., Any] | None = None, *, each: Callable[[], Any] | None = None) -> Edit:
    """An edit: pass each value that `site` matches through `new`, or through a module that `each()` makes for it."""
    if (new is None) == (each is None) or isinstance(each, nn.Module):
        raise GraphSurgeonError("gs.insert_after takes either `new`, or a class or function that makes one as `each=`.")
    require_callable("gs.insert_after", new if each is None else each)
    return Edit("insert_after", site, new) if each is None else Edit("each", site, each)


def remove(site: Any) -> Edit:
    """An edit: the first input of each module or op at `site` passes through, and its weights go."""
    return Edit("remove", site)


def wrap(site: Any, factory: Callable[[nn.Module], Callable[..., Any]]) -> Edit:
    """An edit: call `factory(module)` in place of each module that `site` matches.

    `gs.apply` and `gs.rewrite` call `factory` at once, for each match. What it returns may call the module.
    """
    require_callable("gs.wrap", factory)
    return Edit("wrap", site, factory)


def extract(*sites: Any) -> Edit:
    """An edit for `gs.rewrite`: return a dict of the values at `sites`, by name, and run nothing past the last."""
    if not sites:
        raise GraphSurgeonError('gs.extract needs one or more sites, as in gs.extract("layer1", "layer2").')
    return Edit("extract", sites)
