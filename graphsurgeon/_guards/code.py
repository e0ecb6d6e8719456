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
_PASSED_OVER = frozenset("EXTENDED_ARG PUSH_NULL PRECALL".split())
_ONE_VARIABLE = frozenset("LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_DEREF".split())
_CONSTANTS = frozenset("LOAD_CONST LOAD_SMALL_INT".split())
_OF_GLOBALS = frozenset("LOAD_GLOBAL STORE_GLOBAL DELETE_GLOBAL LOAD_NAME STORE_NAME DELETE_NAME IMPORT_NAME".split())
_OF_ATTRIBUTES = frozenset("LOAD_ATTR STORE_ATTR DELETE_ATTR LOAD_METHOD LOAD_SUPER_ATTR IMPORT_FROM".split())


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
    """Opcodes differ between Pythons, so they only ever narrow the answer: a name in unknown hands may be anything."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PASSED_OVER]
    uses = [(i, step) for i, step in enumerate(steps) if step.opcode in dis.hasname]
    unexplained = set(code.co_names) - {step.argval for _, step in uses}
    names = unexplained | {step.argval for _, step in uses if step.opname not in _OF_ATTRIBUTES}
    attributes = unexplained | {step.argval for _, step in uses if step.opname not in _OF_GLOBALS}
    imports = tuple((step.argval, steps[i - 2].argval) for i, step in uses if step.opname == "IMPORT_NAME")
    computes = not (_ALL_AT_ONCE.isdisjoint(code.co_names) and _BY_NAME.isdisjoint(unexplained)) or any(
        step.argval in _BY_NAME and not _spells_a_name(steps[i + 1 :]) for i, step in uses
    )
    strings = frozenset(_strings(code.co_consts))
    words = (word for text in strings if " " not in text for word in text.split("."))
    return Mentions(frozenset((*attributes, *words)), strings, frozenset(names), imports, computes)


def _spells_a_name(steps: list[dis.Instruction]) -> bool:
    """Whether these arguments of a `getattr` are a variable or its attribute, a literal, and at most a constant."""
    if not steps or not (steps[0].opname in _ONE_VARIABLE or steps[0].opname == "LOAD_GLOBAL"):
        return False
    rest = list(itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", steps[1:]))
    count = len(list(itertools.takewhile(lambda step: step.opname in _CONSTANTS, rest)))
    # A call among the arguments, as in `getattr(f("a"), name)`, would take fewer values.
    return 0 < count < len(rest) and rest[count].opname == "CALL" and rest[count].arg == count + 1


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant
