"""The values of a tape that a site names."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.tape.grammar import (
    LISTS,
    InputOf,
    NoSuchPart,
    Selector,
    Site,
    Vocabulary,
    fits,
    is_pattern,
    listed,
    no_such_site,
    only,
    path_to,
    select,
    short,
    unknown,
)
from graphsurgeon._graphs.tape.names import join, parameter_names
from graphsurgeon._graphs.tape.tape import BOUNDARY, Node, Place, Tape

WEIGHT = "weight"  # The role of a parameter's or buffer's place, whose owner is its name.


class Target(NamedTuple):
    """The part at `path` of what a node gives."""

    node: Node
    path: tree.Path
    label: str

    @classmethod
    def output_of(cls, tape: Tape) -> "Target":
        """What the whole call returns."""
        return cls(tape.result, (), "output")

    @property
    def is_weight(self) -> bool:
        """If so, its node is not on the tape."""
        return self.node.index < 0

    @property
    def template(self) -> Template:
        return tree.template_at(self.node.result, self.path)

    @property
    def slots(self) -> list[int]:
        return [self.node.outputs[ref] for ref in dict.fromkeys(tree.refs(self.template))]

    def build(self, tensors: list[Tensor]) -> Tree:
        """Its value, from a tensor for each of its slots."""
        return tree.build(self.template, dict(zip(dict.fromkeys(tree.refs(self.template)), tensors, strict=True)))


Argument = tuple[int | None, str, tree.Path]  # Its position, if it has one, its name, and its path at the boundary.


def arguments_of(node: Node, fn: Callable[..., Tree]) -> list[Argument]:
    """Each argument that crosses an input boundary."""
    names = parameter_names(fn)
    args, kwargs = node.result.items
    found: list[Argument]
    found = [(i, names[i] if i < len(names) else f"arg{i}", (0, i)) for i in range(len(args.items))]
    return found + [(names.index(key) if key in names else None, key, (1, i)) for i, key in enumerate(kwargs.keys)]


class Sites:
    """Finds the targets of sites on one tape."""

    def __init__(self, tape: Tape, fn: Callable[..., Tree]) -> None:
        self.tape, self._fn = tape, fn
        self._found: dict[Hashable, list[Target]] = {}
        self._calls: dict[tuple[str, Any], list[Node]] = defaultdict(list)
        for node in tape.nodes:
            if node.place is not None:
                self._calls[node.place.role, node.place.owner].append(node)

    @cached_property
    def arguments(self) -> list[Argument]:
        return arguments_of(self.tape.arguments, self._fn)

    def one(self, site: Site | Target, weights: bool = False) -> Target:
        return site if isinstance(site, Target) else only(site, self.all(site, weights))

    def all(self, site: Site | Target, weights: bool = False) -> list[Target]:
        """Every match, in the order of execution. There is at least one. `weights` admits parameters and buffers."""
        if type(site) is Target:
            return [site]
        if isinstance(site, LISTS) and site:
            found = (t for item in site for t in self.all(item, weights))
            targets = {(t.node.index, t.path, t.label * t.is_weight): t for t in found}
            return [targets[key] for key in sorted(targets)]
        key = type(site), weights, site if isinstance(site, Hashable) else id(site)
        if key not in self._found:
            try:
                self._found[key] = sorted(self._find(site), key=lambda target: target.node.index)
            except GraphSurgeonError:
                if not (weights and (named := self._weights(site))):
                    raise
                self._found[key] = named
        return self._found[key]

    def optional(self, site: Site | None) -> list[Target]:
        """`all`, for an option that may name nothing, as None or an empty list."""
        return [] if site is None or (isinstance(site, LISTS) and not site) else self.all(site)

    def _weights(self, site: Site) -> list[Target]:
        """They go by name, since the tape of a fallback has stand-ins for the tensors that the modules hold."""
        tape, names = self.tape, dict(self.tape.names.tensors)
        spellings = {name: name for name in tape.labels.values()}
        for path, module in tape.names.modules.items():
            for table in tables_of(module)[:2]:
                for key, tensor in table.items():
                    if tensor is not None:
                        spellings[join(path, key)] = names.setdefault(id(tensor), join(tape.names.path(module), key))
        slots = {name: slot for slot, name in tape.labels.items()}
        if isinstance(site, str) and is_pattern(site):
            wanted = [name for text, name in spellings.items() if fits(text, site) and name in slots]
        else:
            name = names.get(id(site)) if isinstance(site, Tensor) else isinstance(site, str) and spellings.get(site)
            if name and name not in slots:
                raise GraphSurgeonError(
                    f"The weight or buffer `{name}` was not seen in use in this run. Name one that the call passes to "
                    "a torch function, or a module's output."
                ) from None
            wanted = [name] if name else []
        return [self._weight(name, slots[name]) for name in dict.fromkeys(wanted)]

    def _weight(self, name: str, slot: int) -> Target:
        node = Node(BOUNDARY, WEIGHT, self.tape.modes, None, None, self.tape.arguments.source)
        node.place, node.result, node.outputs = Place(WEIGHT, name), tree.FIRST, range(slot, slot + 1)
        return Target(node, (), name)

    @cached_property
    def words(self) -> Vocabulary:
        result = self.tape.arguments.result
        given = {
            name: i for i, name, path in self.arguments if not isinstance(tree.template_at(result, path), nn.Module)
        }
        marks, called = ({o: None for role, o in self._calls if role == wanted} for wanted in ("mark", "output"))
        return Vocabulary(self.tape.names, given, marks, called)

    def is_last_call(self, place: Place) -> bool:
        return place.call == len(self._calls.get((place.role, place.owner), ())) - 1

    @cached_property
    def argument_leaves(self) -> dict[int, str]:
        """For each tensor among the arguments, by its index there, how to spell it."""
        result = self.tape.arguments.result
        leaves = [pair for _, name, path in self.arguments for pair in tree.walk(tree.template_at(result, path), name)]
        return {ref: name for name, ref in reversed(leaves) if type(ref) is tree.Ref}

    def describe_external(self, slot: int) -> str:
        tape = self.tape
        if slot in tape.arguments.inputs:
            return f"the input `{self.argument_leaves[tape.arguments.inputs.index(slot)]}`"
        if slot in tape.labels:
            return f"`{tape.labels[slot]}`"
        user = next((node for node in tape.nodes if slot in node.inputs), None)
        where = "a custom Function" if user is None else tape.locate(user)
        return f"a tensor of shape {tuple(tape.metas[slot].shape or ())} that {where} uses"

    def _find(self, site: Site) -> list[Target]:
        selectors = select(site, self.words)
        found = [(target, each.leaf) for each in selectors for target in self._whole_values(each)]
        if not found:
            name, count = short(site).rpartition("#")[0], max(len(self._calls_of(each)) for each in selectors)
            raise GraphSurgeonError(f"There is no `{short(site)}`: `{name}` has calls #0 to #{count - 1}.")
        return [self._part(target, leaf, short(site)) for target, leaf in found]

    def _whole_values(self, selector: Selector) -> list[Target]:
        found, call = self._calls_of(selector), selector.call
        return found if call is None else [found[call]] if -len(found) <= call < len(found) else []

    def _calls_of(self, selector: Selector) -> list[Target]:
        tape, role, owner = self.tape, selector.role, selector.owner
        if role == "arguments":
            return [self._argument(tape.arguments, self.arguments, selector.arg, "The call")]
        if role == "result":
            return [Target.output_of(tape)]
        if role in ("op", "node"):
            return self._ops(selector)
        name = owner if role == "mark" else tape.names.path(owner) or type(owner).__name__
        calls = sorted(self._calls.get((role, owner), ()), key=lambda node: tape.place(node).call or 0)
        found = [Target(node, (), f"{name}#{i}" if len(calls) > 1 else name) for i, node in enumerate(calls)]
        for i, (node, _, label) in enumerate(found if role == "input" else ()):
            target = self._argument(node, arguments_of(node, owner), selector.arg, f"`{label}`")
            found[i] = target._replace(label=repr(InputOf(label, selector.arg)))
        return found

    def _ops(self, selector: Selector) -> list[Target]:
        tape, site = self.tape, selector.owner
        every = [Target(tape.nodes[i], (), f"%{name}") for i, name in tape.node_names.items() if tape.nodes[i].outputs]
        if selector.role == "node":
            return [t for t in every if t.label[1:] == site] or unknown(f"%{site}", [t.label for t in every], "site")
        if selector.within is not None:
            every = [target for target in every if target.node.module in selector.within]
        groups = defaultdict(list)
        for target in every:
            if site.matches(target.node.name):
                groups[selector.within and id(target.node.scope)].append(target)
        found = [target for group in groups.values() for i, target in enumerate(group) if site.call in (None, i)]
        if groups and not found:
            raise GraphSurgeonError(f"There is no `{site}`: it has calls 0 to {max(map(len, groups.values())) - 1}.")
        return found or unknown(site.name, {target.node.name for target in every}, "op")

    def _argument(self, node: Node, arguments: list[Argument], wanted: int | str, owner: str) -> Target:
        for position, name, path in arguments:
            if wanted in (position, name):
                return Target(node, path, name)
        given = listed([name for _, name, _ in arguments]) or "none"
        raise GraphSurgeonError(f"{owner} received no argument {wanted!r}. Its arguments were: {given}.")

    def _part(self, target: Target, leaf: str, text: str) -> Target:
        try:
            return Target(target.node, target.path + path_to(target.template, leaf, target.label), target.label + leaf)
        except NoSuchPart as error:
            if not error.args:
                no_such_site(text, self.words)
            inner = [name for name in self.words.paths() if name.startswith(target.label + ".")]
            near = f" Did you mean {listed(close)}?" if (close := difflib.get_close_matches(text, inner)) else ""
            raise GraphSurgeonError(f"{error}{near}") from None
