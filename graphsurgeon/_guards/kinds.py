"""The native types that guards understand: what each holds, and how to tell that it has changed.

A type that is not here, and holds state outside of attributes, makes a call that can read it fall back.
"""

import _random
import array
import contextvars
import datetime
import decimal
import functools
import gc
import operator
import pickle
import re
import threading
import types
import typing
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from graphsurgeon import _torch
from graphsurgeon._base.tree import is_a
from graphsurgeon._guards.code import Author, owner_of
from graphsurgeon._guards.state import MISSING, Probe, PythonState, base_of, same_items

MAX_ITEMS, MAX_BYTES = 50_000, 2**20


class Unguardable(Exception):
    """Raised for a value whose state no guard can check. Its message says what the value is."""


# It takes the snapshot, the value and its name. It adds the value's own state, and returns what the value holds.
Opener = Callable[[PythonState, Any, str], Iterable[Any]]
OPENERS: dict[type, Opener] = {}


def _opens(*classes: type) -> Callable[[Opener], Opener]:
    def register(opener: Opener) -> Opener:
        OPENERS.update(dict.fromkeys(classes, opener))
        return opener

    return register


@_opens(object, int, float, complex, str, bytes, range, types.SimpleNamespace, types.CodeType, re.Pattern)
@_opens(type(NotImplemented), types.UnionType, types.GenericAlias, decimal.Decimal, np.generic, np.dtype, np.ufunc)
@_opens(datetime.date, datetime.time, datetime.timedelta, type(threading.Lock()), type(threading.RLock()))
@_opens(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType)
@_opens(types.ClassMethodDescriptorType, type(Probe.label), type(np.sum), torch.Tensor, torch.Generator, BaseException)
@_opens(typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple)
def _nothing(state: PythonState, value: object, label: str) -> Iterable[object]:
    return ()


@_opens(slice, property, staticmethod, classmethod, functools.partial, types.MethodType, types.MethodWrapperType)
@_opens(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), operator.itemgetter)
def _fixed_parts(state: PythonState, value: object, label: str) -> Iterable[object]:
    return gc.get_referents(value)


def _limited(count: int) -> None:
    if count > MAX_ITEMS:
        raise Unguardable(f"a container of more than {MAX_ITEMS:,} items")


@_opens(tuple, frozenset)
def _fixed_items(state: PythonState, value: object, label: str) -> Iterable[object]:
    base: Any = tuple if is_a(value, tuple) else frozenset
    _limited(base.__len__(value))
    return base.__iter__(value)


@_opens(list, deque, set)
def _sequence(state: PythonState, value: object, label: str) -> Iterable[object]:
    _limited(base_of(value).__len__(value))
    return state.add_sequence(value)


@_opens(dict, OrderedDict, defaultdict)
def _dict(state: PythonState, value: Any, label: str) -> Iterable[object]:
    _limited(dict.__len__(value))
    copy = state.add_table(value)
    if len(copy) > 1 and is_a(value, OrderedDict):  # It keeps an order of its own.
        state.add_probe(Probe(label, lambda: list(OrderedDict.keys(value)), None, _same_order))
    factory = state.add_spot(value, vars(defaultdict)["default_factory"]) if is_a(value, defaultdict) else None
    return *copy, *copy.values(), factory


def _same_order(now: list[object], old: list[object]) -> bool:
    return same_items(now, old) or set(map(id, now)) != set(map(id, old))  # Its table shows other keys.


@_opens(types.FunctionType)
def _function(state: PythonState, value: types.FunctionType, label: str) -> Iterable[object]:
    held = [state.add_spot(cell, None) for cell in value.__closure__ or ()]
    if owner_of(value.__code__.co_filename) is Author.USER:  # A notebook that reloads a function replaces these.
        for name in ("__code__", "__defaults__"):
            state.add_spot(value, vars(types.FunctionType)[name])
    return *held, value.__defaults__, value.__kwdefaults__


