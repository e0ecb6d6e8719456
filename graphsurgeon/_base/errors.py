"""The library's error and warning, and the user's line that they cite."""

import math
import numbers
import os
import re
import sys
import warnings
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch


class GraphSurgeonError(RuntimeError):
    """Base of every error that graphsurgeon raises.

    Example:
        >>> try:
        ...     gs.trace(torch.nn.ReLU(), torch.ones(2))["ouptut"]
        ... except gs.GraphSurgeonError as error:
        ...     print(error)
        There is no site `ouptut` in this run. Did you mean `output`?
    """


class FallbackWarning(UserWarning):
    """A call went on without doing all that was asked of it. The message says what was left out, and why.

    These lose only time or memory, and the result is still eager PyTorch's:

    - `rerun`, `sweep` or `run[site]` made a full call, as the recording did not cover the case.
    - A module made by `optimize`, `partial`, `compile` or `checkpoint` called the original instead.
    - `compile(fuse=True)` ran part of the step unfused, as Inductor failed on it.
    - `checkpoint` missed its budget under `strict=False`, or the budget does not cover all that the call saves.
    - A sparse Jacobian or Hessian used the dense method, or gained nothing over it.
    - `fold_batch_norm` left some norms in place.

    These qualify the result, so read the message:

    - `per_sample_grads` took a backward pass for each sample, and could not check that samples are not mixed there.
    - `dependencies`, `influence` or an assertion took a number that the code read from a tensor as a constant.
    - `profile` gave only FLOPs and output bytes, and may have missed some.
    - `prune(exact=False)` went on although the model's output changes, or left a size for you to update.

    Example:
        >>> import warnings
        >>> run = gs.trace(lambda x: x if x.sum() > 0 else -x, torch.ones(2))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     output = run.rerun({"x": -torch.ones(2)}).output
        >>> output, caught[0].category is gs.FallbackWarning
        (tensor([1., 1.]), True)
    """


class Inexact(GraphSurgeonError):
    """The recording does not cover this case. Its message is the reason for a fallback."""


def require_call(caller: str, fn: object, args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor):
        args = (args,)
    require_callable(caller, fn)
    if not isinstance(args, tuple) or not isinstance(kwargs, Mapping | None):
        raise GraphSurgeonError(
            f"{caller} takes a tuple of arguments and a dict of keywords, and got a {type(args).__name__} and a "
            f"{type(kwargs).__name__}. Write {caller}(fn, (value,)), or {caller}(fn, (), keywords)."
        )
    return args, dict(kwargs or {})


def require_callable(caller: str, fn: object) -> None:
    if not callable(fn):
        raise GraphSurgeonError(f"{caller} needs a module or a function to call, and got a {type(fn).__name__}.")


def require_count(least: int = 1, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, int) or value < least:
            raise GraphSurgeonError(f"`{name}` must be a whole number from {least} up, and is {value!r}.")


def require_tolerances(caller: str, rtol: object, atol: object) -> None:
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise GraphSurgeonError(f"{caller} needs a number that is not negative for `{name}`, and got {value!r}.")


_SIZE = re.compile(r"(?P<number>\d[\d_]*\.?\d*(?:e\d+)?|\.\d+)\s*(?P<prefix>[kmgt]?)(?P<binary>i?)b?", re.IGNORECASE)


def bytes_of(name: str, value: object) -> int:
    """A count of bytes, from a number or a text such as "2GB" or "512 MiB"."""
    count = value
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
        count = float(size["number"]) * (1024 if size["binary"] else 1000) ** " kmgt".index(
            size["prefix"].lower() or " "
        )
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
        raise GraphSurgeonError(
            f'`{name}` must be a count of bytes from 1 up, or a size such as "2GB", and is {value!r}.'
        )
    return int(float(count))


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


OUR_FOLDER, TORCH_FOLDER = (os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
_EXAMPLES = os.path.join(OUR_FOLDER, "_show", "command", "demo")
_LIBRARIES = (OUR_FOLDER, TORCH_FOLDER, "<eval_with_key>", "<frozen")  # The third is code that fx wrote.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class _UserFiles(dict[str, bool]):
    """By file name: whether it is the user's code rather than Python's, PyTorch's or ours. Filled on demand."""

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
    warn(message, FallbackWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """At the user's line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and not is_user_code(frame.f_code):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
