"""A change: a value for a site, or a function from the site's value to a new one."""

import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, Inexact, user_line
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.application import Application
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._graphs.tape.tape import Meta, Node, Place, Tape, meta_of
from graphsurgeon._graphs.tape.variables import Variables


class Change:
    """What the user gave for one target, a value or a function. Called on the old value, it gives the new one."""

    def __init__(self, target: Target, new: Tree, tape: Tape) -> None:
        self.path, self.label = target.path, target.label
        self.function = new if callable(new) and not callable(target.template) else None
        self.reshapes: str | None = None
        self._start: tuple[RandomState, Variables] | None = None  # As the function's first call found them.
        self.first: Application | None = None
        self.ahead: Tree = None  # The function's result, if it was called ahead of its turn. It serves once.
        self.further: Change | None = None  # The function that gave this value, for calls that the tape lacks.
        # A template of its own, so that the user's containers are neither changed nor read again later.
        self._template, self.tensors = tree.flatten(None if self.function is not None else new)
        if isinstance(new, types.FunctionType) and self.function is not None:
            if new.__code__.co_argcount - len(new.__defaults__ or ()) > 1:
                raise GraphSurgeonError(
                    f"The function for `{self.label}` must take one argument, the value, as in `lambda h: h * 2`."
                )
        elif self.function is None:
            self._check(target.template, [tape.metas[slot] for slot in target.node.outputs], new)

    def keep_apart(self) -> None:
        """Take copies, so that the user may refill the tensors while this change waits for its turn."""
        self.tensors = [exact_copy(tensor) for tensor in self.tensors]

    @property
    def is_new_function(self) -> bool:
        return self.function is not None and self._start is None

    def named_tensors(self) -> dict[str, Tensor]:
        return {name: self.tensors[ref] for name, ref in tree.walk(self._template, self.label) if type(ref) is tree.Ref}

    def equals(self, template: Template) -> bool:
        return tree.same_template(self._template, template)

    def __call__(self, old: Tree, is_new_call: bool = False) -> Tree:
        """A value that a run no longer holds is made again, so for the same value a function has to give the same.

        That is not checked in a new call of the user's code or graph, which reads all state as it is now.
        """
        if self.function is None:
            return tree.build(self._template, self.tensors)
        if self.ahead is not None:
            new, self.ahead = self.ahead, None
            return new
        template, tensors = tree.flatten(old)
        copy = tree.build(template, [tensor.clone() for tensor in tensors])  # The function may write to it.
        first = self.first if self.first is not None and self.first.took(tensors) else None
        if self._start is None:  # Draw afresh once, and then the same whenever this change is applied again.
            variables = Variables(self.function)
            self._start = RandomState(variables.generators()), variables
            new = self.function(copy)
            variables.leave_out_assigned()
        else:
            random, variables = self._start
            with random.replayed():  # On another value it is a hook like any, which may read what another just set.
                new = (self.function if first is None else variables.function())(copy)
        new = copy if new is None else new
        self._check(template, [meta_of(tensor) for tensor in tensors], new)
        if first is not None and not is_new_call and first.gave_other_than(new):
            raise GraphSurgeonError(
                f"This run is stale: its function for `{self.label}` now gives another result for the same value, so "
                f"something that it reads has changed. Before {user_line()}, make the rerun again, or make it with the "
                "function's result in place of the function."
            )
        self.first = self.first or Application(tensors, new)
        return new

    def _check(self, template: Template, metas: Sequence[Meta], new: Tree) -> None:
        new_template, tensors = tree.flatten(new)
        for where, old_part, new_part in pairs(template, new_template, self.label):
            if type(old_part) is not tree.Ref or type(new_part) is not tree.Ref:
                if tree.refs(old_part) or tree.refs(new_part):
                    raise GraphSurgeonError(
                        f"Cannot change `{where}`: it is {_describe(old_part)}, and the change gives "
                        f"{_describe(new_part)}. Keep the structure, name one leaf of it, or trace a new call."
                    )
                continue
            old, found = metas[old_part], meta_of(tensors[new_part])
            for expected, given in ((old.dtype, found.dtype), (old.device, found.device)):
                if expected != given:
                    raise GraphSurgeonError(
                        f"Cannot change `{where}`: it is {expected}, and the change is {given}. "
                        f"Convert it with `.to({expected if expected is old.dtype else repr(str(expected))})`."
                    )
            if old.shape != found.shape and old.shape is not None and found.shape is not None:
                self.reshapes = f"`{where}` had shape {tuple(old.shape)}, and the change has {tuple(found.shape)}"


class SiteChange(NamedTuple):
    """A change at one of the targets that its site matched."""

    target: Target
    change: Change
    spreads: bool  # Whether it would also apply to further calls of the target.


