"""What the stack says of the code that calls an op."""

import ast
import builtins
import functools
import linecache
import sys
import types
from collections import Counter
from collections.abc import Iterator

from torch import nn

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import is_user_code, user_line
from graphsurgeon._runs.capture.recorder import is_called_by_operator
from graphsurgeon._train.follow.paths import Where

_CALL_NUMBER = "<call number>"  # Kept among a frame's variables, since its id may be used again.


def _frames(top: types.CodeType) -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not top:
        yield frame
        frame = frame.f_back


def where(top: types.CodeType, counts: Counter[nn.Module]) -> Where:
    """`top` makes the followed call. `counts` has the calls of each module so far."""
    calls, is_operator = [], None
    for frame in _frames(top):
        if frame.f_code.co_name == _torch.MODULE_CALL:
            variables = frame.f_locals
            module = variables["self"]
            if _CALL_NUMBER not in variables:
                variables[_CALL_NUMBER] = counts[module]
                counts[module] += 1
            calls.append((module, variables[_CALL_NUMBER]))
        elif is_operator is None and frame.f_code.co_name == "__torch_function__":
            is_operator = is_called_by_operator(frame)
    return Where(user_line(), tuple(reversed(calls)), bool(is_operator))


def is_in_try(top: types.CodeType) -> bool:
    """Whether any of the user's functions under the followed call might catch a kernel's error."""
    return any(
        frame.f_code.co_exceptiontable and is_user_code(frame.f_code) and _catches(frame.f_code, frame.f_lineno)
        for frame in _frames(top)
    )


@functools.lru_cache(maxsize=4096)
def _catches(code: types.CodeType, line: int) -> bool:
    """Without its source, any `try` or `with` may."""
    if (source := _parsed(code.co_filename)) is None:
        return True
    for node in ast.walk(source):
        if isinstance(node, (ast.Try, ast.TryStar, ast.With)) and code.co_firstlineno <= node.lineno <= line:
            if line > (node.body[-1].end_lineno or line):
                continue
            if isinstance(node, ast.With):
                if any(word in ast.unparse(item).lower() for item in node.items for word in ("suppress", "raises")):
                    return True
            elif any(_may_match(handler.type) for handler in node.handlers):
                return True
    return False


@functools.lru_cache(maxsize=8)
def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(text) if (text := "".join(linecache.getlines(file))) else None
    except SyntaxError:
        return None


def _may_match(kinds: ast.expr | None) -> bool:
    if isinstance(kinds, ast.Tuple):
        return any(map(_may_match, kinds.elts))
    kind = getattr(builtins, kinds.id, None) if isinstance(kinds, ast.Name) else None
    return not isinstance(kind, type) or issubclass(RuntimeError, kind) or issubclass(IndexError, kind)
