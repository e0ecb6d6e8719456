"""The functions that a generated `GraphModule` calls besides PyTorch's."""

from collections.abc import Callable

from torch import Tensor
from torch.fx import has_side_effect

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.tape.changes import Change, change_leaves


@has_side_effect
def guard(found: Tree, expected: Tree, what: str) -> None:
    """Check a Python value that the recording relied on."""
    if found is not expected and not tree.same_template(_plain(found), _plain(expected)):
        raise Inexact(f"{what} was {expected!r} when this graph was recorded, and is {found!r}. Trace this call.")


def _plain(value: Tree) -> Template:
    return tree.flatten(tuple(value) if isinstance(value, tuple) else value)[0]


@has_side_effect
def guard_same(first: Tensor, second: Tensor, what: str) -> None:
    if first is not second:
        raise Inexact(f"{what} were one tensor when this graph was recorded, and are two. Trace this call.")


@has_side_effect
def unrecorded(reason: str, *inputs: Tensor) -> None:
    raise GraphSurgeonError(f"This graph can be read but not run: {reason}. Call the original instead.")


def named(name: str, function: Callable[..., Tree]) -> Callable[..., Tree]:
    """fx prints and imports a target by its name, so give every closure a plain one of its own."""

    def target(*args: Tree, **kwargs: Tree) -> Tree:
        return function(*args, **kwargs)

    target.__name__ = target.__qualname__ = name
    target.__module__ = "gs"
    return target


def changer(template: Template, changes: tuple[Change, ...]) -> Callable[..., Tree]:
    def change(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves = list(tensors)
        change_leaves(template, leaves, changes, _apply_to_copy)
        return tuple(leaves)

    return named("change", change)


def _apply_to_copy(change: Change, old: Tree) -> Tree:
    return tree.map_tensors(Tensor.clone, change(old, is_new_call=True))  # Later nodes may write to it.
