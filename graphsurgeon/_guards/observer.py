"""Watch which functions a call runs, and stop it before it does what a graph could not repeat."""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from graphsurgeon._base import tree
from graphsurgeon._base.tree import is_a
from graphsurgeon._capture.builder import Builder
from graphsurgeon._guards.code import Author, mentions_of, owner_of
from graphsurgeon._guards.reach import StateFinder, is_machinery
from graphsurgeon._guards.state import Probe

# Native functions of these packages depend on their arguments alone.
_PURE = frozenset(
    """builtins math cmath operator itertools functools collections struct re sre abc weakref contextvars warnings json
    heapq bisect hashlib unicodedata codecs string typing decimal array thread sys numpy scipy torch""".split()
)
_IMPURE = frozenset("open input print breakpoint eval exec globals start_new_thread start_joinable_thread".split())
_SEEDING = frozenset("manual_seed seed initial_seed set_state graphsafe_set_state set_offset".split())
_CONCURRENT = frozenset("threading queue multiprocessing concurrent asyncio subprocess".split())
_SHARDED = ("torch.distributed.fsdp", "torch.distributed._composable", "torch.distributed.tensor")
_ASKS_FOR_THREAD = frozenset("current_thread main_thread name ident".split())
_WRITES_CODE = frozenset("namedtuple dataclass".split())


class Observer:
    """A profiler hook that reports each function of a dry run, and stops the run at what no guard can follow.

    It looks only between nodes. Code inside a node runs again when the graph does.
    """

    def __init__(self, reach: StateFinder, builder: Builder) -> None:
        self._reach, self._builder = reach, builder
        self._muted: types.FrameType | None = None
        self._is_import = False
        self._getters: set[Any] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer: Any = sys.getprofile()
        try:
            self._check()
            sys.setprofile(self._event)
            yield
        finally:
            sys.setprofile(None)
            outer.enable() if hasattr(outer, "enable") else sys.setprofile(outer)  # The first is cProfile's way.
        self._check()
        for getter in self._getters:
            with suppress(TypeError, RuntimeError):  # It takes arguments.
                if type(getter()) in tree.ATOMS:
                    self._reach.state.add_probe(Probe("one of PyTorch's settings", getter))

    def _event(self, frame: types.FrameType, event: str, function: Any) -> None:
        try:
            if self._muted is not None:
                if frame is self._muted and event == "return":
                    self._muted = None
                    if self._is_import:
                        self._reach.after_import()
            elif event == "c_call":
                if type(function.__self__) is torch.Generator:
                    self._generator_call(frame, function.__name__)
                elif not self._builder.depth and (owner := owner_of(frame.f_code.co_filename)) is not Author.US:
                    self._native_call(frame, owner, function)
            elif event == "call" and not self._builder.depth:
                self._call(frame, owner_of(frame.f_code.co_filename))
        except Exception as error:  # Python drops a hook that raises, and the call might catch the error and go on.
            self._stop(f"runs `{frame.f_code.co_name}`, which the guards failed to read ({error!r})")

    def _call(self, frame: types.FrameType, owner: Author) -> None:
        if owner is Author.US:
            return
        code, reach, module = frame.f_code, self._reach, frame.f_globals.get("__name__")
        if owner is Author.PYTHON:
            if _called_by_us(frame):
                return
            if str(module).partition(".")[0] in _CONCURRENT and code.co_name not in _ASKS_FOR_THREAD:
                self._stop(f"works with other threads or processes, through `{module}`")
        if str(module).startswith(_SHARDED):
            self._stop(f"communicates through `{module}`")
        is_dynamo = owner is Author.TORCH and "eval_frame" in str(module)  # Its wrappers call the user's code.
        if (is_machinery(module) and not is_dynamo) or (owner is Author.PYTHON and code.co_name in _WRITES_CODE):
            self._muted, self._is_import = frame, str(module).startswith("importlib")
        elif not is_dynamo:
            if (code, id(frame.f_globals)) not in reach.entered:
                reach.enter(code, frame.f_globals)
            if owner is Author.LIBRARY and mentions_of(code).computes_names:
                reach.mention(value for value in frame.f_locals.values() if type(value) is str)
            if module != "contextlib":  # Stopping there would skip the `finally` of a context manager.
                self._check()

    def _generator_call(self, frame: types.FrameType, name: str) -> None:
        if name in _SEEDING and not _called_by_us(frame):
            self._stop("seeds or sets the random generator")

    def _check(self) -> None:
        if self._reach.problem is not None:
            self._stop(self._reach.problem)

    def _stop(self, what: str) -> None:
        self._reach.problem = what
        self._builder.escape(what)

    def _native_call(self, frame: types.FrameType, owner: Author, function: Callable[..., Any]) -> None:
        bound, name = function.__self__, function.__name__  # type: ignore[attr-defined]
        home = function.__module__ or _home_of_method(bound, name)
        package = home.partition(".")[0].lstrip("_")
        if package == "torch" and name.startswith(("_get_", "get_")) and not is_a(bound, torch.Tensor):
            self._getters.add(function)
        if is_a(bound, (torch.Stream, torch.Event)):
            self._stop(f"controls a device's streams with `{name}`, which passes by the dispatcher")
        if (package in _PURE and name not in _IMPURE) or name == "fspath" or owner is Author.TORCH:
            return
        if not _called_by_us(frame):
            what = "Python's random generator" if package == "random" else f"`{package}.{name}`"
            self._stop(f"uses {what}, which no guard can follow")


def _home_of_method(bound: Any, name: str) -> str:
    bases = (bound if is_a(bound, type) else type(bound)).__mro__
    natives = (base for base in bases if name in vars(base) and not isinstance(vars(base)[name], types.FunctionType))
    return next(natives, bases[0]).__module__


def _called_by_us(frame: types.FrameType | None) -> bool:
    while frame is not None and owner_of(frame.f_code.co_filename) in (Author.PYTHON, Author.TORCH):
        frame = frame.f_back
    return frame is None or (owner_of(frame.f_code.co_filename) is Author.US and frame.f_code.co_name not in _PASSES_ON)


_PASSES_ON = frozenset("module_call _call_without_tags _call_with_hooks _call_under _apply run plain noted".split())
