"""The library's error and warning, and the user's line that they cite."""

import os
import sys
import warnings
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch


class GraphSurgeonError(RuntimeError):
    """Base of every error that graphsurgeon raises."""

    __module__ = "graphsurgeon"


class FallbackWarning(UserWarning):
    """Work could not be reused exactly, so the whole call ran instead. The result is still right."""

    __module__ = "graphsurgeon"


class Inexact(GraphSurgeonError):
    """The recording does not cover this case. Its message is the reason for a fallback."""


def require_call(caller: str, fn: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not callable(fn):
        raise GraphSurgeonError(f"{caller} needs a module or a function to call, and got a {type(fn).__name__}.")
    if not isinstance(args, tuple) or not isinstance(kwargs, Mapping | None):
        raise GraphSurgeonError(
            f"{caller} takes a tuple of arguments and a dict of keywords, and got a {type(args).__name__} and a "
            f"{type(kwargs).__name__}. Write {caller}(fn, (value,)), or {caller}(fn, (), keywords)."
        )
    return args, dict(kwargs or {})


def require_callable(caller: str, fn: Any) -> None:
    if not callable(fn):
        raise GraphSurgeonError(f"{caller} needs a module or a function, and got a {type(fn).__name__}.")


def require_count(least: int = 1, **options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, int) or value < least:
            raise GraphSurgeonError(f"`{name}` must be a whole number from {least} up, and is {value!r}.")


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


_OURS = os.path.dirname(__file__) + os.sep
_EXAMPLES = _OURS + "_demo"
_LIBRARIES = (_OURS, os.path.dirname(torch.__file__) + os.sep, "<eval_with_key>")  # The last is code that fx wrote.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class _UserFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        return self.setdefault(file, file.startswith(_EXAMPLES) or not (is_standard or file.startswith(_LIBRARIES)))


is_user_file = _UserFiles()


def is_user_code(code: CodeType) -> bool:
    return is_user_file[code.co_filename]


def user_frame() -> FrameType:
    """The innermost frame on the stack that is neither PyTorch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_user_code(frame.f_code):
        frame = frame.f_back
    return frame


def user_line() -> Source:
    frame = user_frame()
    return Source(frame.f_code.co_filename, frame.f_lineno)


def warn_fallback(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and not is_user_code(frame.f_code):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
