"""Noticing that a module's training flag, attributes, hooks, children or weights are no longer those of the trace."""

import operator
import types
from collections.abc import Collection, Iterable
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._graphs.tape.names import join
from graphsurgeon._runs.capture.saved_state import ModuleState

Contents = dict[int, Any]  # By id: a copy of each list, dict or object's attributes that a module has as an attribute.
# A path, a dict, some of its entries as they were, and the keys that may change: with None, all of the others.
_Table = tuple[str, dict[str, Any], dict[str, Any], Collection[str] | None]
_MISSING = object()
_MAX_ITEMS = 1000
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN = frozenset(vars(nn.Module())) - {"training"}


def _containers(module: nn.Module) -> list[tuple[str, Any]]:
    """Such as the attributes of its `config`."""
    found = []
    for name in (attributes := vars(module)).keys() - _OWN:
        if name[0] != "_" and type(value := attributes[name]) not in tree.ATOMS and not isinstance(value, Tensor):
            inner = value if isinstance(value, (dict, list)) else tree.own_attributes(value)
            if type(inner) in (dict, list) and 0 < len(inner) <= _MAX_ITEMS:
                found.append((name, inner))
    return found


def contents_of(modules: Iterable[nn.Module]) -> Contents:
    return {id(inner): inner.copy() for module in modules for _, inner in _containers(module)}


class Settings:
    """The state of some modules after a call, but for what the call itself assigned: the next call will again."""

    def __init__(self, tensors: Collection[int]) -> None:
        """Of the tensors that modules hold, only those with these ids matter."""
        self._tensors = tensors
        self._tables: list[_Table] = []
        self._lists: list[tuple[str, Any, Any]] = []  # Lists and hook tables, each with a label and a copy.
        self._seen: set[int] = set()
        self._global_hooks = _torch.global_hooks()
        # The same again, in forms that native loops can check.
        self._empty: list[Any] = []
        self._wholes: tuple[list[Any], list[Any]] = [], []
        self._sized: tuple[list[Any], list[int]] = [], []
        self._entries: tuple[list[Any], list[Any], list[Any]] = [], [], []

    def add_module(self, path: str, before: ModuleState, contents: Contents) -> None:
        attributes = vars(before.module)
        thens = before.attributes, before.parameters, before.buffers, before.children
        for table, then in zip((attributes, *_torch.tables(before.module)), thens, strict=True):
            self._add_table(path, table, then)
        for hooks in map(attributes.get, _HOOKS):
            if isinstance(hooks, dict):
                self._add_whole(path, hooks)
        for name, inner in _containers(before.module):
            if id(inner) in contents and id(inner) not in self._seen:
                self._seen.add(id(inner))
                self._add_container(join(path, name), inner, contents[id(inner)])

    def _add_table(self, path: str, table: dict[str, Any], then: dict[str, Any]) -> None:
        entries, others = table.copy(), set[str]()
        self._tables.append((path, table, entries, others))
        if not (table or then):
            self._empty.append(table)
            return
        if table.keys() != then.keys() or not all(map(operator.is_, table.values(), then.values())):
            others.update([key for key in {**then, **table} if then.get(key, _MISSING) is not table.get(key, _MISSING)])
        tensors = [key for key in table.keys() - _OWN if isinstance(table[key], Tensor)]
        others.update([key for key in tensors if id(table[key]) not in self._tensors])
        for key in others:
            entries.pop(key, None)
        if others or tensors:  # `==` would compare their elements.
            self._add_quick(table, entries)
            self._sized[0].append(table)
            self._sized[1].append(len(table))
        else:
            self._wholes[0].append(table)
            self._wholes[1].append(entries)

    def _add_container(self, path: str, inner: Any, then: Any) -> None:
        """Only numbers, strings and the like count as settings in there."""
        if type(inner) is dict:
            kept = {
                key: old for key, old in then.items() if type(old) in tree.ATOMS and inner.get(key, _MISSING) is old
            }
            self.add_entries(path, inner, kept)
        elif all(type(item) in tree.ATOMS for item in (*inner, *then)) and inner == then:
            self._add_whole(path, inner)

    def _add_whole(self, path: str, container: Any) -> None:
        copy = list(container) if type(container) is list else dict(container) if container else {}
        self._lists.append((path, container, copy))
        if copy:
            self._wholes[0].append(container)
            self._wholes[1].append(copy)
        else:
            self._empty.append(container)

    def add_entries(self, path: str, table: dict[str, Any], entries: dict[str, Any]) -> None:
        entries = {key: value for key, value in entries.items() if table.get(key, _MISSING) is value}
        self._tables.append((path, table, entries, None))
        self._add_quick(table, entries)

    def _add_quick(self, table: dict[str, Any], entries: dict[str, Any]) -> None:
        tables, keys, values = self._entries
        tables += [table] * len(entries)
        keys += entries
        values += entries.values()

    def problem(self) -> tuple[str | None, str] | None:
        """What has changed, and how. None stands for the call itself."""
        if _torch.global_hooks() != self._global_hooks:
            return None, "given other global module hooks"
        if self._seems_unchanged():
            return None
        for path, table, entries, others in reversed(self._tables):
            for key in entries if others is None else [key for key in {**entries, **table} if key not in others]:
                old, new = entries.get(key, _MISSING), table.get(key, _MISSING)
                if not _is_same(old, new):
                    return join(path, str(key)), _describe(old, new)
        for path, container, copy in self._lists:
            if type(copy) is dict and container != copy:
                return path or None, "given other hooks"
            if type(copy) is list and not (len(copy) == len(container) and all(map(_is_same, copy, container))):
                return path, "changed"
        return None

    def _seems_unchanged(self) -> bool:
        tables, keys, values = self._entries
        try:
            return (
                not any(self._empty)
                and all(map(operator.is_, map(dict.get, tables, keys, repeat(_MISSING)), values))
                and list(map(len, self._sized[0])) == self._sized[1]
                and self._wholes[0] == self._wholes[1]
            )
        except (RuntimeError, ValueError, TypeError):  # A new value is an array, and `==` gave no one answer.
            return False


def _is_same(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return (type(old) in tree.ATOMS or type(old) is types.MethodType) and old == new


def _describe(old: object, new: object) -> str:
    if type(old) in tree.ATOMS and type(new) in tree.ATOMS:
        return f"changed from {old!r} to {new!r}"
    return "deleted" if new is _MISSING else "added" if old is _MISSING and not callable(new) else "replaced"
