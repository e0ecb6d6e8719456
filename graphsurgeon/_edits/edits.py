"""The edits that a user asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from graphsurgeon._errors import GraphSurgeonError, require_callable


@dataclass(frozen=True)
class Edit:
    kind: str
    site: Any
    new: Any = None


def replace(site: Any, new: Callable[..., Any]) -> Edit:
    """An edit for `gs.rewrite`: call `new`, with the same arguments, in place of each module or op at `site`."""
    require_callable("gs.replace", new)
    return Edit("replace", site, new)


def insert_after(site: Any, new: Callable[..., Any]) -> Edit:
    """An edit for `gs.rewrite`: pass each value that `site` matches through `new`."""
    require_callable("gs.insert_after", new)
    return Edit("insert_after", site, new)


def wrap(site: Any, factory: Callable[[nn.Module], Callable[..., Any]]) -> Edit:
    """An edit for `gs.rewrite`: call `factory(module)` in place of each module that `site` matches.

    `gs.rewrite` calls `factory` at once, for each match. What it returns may call the module.
    """
    require_callable("gs.wrap", factory)
    return Edit("wrap", site, factory)


def extract(*sites: Any) -> Edit:
    """An edit for `gs.rewrite`: return a dict of the values at `sites`, by name, and run nothing past the last."""
    if not sites:
        raise GraphSurgeonError('gs.extract needs one or more sites, as in gs.extract("layer1", "layer2").')
    return Edit("extract", sites)
