"""Whether a custom Function is only its kernels, so that those can stand for its Python code."""

import builtins
import inspect
import types
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from graphsurgeon._base import bytecode, tree
from graphsurgeon._base.patching import unpatched

_PURE_PACKAGES = frozenset("torch math operator _operator functools _functools itertools typing".split())
_IMPURE_BUILTINS = frozenset("print open input breakpoint eval exec setattr delattr globals vars __import__".split())
# Attributes that lead out of the dispatcher's sight, or to state that outlives the call.
_IMPURE_NAMES = frozenset(
    "numpy tolist data_ptr untyped_storage storage backward grad_fn next_functions register_hook distributed cuda "
    "manual_seed seed set_rng_state fork_rng save load backends".split()
)
_MISSING = object()
Settings = list[tuple[tuple[Any, Any], Any]]  # A dict or class and a key, or a closure's cell, with what it holds.
_read: weakref.WeakKeyDictionary[type, Settings | str] = weakref.WeakKeyDictionary()


class Impure(Exception):
    """Its message says what the Function does besides running kernels."""


def settings_of(function: type) -> Settings:
    """The plain values that its code reads from outside, as they are now. Whenever it runs, it has to find the same."""
    known = _read.get(function)
    if known is None or (not isinstance(known, str) and have_changed(known)):
        reader = _BackwardReader()
        try:
            reader.read_class(function, ())
            known = reader.settings
        except Impure as reason:
            known = str(reason)
        _read[function] = known
    if isinstance(known, str):
        raise Impure(known)
    return known


def peek(owner: Any, key: Any) -> Any:
    if type(owner) is types.CellType:
        try:
            return owner.cell_contents
        except ValueError:
            return _MISSING
    return (owner if type(owner) is dict else unpatched(owner, dict(vars(owner)))).get(key, _MISSING)


def have_changed(settings: Settings) -> bool:
    return any([peek(*spot) is not value for spot, value in settings])


def _is_plain(value: Any) -> bool:
    return type(value) in tree.ATOMS or (type(value) in (tuple, list) and all(map(_is_plain, value)))


class _BackwardReader:
    """Follows what a custom Function's code names, and collects the plain values that it depends on."""

    def __init__(self) -> None:
        self.settings: Settings = []
        self._seen: set[Hashable] = set()

    def read_class(self, cls: type, names: tuple[str, ...]) -> None:
        for owner in cls.__mro__[: cls.__mro__.index(torch.autograd.Function)]:
            for name in vars(owner).keys() & {"forward", "setup_context", "backward", "vjp", *names}:
                self._read_spot(owner, name, name, ())

    def _read_spot(self, owner: object, key: object, name: str, names: tuple[str, ...]) -> None:
        """`names` are the attributes that the code may take of it."""
        value = peek(owner, key)
        self.settings.append(((owner, key), value))
        self._read(value, name, names)

    def _read(self, value: Any, name: str, names: tuple[str, ...]) -> None:
        value = getattr(value, "__func__", value) if isinstance(value, (staticmethod, classmethod)) else value
        if isinstance(value, types.FunctionType):
            while _package(value.__globals__.get("__name__")) == "torch" and hasattr(value, "__wrapped__"):
                value = value.__wrapped__  # As in `once_differentiable`.
            if _package(value.__globals__.get("__name__")) not in _PURE_PACKAGES:
                self._read_function(value)
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            self.read_class(value, names)
        elif isinstance(value, types.MethodType) and isinstance(value.__self__, type):
            self._read(value.__self__, name, names)
        elif not (type(value) is not list and _is_plain(value)) and _home(value) not in _PURE_PACKAGES:
            raise Impure(f"uses `{name}`")

    def _read_function(self, function: types.FunctionType) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        names = tuple(name for code in bytecode.with_nested(function.__code__) for name in code.co_names)
        if impure := _IMPURE_NAMES.intersection(names):
            raise Impure(f"uses `{min(impure)}`")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._read_spot(cell, None, name, names)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            self._read(None if parameter.default is parameter.empty else parameter.default, name, names)
        for does, name in bytecode.outer_names(function.__code__):  # The first argument is `ctx`.
            if does == "reads" and peek(function.__globals__, name) is not _MISSING:
                self._read_spot(function.__globals__, name, name, names)
            elif does == "reads" and (name in _IMPURE_BUILTINS or not hasattr(builtins, name)):
                raise Impure(f"uses `{name}`")
            elif does == "assigns to" or (does == "imports" and _package(name) not in _PURE_PACKAGES):
                raise Impure(f"{does} `{name}`")


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _home(value: object) -> str:
    """The package of a module, a class or a compiled function. An instance may hold state, and has none."""
    if isinstance(value, types.ModuleType):
        return "" if "distributed" in value.__name__ else _package(value.__name__)
    return _package(value.__module__) if isinstance(value, (type, types.BuiltinFunctionType)) else ""
