"""The one place that reads Python's instructions. They change with each release, so CI runs this on all of them."""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple

_OPERATORS = {dis.opmap[name] for name in ("BINARY_OP", "UNARY_NEGATIVE", "COMPARE_OP")}


class _Instruction(NamedTuple):
    kind: str
    name: str  # Of its variable, attribute or module, or the symbol of its operator.


class NameUse(NamedTuple):
    """A name from outside of a function, and what its code does with it."""

    does: Literal["reads", "imports", "assigns to"]
    name: str


def is_at_operator(frame: FrameType) -> bool:
    """Whether the frame is evaluating the likes of `a + b`, rather than a call."""
    return frame.f_code.co_code[frame.f_lasti] in _OPERATORS


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def outer_names(code: CodeType) -> Iterator[NameUse]:
    """The globals that it reads, its imports, and all that it assigns to but its variables and its first argument."""
    for each in with_nested(code):
        for last, (kind, name) in itertools.pairwise(_instructions(each)):
            if kind in ("LOAD_GLOBAL", "IMPORT_NAME"):
                yield NameUse("reads" if kind == "LOAD_GLOBAL" else "imports", name)
            elif (
                kind == "STORE_GLOBAL"
                or (kind == "STORE_DEREF" and name in code.co_freevars)
                or (kind == "STORE_ATTR" and last.name not in code.co_varnames[:1])
            ):
                yield NameUse("assigns to", name)


def returns_tuples(code: CodeType) -> bool:
    """Whether each `return` gives a tuple that the code spells out, there or in a variable."""
    pairs = list(itertools.pairwise(_instructions(code)))
    stores = [(last, each.name) for last, each in pairs if each.kind == "STORE_FAST"]
    tuples = {name for last, name in stores if last.kind == "BUILD_TUPLE"}
    tuples -= {name for last, name in stores if last.kind != "BUILD_TUPLE" and last.name not in ("+", "+=")}
    returned = [last for last, each in pairs if each.kind == "RETURN_VALUE"]
    return bool(returned) and all(
        last.kind == "BUILD_TUPLE" or (last.kind == "LOAD_FAST" and last.name in tuples) for last in returned
    )


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """Alike in all releases: from 3.12 on a variable is loaded in several ways, and from 3.13 on two at a time."""
    for each in dis.get_instructions(code):
        if "_FAST" in each.opname:
            kinds = [f"{verb}_FAST" for verb in each.opname.split("_") if verb in ("LOAD", "STORE")]
            yield from map(_Instruction, kinds, each.argval if isinstance(each.argval, tuple) else [each.argval])
        elif each.opname != "EXTENDED_ARG":
            yield _Instruction(each.opname, each.argval if isinstance(each.argval, str) else each.argrepr)