@_opens(_torch.InstanceMethod)
def _native_method(state: PythonState, value: types.MethodType, label: str) -> Iterable[object]:
    return (value.__func__,)


@_opens(types.BuiltinFunctionType)
def _native_function(state: PythonState, value: types.BuiltinFunctionType, label: str) -> Iterable[object]:
    owner = value.__self__
    is_plain = is_a(owner, (types.ModuleType, type)) or type(owner).__module__.startswith(("builtins", "pybind11"))
    return () if is_plain and not is_a(owner, (dict, list, set, tuple)) else (owner,)


@_opens(type(functools.cache(len)))
def _cached_function(state: PythonState, value: Any, label: str) -> Iterable[object]:
    """A library's cache is taken to hold what its function would give."""
    function = vars(value).get("__wrapped__")
    if not is_a(function, types.FunctionType) or owner_of(function.__code__.co_filename) is not Author.USER:
        return ()
    (cache,) = (part for part in gc.get_referents(value) if type(part) is dict and part is not vars(value))
    state.add_probe(Probe(CACHE, lambda: list(cache.values()), None, same_items))
    kept = [part for part in gc.get_referents(value) if part is not cache and type(part) is not type]
    return function, *(kept if value.cache_parameters()["maxsize"] else cache.values())


CACHE = "a cached function's results"  # A call that fills it is recorded again, and then finds it full.


@_opens(np.ndarray, bytearray, array.array)
def _buffer(state: PythonState, value: Any, label: str) -> Iterable[object]:
    view = np.ndarray.view(value, np.ndarray) if is_a(value, np.ndarray) else None

    def elements() -> np.ndarray:
        return np.asarray(memoryview(value)) if view is None else view

    if elements().dtype.hasobject or elements().nbytes > MAX_BYTES:
        raise Unguardable(f"an array of objects, or of more than {MAX_BYTES // 2**20} MiB")

    def same(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and a.tobytes() == b.tobytes()

    state.add_probe(Probe(label, lambda: elements().copy(), lambda old: np.copyto(elements(), old), same))
    return ()


@_opens(torch.ScriptObject)
def _packed_weights(state: PythonState, value: object, label: str) -> Iterable[object]:
    if not _torch.is_packed_weights(value):
        raise Unguardable("a TorchScript object")
    return ()


@_opens(weakref.ref)
def _reference(state: PythonState, value: weakref.ref[object], label: str) -> Iterable[object]:
    return (weakref.ref.__call__(value),)


@_opens(contextvars.ContextVar)
def _context_variable(state: PythonState, value: contextvars.ContextVar[object], label: str) -> Iterable[object]:
    def read() -> object:
        try:
            return value.get()
        except LookupError:
            return MISSING

    return (state.add_probe(Probe(label, read, lambda old: old is MISSING or value.set(old), operator.is_)),)


@_opens(threading.local)
def _thread_local(state: PythonState, value: threading.local, label: str) -> Iterable[object]:
    read = functools.partial(threading.local.__getattribute__, value, "__dict__")
    return (state.add_probe(Probe(label, read, None, operator.is_)),)


@_opens(_random.Random)
def _python_generator(state: PythonState, value: object, label: str) -> Iterable[object]:
    return ()  # Its methods are native calls, at which a recording stops.


@_opens(np.random.Generator, np.random.RandomState, np.random.BitGenerator)
def _numpy_generator(state: PythonState, value: Any, label: str) -> Iterable[object]:
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    if is_a(value, np.random.RandomState):
        read, write = functools.partial(value.get_state, legacy=False), value.set_state
    else:
        bits = value.bit_generator if is_a(value, np.random.Generator) else value
        read, write = functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")
    state.add_probe(Probe(NUMPY_GENERATOR, read, write, lambda a, b: pickle.dumps(a) == pickle.dumps(b), False))
    return ()


NUMPY_GENERATOR = "a NumPy random generator"
