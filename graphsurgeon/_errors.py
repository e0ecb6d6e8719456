"""The library's error and warning, and the user's line that they cite."""

import os
import sys
import warnings
from types import CodeType, FrameType
from typing import NamedTuple

import torch


class GraphSurgeonError(RuntimeError):
    """Base of every error that graphsurgeon raises."""

    __module__ = "graphsurgeon"


class FallbackWarning(UserWarning):
    """Work could not be reused exactly, so the whole call ran instead. The result is still right."""

    __module__ = "graphsurgeon"


class Inexact(GraphSurgeonError):
    """The recording does not cover this case. Its message is the reason for a fallback."""


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


_OURS = os.path.dirname(__file__) + os.sep
_EXAMPLES = _OURS + "_demo"
_LIBRARIES = (_OURS, os.path.dirname(torch.__file__) + os.sep, os.path.join(os.path.dirname(os.__file__), "contextlib"))
_is_user_file: dict[str, bool] = {}


def is_user_code(code: CodeType) -> bool:
    file = code.co_filename
    known = _is_user_file.get(file)
    if known is None:
        known = _is_user_file[file] = file.startswith(_EXAMPLES) or not file.startswith(_LIBRARIES)
    return known


def user_line(skip: int = 1) -> Source:
    """The innermost line on the stack that is neither PyTorch's nor ours, looking from `skip` frames up."""
    frame = sys._getframe(skip)
    while True:
        code = frame.f_code
        known = _is_user_file.get(code.co_filename)
        if known or (known is None and is_user_code(code)) or frame.f_back is None:
            return tuple.__new__(Source, (code.co_filename, frame.f_lineno))
        frame = frame.f_back


def warn_fallback(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and not is_user_code(frame.f_code):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