Parsed = list[SiteChange]
# Each place or node with its changes, in order. Places hold for any call of the code, and indices for one tape.
Changes = dict[Place, tuple[Change, ...]]
NodeChanges = dict[int, tuple[Change, ...]]


class Touched(NamedTuple):
    """The leaves of a node's result that its changes replace."""

    refs: frozenset[int]
    reads: bool  # Whether the changes need the old values.

    @classmethod
    def by(cls, node: Node, changes: Sequence[Change]) -> "Touched":
        refs = frozenset(ref for change in changes for ref in tree.refs(tree.template_at(node.result, change.path)))
        return cls(refs, any(change.function is not None for change in changes))


def touched_by(tape: Tape, changes: NodeChanges) -> frozenset[tuple[int, Touched]]:
    return frozenset((index, Touched.by(tape.nodes[index], chain)) for index, chain in changes.items())


def _describe(part: Template) -> str:
    if type(part) is tree.Ref:
        return "a tensor"
    if type(part) is not tree.Box:
        return "None" if part is None else f"a value of type {type(part).__name__}"
    if issubclass(part.cls, (tuple, list)):
        return f"a {part.cls.__name__} of {len(part.items)}"
    return f"a {part.cls.__name__} with {', '.join(map(repr, part.keys)) or 'no keys'}"


def pairs(old: Template, new: Template, where: str = "") -> list[tuple[str, Template, Template]]:
    """The corresponding parts of two templates, down to leaves or to where their structures part."""
    if type(old) is tree.Box and type(new) is tree.Box and set(old.keys) == set(new.keys):
        alike = old.cls is new.cls or any(
            issubclass(old.cls, kind) and issubclass(new.cls, kind) for kind in ((tuple, list), dict)
        )
        if alike:
            parts = dict(zip(new.keys, new.items, strict=True))
            children = zip(old.keys, old.items, strict=True)
            return [pair for key, item in children for pair in pairs(item, parts[key], where + tree.spell(key))]
    return [(where, old, new)]


def with_change(earlier: tuple[Change, ...], change: Change) -> tuple[Change, ...]:
    """A node's changes, in order, without those that the new one overwrites."""
    if change.function is None:
        earlier = tuple(old for old in earlier if old.path[: len(change.path)] != change.path)
    return (*earlier, change)


def changes_at(changes: Changes, place: Place) -> tuple[Change, ...]:
    """Those of this call of the place's owner, or else those for the calls that the recording did not make."""
    return changes.get(place) or changes.get(place._replace(call=None), ())


def with_added(changes: Changes, place: Place, change: Change) -> Changes:
    return {**changes, place: with_change(changes_at(changes, place), change)}


def change_leaves(
    template: Template,
    leaves: list[Any],
    changes: Iterable[Change],
    apply: Callable[[Change, Tree], Tree] = operator.call,
) -> None:
    """Apply `changes` to the tensors of a recorded value. The structure around them is part of the recording."""
    for change in changes:
        _change_once(template, leaves, change, apply)


def _change_once(template: Template, leaves: list[Any], change: Change, apply: Callable[[Change, Tree], Tree]) -> None:
    part = tree.template_at(template, change.path)
    new_template, tensors = tree.flatten(apply(change, None if change.function is None else tree.build(part, leaves)))
    given: dict[int, Tensor] = {}
    for where, old, new in pairs(part, new_template, change.label):
        if type(old) is not tree.Ref:
            if not tree.same_template(old, new):
                raise Inexact(f"`{where}` is not a tensor, so its value is part of the recording")
        elif given.setdefault(old, tensors[new]) is not tensors[new]:
            raise Inexact(f"`{where}` was the same tensor as another part of `{change.label}`")
        elif type(tensors[new]) not in (Tensor, nn.Parameter):
            raise Inexact(f"`{where}` is changed to a tensor subclass, which may redefine any op")
    for ref, tensor in given.items():
        leaves[ref] = tensor


def check_separable(target: Target, change: Change) -> None:
    """Raise `Inexact` where the recording cannot tell the target's users from other users of its tensors."""
    node, own = target.node, tree.refs(target.template)
    if not own:
        if change.function is not None or not change.equals(target.template):
            raise Inexact(f"`{target.label}` ({node.source}) is not a tensor, so its value is part of the recording")
    elif target.path and sum(ref in own for ref in tree.refs(node.result)) > len(own):
        raise Inexact(f"`{target.label}` ({node.source}) was the very same tensor as one passed beside it")
    elif any(slot in node.unpatchable for slot in target.slots):
        raise Inexact(f"`{target.label}` ({node.source}) is a weight, a tensor subclass, or its op's own input")
