"""A site with what is to be done there, resolved against the model before any call is made."""

import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, is_user_code
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.portable import portable
from graphsurgeon._graphs.tape.grammar import Selector, Site, Vocabulary, select
from graphsurgeon._graphs.tape.names import ModuleNames, parameter_names, variables


@dataclass(eq=False)
class Rule(Selector):
    """A selector with its action."""

    action: Any = None
    replaces: bool = False  # Whether `action` takes the site's arguments rather than its value.
    edit: int = 0

    @property
    def is_call(self) -> bool:
        """Whether its site is the whole result of a module or an op, which has arguments to hand to another."""
        return self.role in ("output", "op", "node") and not self.leaf

    @property
    def modules(self) -> list[nn.Module]:
        """Those that have to be called for it to apply."""
        return [self.owner] if self.role in ("input", "output") else self.within or []

    def refuse_unreached(self) -> NoReturn:
        hint = " `within=` means a module's own ops, and not its children's." if self.within else ""
        raise GraphSurgeonError(f"Cannot edit `{self.label}`: this call never reaches it. Check the site.{hint}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "action": portable(self.action)}


def as_rules(selectors: list[Selector]) -> list[Rule]:
    return [Rule(**vars(selector)) for selector in selectors]


def rules_for(site: Site, words: Vocabulary) -> list[Rule]:
    return as_rules(select(site, words))


def vocabulary_of(fn: Callable[..., Tree], names: ModuleNames, keywords: Collection[str] = ()) -> Vocabulary:
    """Its marks are the strings of those functions that call `gs.mark`."""
    arguments = dict.fromkeys(keywords) | {name: i for i, name in enumerate(parameter_names(fn))}
    classes = dict.fromkeys(map(type, names.modules.values()))
    marking = (code for code in _codes([fn, *classes], set()) if "mark" in code.co_names)
    marks = {text for code in marking for text in ("", *_strings(code.co_consts))}
    return Vocabulary(names, arguments, marks)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant


def _codes(values: list[Any], seen: set[int]) -> Iterator[types.CodeType]:
    """Of the user's functions that these lead to."""
    while values:
        value = values.pop()
        if id(value) in seen or type(value) in tree.ATOMS:
            continue
        seen.add(id(value))
        code = value.__code__ if type(value) is types.FunctionType else value
        if type(code) is types.CodeType and is_user_code(code) and "-packages" not in code.co_filename:
            yield code
            values += [*code.co_consts, *(found for _, found in variables(value))]
        elif tree.is_a(value, type):
            values += [*value.__bases__, *(each for each in vars(value).values() if callable(each))]
        elif type(code) is not types.CodeType:
            values += [type(value), *(found for _, found in variables(value))]
