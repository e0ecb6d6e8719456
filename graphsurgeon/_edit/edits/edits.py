"""The edits that a user asks `apply` or `rewrite` for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from graphsurgeon._base import bytecode
from graphsurgeon._base.errors import GraphSurgeonError, require_callable
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.layers import first_input
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._graphs.tape.grammar import Site


@dataclass(frozen=True)
class Edit:
    """What is to be done where. It belongs to no model yet.

    | `kind` | What `new` does |
    |---|---|
    | replace | It takes the arguments of the module or op, and runs in its place |
    | insert_after | It takes the site's value, and gives the one that the call goes on with |
    | wrap | It takes each module, and makes what replaces that |
    | each | It takes nothing, and makes what is inserted after each match |
    | extract | Nothing: the call returns the values at the sites |
    """

    kind: Literal["replace", "insert_after", "wrap", "each", "extract"]
    site: Site
    new: Callable[..., Tree] = first_input
    check: Callable[[Rule], None] | None = None  # Raises for a match that the edit does not suit.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, new=first_input if state["new"] is None else state["new"])  # As older pickles have it.

    @property
    def sites(self) -> tuple[Site, ...]:
        """Those that `extract` was given."""
        return self.site if isinstance(self.site, tuple) else (self.site,)


def replace(site: Site, new: Callable[..., Tree]) -> Edit:
    """An edit: call `new`, with the same arguments, in place of each module or op at `site`.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        >>> gs.rewrite(net, gs.replace("0", torch.abs))(torch.tensor([-2.0]))
        tensor([2.])
    """
    require_callable("gs.replace", new)
    return Edit("replace", site, new)


def insert_after(site: Site, new: Callable[..., Tree] | None = None, *, each: Callable[[], Any] | None = None) -> Edit:
    """An edit: pass each value that `site` matches through `new`, or through a module that `each()` makes for it.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        >>> gs.rewrite(net, gs.insert_after("0", lambda value: value + 1))(torch.tensor([-2.0]))
        tensor([1.])
    """
    given = each if new is None else new
    if given is None or (new is not None and each is not None) or isinstance(each, nn.Module):
        raise GraphSurgeonError("gs.insert_after takes either `new`, or a class or function that makes one as `each=`.")
    require_callable("gs.insert_after", given)
    return Edit("each" if new is None else "insert_after", site, given)


def remove(site: Site) -> Edit:
    """An edit: the first input of each module or op at `site` passes through, and its weights go.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        >>> gs.rewrite(net, gs.remove(torch.nn.ReLU))(torch.tensor([-2.0]))
        tensor([-2.])
    """
    return Edit("replace", site, first_input, check_removable)


def check_removable(rule: Rule) -> None:
    if not rule.is_call:
        raise GraphSurgeonError(f"gs.remove takes a module or an op, and `{rule.label}` is neither.")
    if rule.role == "output" and _returns_tuples(rule.owner):
        raise GraphSurgeonError(
            f"gs.remove cannot pass one input through `{rule.label}`, which returns a tuple. To skip it, give its "
            "caller every item that it reads, as gs.replace(site, lambda x, *_, **__: (x, None)) does for a pair. Or "
            "let it run for the other items: gs.wrap(site, lambda m: lambda x, *a, **k: (x, *m(x, *a, **k)[1:]))."
        )


def _returns_tuples(module: nn.Module) -> bool:
    """A caller that unpacks a pair would take a batch of two apart without an error.

    Only the code can tell, since a removed module never runs and `gs.apply` makes no call. The answer refuses an edit,
    and never changes what one does.
    """
    forward = inspect.unwrap(type(module).forward)
    return hasattr(forward, "__code__") and bytecode.returns_tuples(forward.__code__)


def wrap(site: Site, factory: Callable[[nn.Module], Callable[..., Tree]]) -> Edit:
    """An edit: call `factory(module)` in place of each module that `site` matches.

    `gs.apply` and `gs.rewrite` call `factory` at once, for each match. What it returns may call the module.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        >>> gs.rewrite(net, gs.wrap("0", lambda layer: lambda x: x + layer(x)))(torch.tensor([2.0]))
        tensor([4.])
    """
    require_callable("gs.wrap", factory)
    return Edit("wrap", site, factory)


def extract(*sites: Site) -> Edit:
    """An edit for `gs.rewrite`: return a dict of the values at `sites`, by name.

    After the first call, a call ends at the last of them if each names its call, as "layer2#0" does. Otherwise the rest
    of the Python runs too, since it might reach a site again, and its unused tensor work is dropped.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        >>> gs.rewrite(net, gs.extract("0"))(torch.tensor([-2.0]))
        {'0': tensor([0.])}
    """
    if not sites:
        raise GraphSurgeonError('gs.extract needs one or more sites, as in gs.extract("layer1", "layer2").')
    return Edit("extract", sites)
