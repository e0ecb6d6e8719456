"""Sites: how users name the values of a graph."""

import ast
import difflib
import fnmatch
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from graphsurgeon._base import tree
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._tape.names import parameter_names
from graphsurgeon._tape.tape import Node, Place, Tape

STEP = re.compile(r"""\.(?P<attr>\w+)|\[(?P<item>-?\d+|'[^']*'|"[^"]*")\]""")
CALL = re.compile(r"#(-?\d+)")
_MAX_LISTED = 8


@dataclass(frozen=True)
class InputOf:
    module: Any
    arg: int | str

    def __repr__(self) -> str:
        shown = repr(self.module) if isinstance(self.module, str) else short(self.module)
        return f"input_of({shown})" if self.arg == 0 else f"input_of({shown}, {self.arg!r})"


@dataclass(frozen=True)
class Op:
    name: str
    within: Any = None

    def __repr__(self) -> str:
        within = "" if self.within is None else f", within={short(self.within)}"
        return f"op({self.name!r}{within})"

    def matches(self, name: str) -> bool:
        return self.name in (name, name.rstrip("_"))


def input_of(module_or_path: Any, arg: int | str = 0) -> Any:
    """The site of what a module receives as `arg`, a position or a keyword, however the caller passed it.

    A change there acts as a forward pre-hook would: the tensor's other users keep the old value.
    """
    return InputOf(tuple(module_or_path) if isinstance(module_or_path, list) else module_or_path, arg)


def op(name: str, *, within: Any = None) -> Any:
    """The site of every call of an op, by its name in PyTorch.

    `op("relu")` matches `torch.relu`, `F.relu`, `x.relu()` and `x.relu_()`; `op("add")` matches `+` and `+=` too.
    `within`, a site of modules, keeps only the ops that those modules' own `forward` calls, and not their children's.
    """
    if not isinstance(name, str):
        raise GraphSurgeonError(f'`op` takes a name, as in gs.op("relu"), and got {name!r}.')
    return Op(name, tuple(within) if isinstance(within, list) else within)


class Target(NamedTuple):
    """The part at `path` of what a node gives."""

    node: Node
    path: tree.Path
    label: str

    @property
    def template(self) -> Any:
        return tree.template_at(self.node.result, self.path)

    @property
    def slots(self) -> list[int]:
        return [self.node.outputs[ref] for ref in dict.fromkeys(tree.refs(self.template))]


def short(site: Any) -> str:
    if isinstance(site, nn.Module):
        return f"<{type(site).__name__}>"
    return site.__name__ if isinstance(site, type) else str(site)


def fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase("." + name, pattern)


def name_ends(text: str) -> list[int]:
    """Where the name in a site may end, longest first. Dots separate modules and attributes alike."""
    return [len(text), *(match.start() for match in reversed(list(re.finditer(r"[.\[#]", text))))]


def listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _MAX_LISTED} more" if len(labels) > _MAX_LISTED else ""
    return ", ".join(f"`{label}`" for label in labels[:_MAX_LISTED]) + more


def only(site: Any, matches: list[Any]) -> Any:
    """The one match of a site. Matches have labels."""
    if len(matches) > 1:
        raise GraphSurgeonError(
            f"`{short(site)}` matches {len(matches)} values, and one is needed here: "
            f"{listed([match.label for match in matches])}. Name one of them."
        )
    return matches[0]


def arguments_of(node: Node, fn: Any) -> list[tuple[int | None, str, tree.Path]]:
    """The position, name and path of each argument that crosses an input boundary."""
    names = parameter_names(fn)
    args, kwargs = node.result.items
    found: list[tuple[int | None, str, tree.Path]]
    found = [(i, names[i] if i < len(names) else f"arg{i}", (0, i)) for i in range(len(args.items))]
    return found + [(names.index(key) if key in names else None, key, (1, i)) for i, key in enumerate(kwargs.keys)]


