"""An edit's site, resolved against the model's modules before any call is made."""

import ast
import difflib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from graphsurgeon._base import tree
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._portable import portable
from graphsurgeon._tape.names import ModuleNames, parameter_names
from graphsurgeon._tape.sites import CALL, STEP, InputOf, Op, fits, name_ends, place_of, short, unknown


@dataclass(eq=False)
class Rule:
    role: str  # As in `Place`, or "node" for an fx name.
    owner: Any  # A module, a mark's or node's name, or an `Op`.
    label: str
    call: int | None = None  # None for every call.
    leaf: str = ""  # As in "[0]" or ".logits".
    arg: int | str = 0
    within: list[nn.Module] | None = None
    action: Any = None
    replaces: bool = False  # Whether `action` takes the site's arguments rather than its value.
    edit: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "action": portable(self.action)}


def rules_for(site: Any, names: ModuleNames, fn: Any) -> list[Rule]:
    if isinstance(site, (list, tuple, set, frozenset)) and site:
        found = {(r.role, r.owner, r.call, r.leaf, r.arg): r for item in site for r in rules_for(item, names, fn)}
        return list(found.values())
    if isinstance(site, InputOf):
        return [
            replace(r, role="input", arg=site.arg, label=repr(InputOf(r.label, site.arg)))
            for r in modules_at(site.module, names, fn)
        ]
    if isinstance(site, Op):
        within = None if site.within is None else [rule.owner for rule in modules_at(site.within, names, fn)]
        return [Rule("op", site, repr(site), within=within)]
    if isinstance(site, int):
        return [Rule("arguments", None, str(site), arg=site)]
    if isinstance(site, str):
        return _parse(site, names, fn)
    if isinstance(site, nn.Module):
        if site not in names:
            raise GraphSurgeonError(f"This {type(site).__name__} is not part of the model that is being rewritten.")
        return _on([site], names)
    if isinstance(site, type):
        modules = [module for module in names.modules.values() if isinstance(module, site)]
        return _on(modules, names) or unknown(
            site.__name__, {type(m).__name__ for m in names.modules.values()}, "module class"
        )
    raise GraphSurgeonError(f"A {type(site).__name__} is not a site. Use a module, its path or class, or gs.op(...).")


def modules_at(site: Any, names: ModuleNames, fn: Any) -> list[Rule]:
    rules = rules_for(site, names, fn)
    for rule in rules:
        if rule.role == "mark":
            unknown(rule.label, [name for name in names.modules if name], "module")
        if rule.role != "output" or rule.leaf:
            raise GraphSurgeonError(f"A whole module is needed here, and `{short(site)}` is not one.")
    return rules


def _on(modules: list[nn.Module], names: ModuleNames) -> list[Rule]:
    return [Rule("output", module, names.path(module) or type(module).__name__) for module in dict.fromkeys(modules)]


def _parse(text: str, names: ModuleNames, fn: Any) -> list[Rule]:
    if text.startswith("%"):
        return [Rule("node", text[1:], text)]
    known = [name for name in names.modules if name]
    for end in name_ends(text):
        name, rest = text[:end], text[end:]
        if name == "output":
            rules = [Rule("result", None, name)]
        elif name in known or ("[" not in name and ("*" in name or "?" in name)):
            rules = _on([names.modules[path] for path in known if fits(path, name) or path == name], names)
            below = [path.removeprefix(name) for path in known if path.startswith(name + ".")]
            if rest.startswith(".") and (
                "*" in name or rest[1:2].isdigit() or difflib.get_close_matches(rest, below, 1, 0.75)
            ):
                break  # More likely a misspelt module than an attribute of this one's result.
        elif name in parameter_names(fn):
            rules = [Rule("arguments", None, name, arg=name)]
        elif end == min(name_ends(text)) and "." not in text:
            rules = [Rule("mark", name, name)]  # Only a call can show whether there is such a mark.
        else:
            rules = []
        if rules:
            call = CALL.match(rest)
            if call and int(call[1]) < 0:
                raise GraphSurgeonError(f"An edit cannot count calls from the end, as `{text}` does. Count from #0.")
            number, leaf = (int(call[1]), rest[call.end() :]) if call else (None, rest)
            return [replace(rule, call=number, leaf=leaf, label=rule.label + rest) for rule in rules]
    return unknown(text, known, "site")


def edit_leaf(value: Any, rule: Rule, action: Callable[[Any], Any]) -> Any:
    template, rest, path = tree.flatten(value)[0] if rule.leaf else None, rule.leaf, []
    while rest:
        step = STEP.match(rest)
        place = None
        if step is not None and type(template) is tree.Box:
            place = place_of(template, step["attr"] or ast.literal_eval(step["item"]))
        if step is None or place is None or template is None:
            raise GraphSurgeonError(f"There is no `{rule.label}`: it is neither a module nor a part of one's value.")
        path.append(place)
        template, rest = template.items[place], rest[step.end() :]
    return tree.edit_at(value, tuple(path), action)
