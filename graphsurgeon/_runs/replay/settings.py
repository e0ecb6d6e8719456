"""Noticing that a module's training flag, attributes, hooks, children or weights are no longer those of the trace."""

import contextlib
import operator
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base._torch.module_tables import global_hooks, tables_of
from graphsurgeon._graphs.tape.names import join
from graphsurgeon._runs.capture.saved_state import ModuleState

Contents = dict[int, Any]  # By id: a copy of each list, dict or object's attributes that a module has as an attribute.
_MISSING = object()
_MAX_ITEMS = 1000
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN = frozenset(vars(nn.Module())) - {"training"}
_IDLE = _OWN - {*_HOOKS, "_parameters", "_buffers", "_modules"}  # No result depends on these.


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


class _Watched(NamedTuple):
    """A dict or a list, and what it has to go on holding."""

    path: str
    container: Any
    entries: dict[Any, Any]
    free: Collection[Any] | None  # The other keys that it may have. None stands for any.
    event: str | None  # What to call any change, if its keys would tell the user nothing.

    def problem(self) -> tuple[str | None, str] | None:
        now = dict(enumerate(self.container)) if type(self.container) is list else self.container
        for key in self.entries if self.free is None else [k for k in {**self.entries, **now} if k not in self.free]:
            if not _is_same(old := self.entries.get(key, _MISSING), new := now.get(key, _MISSING)):
                return (
                    (self.path or None, self.event) if self.event else (join(self.path, str(key)), _describe(old, new))
                )
        return None


class Settings:
    """The state of some modules after a call, but for what the call itself assigned: the next call will again."""

    def __init__(self, tensors: Collection[int]) -> None:
        """Of the tensors that modules hold, only those with these ids matter."""
        self._tensors, self._global_hooks = tensors, global_hooks()
        self._watched: list[tuple[Any, ...]] = []  # The fields of `_Watched`.
        self._seen: set[int] = set()
        # The same again, as columns that native loops can check.
        self._entries: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._sized: tuple[list[Any], list[int]] = [], []

    def _watch(self, path: str, container: Any, entries: dict[Any, Any], free: Any, event: str | None = None) -> None:
        self._watched.append((path, container, entries, free, event))
        if entries:
            containers, keys, values = self._entries
            containers += [container] * len(entries)
            keys += entries
            values += entries.values()
        if free is not None:
            self._sized[0].append(container)
            self._sized[1].append(len(container))

    def add_module(self, path: str, before: ModuleState, contents: Contents) -> None:
        attributes = vars(before.module)
        for hooks in map(attributes.get, _HOOKS):
            if isinstance(hooks, dict):
                self._watch(path, hooks, hooks.copy() if hooks else {}, (), "given other hooks")
        thens = before.attributes, before.parameters, before.buffers, before.children
        for table, then in zip((attributes, *tables_of(before.module)), thens, strict=True):
            self._add_table(path, table, then)
        for name, inner in _containers(before.module):
            if id(inner) in contents and id(inner) not in self._seen:
                self._seen.add(id(inner))
                self._add_container(join(path, name), inner, contents[id(inner)])

    def _add_table(self, path: str, table: dict[str, Any], then: dict[str, Any]) -> None:
        entries, free = table.copy(), []
        if table.keys() != then.keys() or not all(map(operator.is_, table.values(), then.values())):
            free += [key for key in {**then, **table} if then.get(key, _MISSING) is not table.get(key, _MISSING)]
        if table:
            tensors = [key for key in table.keys() - _OWN if isinstance(table[key], Tensor)]
            free += [*_IDLE, *[key for key in tensors if id(table[key]) not in self._tensors]]
        for key in free:
            entries.pop(key, None)
        self._watch(path, table, entries, free)

    def _add_container(self, path: str, inner: Any, then: Any) -> None:
        """Only numbers, strings and the like count as settings in there."""
        if type(inner) is dict:
            self.add_entries(path, inner, {key: old for key, old in then.items() if type(old) in tree.ATOMS})
        elif all(type(item) in tree.ATOMS for item in (*inner, *then)) and inner == then:
            self._watch(path, inner, dict(enumerate(inner)), (), "changed")

    def add_entries(self, path: str, table: dict[str, Any], entries: dict[str, Any]) -> None:
        """Those that the table still holds. Its other keys do not matter."""
        self._watch(path, table, {key: old for key, old in entries.items() if table.get(key, _MISSING) is old}, None)

    def problem(self) -> tuple[str | None, str] | None:
        """What has changed, and how. None stands for the call itself."""
        if global_hooks() != self._global_hooks:
            return None, "given other global module hooks"
        (containers, keys, values), (sized, sizes) = self._entries, self._sized
        with contextlib.suppress(LookupError):
            if list(map(len, sized)) == sizes and all(
                map(operator.is_, map(operator.getitem, containers, keys), values)
            ):
                return None
        return next(filter(None, (_Watched(*each).problem() for each in reversed(self._watched))), None)


def _is_same(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return (type(old) in tree.ATOMS or type(old) is types.MethodType) and tree.same_template(old, new)


def _describe(old: object, new: object) -> str:
    if type(old) in tree.ATOMS and type(new) in tree.ATOMS:
        return f"changed from {old!r} to {new!r}"
    return "deleted" if new is _MISSING else "added" if old is _MISSING and not callable(new) else "replaced"