class Sites:
    """Finds the targets of sites on one tape."""

    def __init__(self, tape: Tape, fn: Any) -> None:
        self.tape, self._fn = tape, fn
        self._found: dict[Any, list[Target]] = {}
        self._calls: dict[tuple[str, Any], list[Node]] = defaultdict(list)
        for node in tape.nodes:
            if node.place is not None:
                self._calls[node.place.role, node.place.owner].append(node)

    @cached_property
    def arguments(self) -> list[tuple[int | None, str, tree.Path]]:
        return arguments_of(self.tape.arguments, self._fn)

    def one(self, site: Any) -> Target:
        return only(site, self.all(site))

    def all(self, site: Any) -> list[Target]:
        """Every match, in the order of execution. There is at least one."""
        if type(site) is Target:
            return [site]
        if isinstance(site, (list, tuple, frozenset, set)) and site:
            targets = {(t.node.index, t.path): t for item in site for t in self.all(item)}
            return [targets[key] for key in sorted(targets)]
        if isinstance(site, bool) or not isinstance(site, (int, str, nn.Module, type, InputOf, Op)):
            raise GraphSurgeonError(
                f"A {type(site).__name__} is not a site. Use an argument's position or name, a module or its path, "
                "a module class, a name given to gs.mark, gs.input_of(...), gs.op(...), or a list of those."
            )
        if site not in self._found:
            self._found[site] = sorted(self._find(site), key=lambda target: target.node.index)
        return self._found[site]

    def covers_every_call(self, site: Any) -> bool:
        if isinstance(site, (list, tuple, frozenset, set)):
            return all(map(self.covers_every_call, site))
        site = site.module if isinstance(site, InputOf) else site
        return not (isinstance(site, str) and (CALL.search(site) or site.startswith("%")))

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

    def _find(self, site: Any) -> list[Target]:
        if isinstance(site, int):
            return [self._argument(self.tape.arguments, self.arguments, site, "The call")]
        if isinstance(site, str):
            return self._parse(site)
        if isinstance(site, Op):
            return self._ops(site)
        if isinstance(site, InputOf):
            return self._inputs(site)
        if isinstance(site, nn.Module):
            return self._outputs(site) or self._never_called(site)
        modules = [owner for role, owner in self._calls if role == "output"]
        found = [target for module in modules if isinstance(module, site) for target in self._outputs(module)]
        return found or unknown(site.__name__, {type(module).__name__ for module in modules}, "called module class")

    def _numbered(self, role: str, owner: Any, name: str) -> list[Target]:
        calls = sorted(self._calls.get((role, owner), ()), key=lambda node: self.tape.place(node).call or 0)
        return [Target(node, (), f"{name}#{i}" if len(calls) > 1 else name) for i, node in enumerate(calls)]

    def _outputs(self, module: nn.Module) -> list[Target]:
        return self._numbered("output", module, self.tape.names.path(module) or type(module).__name__)

    def _never_called(self, module: nn.Module) -> Any:
        names = self.tape.names
        if module not in names:
            raise GraphSurgeonError(f"This {type(module).__name__} is not part of the traced call. Trace its model.")
        path = names.path(module)
        inner = [name for name in self._called_modules() if name.startswith(path + ".")]
        advice = (
            f"Name a module inside it: {listed(inner)}."
            if inner
            else "Its parent may skip it, call `.forward` directly, or use its weights in a fused kernel or a custom "
            "Function. Name its parent, or give the value a name with gs.mark."
        )
        raise GraphSurgeonError(f"`{path or type(module).__name__}` was not called in this run. {advice}")

    def _called_modules(self) -> dict[str, nn.Module]:
        return {name: m for name, m in self.tape.names.modules.items() if name and ("output", m) in self._calls}

    def _marks(self) -> list[str]:
        return [owner for role, owner in self._calls if role == "mark"]

    def _ops(self, site: Op) -> list[Target]:
        nodes = [self.tape.nodes[index] for index in self.tape.node_names]
        if site.within is not None:
            modules = {target.node.module for target in self.all(site.within)}
            nodes = [node for node in nodes if node.module in modules]
        nodes = [node for node in nodes if node.outputs]
        found = [Target(n, (), f"%{self.tape.node_names[n.index]}") for n in nodes if site.matches(n.name)]
        return found or unknown(site.name, {node.name for node in nodes}, "op")

    def _argument(self, node: Node, arguments: list[Any], wanted: int | str, owner: str) -> Target:
        for position, name, path in arguments:
            if wanted in (position, name):
                return Target(node, path, name)
        given = listed([name for _, name, _ in arguments]) or "none"
        raise GraphSurgeonError(f"{owner} received no argument {wanted!r}. Its arguments were: {given}.")

    def _inputs(self, site: InputOf) -> list[Target]:
        found = []
        for output in self._parse(site.module, True) if isinstance(site.module, str) else self.all(site.module):
            place = output.node.place
            if place is None or place.role != "output" or output.path:
                raise GraphSurgeonError(f"`input_of` needs a module, and `{output.label}` is not one.")
            node = next(n for n in self._calls["input", place.owner] if n.place and n.place.call == place.call)
            target = self._argument(node, arguments_of(node, place.owner), site.arg, f"`{output.label}`")
            found.append(target._replace(label=repr(InputOf(output.label, site.arg))))
        return found

    def _parse(self, text: str, modules_only: bool = False) -> list[Target]:
        for end in name_ends(text):
            name, rest = text[:end], text[end:]
            call = CALL.match(rest)
            is_pattern = "*" in name or "?" in name
            if is_pattern and rest.startswith("."):
                break
            owners = (
                self._matching(name) if is_pattern else self._named(name, modules_only, whole=not rest or bool(call))
            )
            if call and owners:
                number, rest = int(call[1]), rest[call.end() :]
                chosen = [[calls[number]] for calls in owners if -len(calls) <= number < len(calls)]
                if not chosen:
                    count = max(map(len, owners))
                    raise GraphSurgeonError(f"There is no `{text}`: `{name}` has calls #0 to #{count - 1}.")
                owners = chosen
            found = [self._descend(target, rest, text) for calls in owners for target in calls]
            if found and None not in found:
                return [target for target in found if target is not None]
            if found:
                break
        known = ["output", *(name for _, name, _ in self.arguments), *self._marks(), *self._called_modules()]
        if text in self.tape.names.tensors.values():
            raise GraphSurgeonError(f"`{text}` is a weight or buffer, not a site. Name the module that uses it.")
        return unknown(text, [f"%{n}" for n in self.tape.node_names.values()] if text[:1] == "%" else known, "site")

    def _matching(self, pattern: str) -> list[list[Target]]:
        if "[" in pattern:  # An index into the value, never a character class.
            return []
        modules = {id(module): module for name, module in self._called_modules().items() if fits(name, pattern)}
        marks = [self._numbered("mark", name, name) for name in self._marks() if fits(name, pattern)]
        return [self._outputs(module) for module in modules.values()] + marks

    def _named(self, name: str, modules_only: bool, whole: bool) -> list[list[Target]]:
        tape = self.tape
        meanings: dict[str, list[Target]] = {}
        if not modules_only:
            if name == "output":
                return [[Target(tape.result, (), name)]]
            if name.startswith("%"):
                return [
                    [Target(tape.nodes[i], (), name)]
                    for i, known in tape.node_names.items()
                    if known == name[1:] and tape.nodes[i].outputs
                ]
            for position, known, path in self.arguments:
                target = Target(tape.arguments, path, name)
                if known == name and not isinstance(target.template, nn.Module):
                    meanings[f"an argument (write {position})" if position is not None else "an argument"] = [target]
            if marks := self._numbered("mark", name, name):
                meanings["a mark (rename it)"] = marks
        module = tape.names.modules.get(name) if name else None
        if module is not None:
            if outputs := self._outputs(module):
                meanings["a module (pass the module itself)"] = outputs
            elif whole and not meanings:
                self._never_called(module)
        if len(meanings) > 1:
            raise GraphSurgeonError(f"`{name}` is ambiguous: it names {' and '.join(meanings)}.")
        return list(meanings.values())

    def _descend(self, target: Target, rest: str, text: str) -> Target | None:
        """The leaf that `rest` spells, or None where the text is more likely a misspelt name."""
        while rest:
            step, box = STEP.match(rest), target.template
            if step is None or (step["attr"] and type(box) is not tree.Box):
                return None
            key = step["attr"] or ast.literal_eval(step["item"])
            place = place_of(box, key) if type(box) is tree.Box else None
            if place is None:
                parts = listed([target.label + tree.spell(k) for k in box.keys]) if type(box) is tree.Box else ""
                has = f"Its parts are {parts}." if parts else "It has no parts; index the value itself instead."
                inner = [name for name in self._called_modules() if name.startswith(target.label + ".")]
                near = f" Did you mean {listed(close)}?" if (close := difflib.get_close_matches(text, inner)) else ""
                raise GraphSurgeonError(f"There is no `{text}`: `{target.label}` has no {key!r}. {has}{near}")
            target, rest = Target(target.node, (*target.path, place), target.label + step[0]), rest[step.end() :]
        return target


def place_of(box: tree.Box, key: int | str) -> int | None:
    keys = list(getattr(box.cls, "_fields", None) or getattr(box.cls, "__match_args__", ()))
    if issubclass(box.cls, tuple) and key in keys:
        return keys.index(key)
    if isinstance(key, str) and key.isdigit() and key not in box.keys:
        key = int(key)
    if key in box.keys:
        return list(box.keys).index(key)
    count = sum(type(k) is not tree.Attr for k in box.keys)  # Hugging Face outputs take positions too.
    return key % count if isinstance(key, int) and -count <= key < count else None


def unknown(name: str, known: Any, what: str) -> Any:
    known = sorted(set(known))
    near = [k for k in known if k.endswith("." + name)][:3] or difflib.get_close_matches(name, known)
    advice = f"Did you mean {listed(near)}?" if near else f"This run has {listed(known) or 'none'}."
    raise GraphSurgeonError(f"There is no {what} `{name}` in this run. {advice}")
