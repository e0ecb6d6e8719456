"""Whose code a function is, and which names it can read."""

import dis
import enum
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from graphsurgeon._base.tree import own_attributes
from graphsurgeon._errors import OUR_FOLDER, TORCH_FOLDER, is_user_file

_BY_NAME = frozenset("getattr hasattr".split())
_ALL_AT_ONCE = frozenset("vars dir __dict__ __getattribute__ attrgetter asdict astuple copy deepcopy".split())


class Author(enum.Enum):
    """Who wrote a piece of code, which decides how closely guards follow what it reads."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # Any other installed package.
    PYTHON = enum.auto()
    TORCH = enum.auto()
    US = enum.auto()


@functools.cache
def owner_of(file: str | None) -> Author:
    if file is None or file.startswith("<frozen"):
        return Author.PYTHON
    if is_user_file[file]:
        return Author.LIBRARY if "-packages" in file else Author.USER
    return (
        Author.US if file.startswith(OUR_FOLDER) else Author.TORCH if file.startswith(TORCH_FOLDER) else Author.PYTHON
    )


def owner_of_module(name: object) -> Author:
    """A module without a file is a notebook's or a script's, unless it is built in."""
    module = sys.modules.get(name) if type(name) is str else None
    file = None if module is None else own_attributes(module).get("__file__")
    if type(file) is str:
        return owner_of(file)
    package = name.partition(".")[0] if type(name) is str else ""
    return Author.PYTHON if package in sys.stdlib_module_names else Author.TORCH if package == "torch" else Author.USER


class Mentions(NamedTuple):
    """The names in one function's bytecode, through which it can reach Python state."""

    attributes: frozenset[str]  # With its strings, which `getattr` may be given.
    strings: frozenset[str]
    globals: frozenset[str]
    imports: tuple[tuple[str, int], ...]  # Each with its count of leading dots.
    computes_names: bool  # Whether it may read attributes that it does not spell.


@functools.lru_cache(maxsize=8192)
def mentions_of(code: CodeType) -> Mentions:
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    names = frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME")))
    imports = tuple((step.argval, steps[i - 2].argval) for i, step in enumerate(steps) if step.opname == "IMPORT_NAME")
    computes = not _ALL_AT_ONCE.isdisjoint(code.co_names) or any(
        step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME and not _spells_a_name(steps[i + 2 :])
        for i, step in enumerate(steps)
    )
    attributes = (step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")))
    strings = frozenset(_strings(code.co_consts))
    words = (word for text in strings if " " not in text for word in text.split("."))
    return Mentions(frozenset((*attributes, *words)), strings, names, imports, computes)


def _spells_a_name(steps: list[dis.Instruction]) -> bool:
    """Whether what follows the object of a `getattr` is a literal, and nothing is added to that."""
    name, after, *_ = itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", steps)
    return name.opname == "LOAD_CONST" and (
        "CALL" in after.opname or (after.opname == "LOAD_CONST" and type(after.argval) is not str)
    )


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant
