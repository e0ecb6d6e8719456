"""The Python state that a callable can reach: what a graph has to guard, and what a call may assign to."""

import contextlib
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._errors import is_user_code, is_user_file
from graphsurgeon._tape.names import global_names

_MAX_DEPTH = 6  # From the nearest module or function.
_MAX_ITEMS = 2000
_MAX_TABLES = 200_000
MISSING = object()

Spot = tuple[Any, Any]  # A dict and a key, a class and a name, or a closure's cell and None.


class Private:
    """Base of our own bookkeeping, which changes at every call and is no part of the user's state."""

    def reaches(self) -> Iterable[Any]:
        """The user's objects that it holds."""
        return ()


def peek(owner: Any, key: Any) -> Any:
    if type(owner) is types.CellType:
        try:
            return owner.cell_contents
        except ValueError:
            return MISSING
    return dict.get(owner, key, MISSING) if isinstance(owner, dict) else vars(owner).get(key, MISSING)


def poke(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict):
        if value is MISSING:
            owner.pop(key, None)
        else:
            owner[key] = value
    elif value is MISSING:
        delattr(owner, key or "cell_contents")
    else:
        setattr(owner, key or "cell_contents", value)


def fill(sequence: Any, items: Iterable[Any]) -> None:
    sequence.clear()
    (sequence.update if isinstance(sequence, set) else sequence.extend)(items)


def _is_own_code(file: str | None) -> bool:
    """The user's own code, whose globals and class attributes may be settings. A library's are taken as fixed."""
    return file is not None and is_user_file[file] and "-packages" not in file


class PythonState:
    """A snapshot, by identity, of attributes, hooks, containers, closures and the globals that user code names."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._dicts: list[dict[Any, Any]] = _torch.hook_tables()
        self._sequences: list[Any] = []
        self._spots: list[Spot] = []
        self._arrays: list[np.ndarray] = []
        self._owners: dict[int, Any] = {}  # By the id of a table, for messages.
        self.objects: dict[int, Any] = {}  # Everything that was met, by id.
        queue = deque((root, 0) for root in roots)
        while queue and len(self.objects) < _MAX_TABLES:
            value, depth = queue.popleft()
            if type(value) not in tree.ATOMS and id(value) not in self.objects and depth <= _MAX_DEPTH:
                self.objects[id(value)] = value
                depth = 0 if isinstance(value, (nn.Module, types.FunctionType)) else depth + 1
                queue += ((child, depth) for child in self._add(value))
        self.accept()

    def _add(self, value: Any) -> Iterable[Any]:
        """Note the tables of `value`, and return what they hold."""
        if isinstance(value, Private):
            return value.reaches()
        if isinstance(value, (Tensor, torch.optim.Optimizer)):
            return ()
        if isinstance(value, (dict, list, deque, set, tuple)):
            if len(value) > _MAX_ITEMS:
                return ()
            if not isinstance(value, tuple):
                tables: list[Any] = self._dicts if isinstance(value, dict) else self._sequences
                tables.append(value)
            return dict.values(value) if isinstance(value, dict) else value
        if isinstance(value, np.ndarray):
            self._arrays += [value] if value.size <= _MAX_ITEMS else []
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            return getattr(value, "__self__", None), value.__func__
        elif isinstance(value, property):
            return (value.fget,)
        elif isinstance(value, types.FunctionType):
            return self._add_spots(_function_spots(value), value.__defaults__, value.__kwdefaults__)
        elif isinstance(value, type):
            files = (item.__code__.co_filename for item in vars(value).values() if isinstance(item, types.FunctionType))
            if value.__module__ == "__main__" or any(map(_is_own_code, files)) or _is_own_module(value.__module__):
                names = [name for name in vars(value) if not name.startswith("__") or name == "__call__"]
                return self._add_spots(((value, name) for name in names), value.__bases__)
        elif isinstance(value, nn.Module) or tree.is_plain_object(value):
            self._owners[id(getattr(value, "__dict__", None))] = value
            return getattr(value, "__dict__", None), type(value)
        return ()

    def _add_spots(self, spots: Iterable[Spot], *more: Any) -> list[Any]:
        spots = list(spots)
        self._spots += spots
        return [*(peek(*spot) for spot in spots), *more]

    def _read(self) -> tuple[list[int], list[Any]]:
        sizes = [*map(len, self._dicts), *map(len, self._sequences)]
        values = [*chain.from_iterable(map(dict.values, self._dicts)), *chain.from_iterable(self._sequences)]
        return sizes, values + [peek(owner, key) for owner, key in self._spots]

    def accept(self) -> None:
        """Take the present state as the snapshot."""
        self._sizes, self._values = self._read()
        self._keys = [*chain.from_iterable(self._dicts)]
        self._bytes = [array.tobytes() for array in self._arrays]

    def replaced_tensors(self) -> dict[int, Tensor] | None:
        """None if the state has changed. Otherwise the tensors that took the place of others, by the old one's id."""
        sizes, values = self._read()
        if sizes != self._sizes or [array.tobytes() for array in self._arrays] != self._bytes:
            return None
        if all(map(operator.is_, values, self._values)):
            return {}
        replaced: dict[int, Tensor] = {}
        for old, new in zip(self._values, values, strict=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                if replaced.setdefault(id(old), new) is not new:
                    return None
            elif old is not new and not (type(old) in tree.ATOMS and tree.same_template(old, new)):
                return None
        return replaced if len(set(map(id, replaced.values()))) == len(replaced) else None

    def _before(self) -> tuple[list[dict[Any, Any]], list[list[Any]], list[Any]]:
        values, keys, count = iter(self._values), iter(self._keys), len(self._dicts)
        dicts = [{next(keys): next(values) for _ in range(size)} for size in self._sizes[:count]]
        return dicts, [[next(values) for _ in range(size)] for size in self._sizes[count:]], list(values)

    def changes(self) -> tuple[list[tuple[Spot, Any]], list[tuple[Any, list[Any]]]]:
        """The spots and the sequences that differ from the snapshot, each with what it held then."""
        dicts, sequences, spots = self._before()
        entries = [(spot, old) for spot, old in zip(self._spots, spots, strict=True)]
        for table, old in zip(self._dicts, dicts, strict=True):
            entries += [((table, key), old.get(key, MISSING)) for key in {**old, **table}]
        changed = [
            (now, old)
            for now, old in zip(self._sequences, sequences, strict=True)
            if len(now) != len(old) or not all(map(operator.is_, now, old))
        ]
        return [(spot, old) for spot, old in entries if peek(*spot) is not old], changed

    def restore(self) -> None:
        spots, sequences = self.changes()
        for spot, old in spots:
            poke(*spot, old)
        for sequence, items in sequences:
            fill(sequence, items)

    def describe_change(self) -> str:
        for (owner, key), _ in self.changes()[0]:
            if isinstance(key, str):
                holder = self._owners.get(id(owner))
                return f"`{key}`" if holder is None else f"`{type(holder).__name__}.{key}`"
        return "a hook, a container or a closed-over variable"


def _is_own_module(name: str) -> bool:
    return _is_own_code(getattr(sys.modules.get(name), "__file__", None))


def _function_spots(function: types.FunctionType) -> Iterator[Spot]:
    code = function.__code__
    if is_user_code(code) or hasattr(function, "__wrapped__"):
        yield from ((cell, None) for cell in function.__closure__ or ())
    if _is_own_code(code.co_filename):
        names = set(global_names(code))
        for name in names & function.__globals__.keys():
            yield function.__globals__, name
            with contextlib.suppress(AttributeError):  # As in `settings.SCALE`, where `settings` is a Python module.
                if _is_own_code((module := function.__globals__[name]).__dict__.get("__file__")):
                    yield from ((vars(module), inner) for inner in names & vars(module).keys())
