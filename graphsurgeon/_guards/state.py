"""A snapshot of Python state. Taking it, checking it and putting it back run none of the user's code."""

import gc
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.patching import any_patched, unpatched
from graphsurgeon._base.tree import is_a

MISSING = object()
SEQUENCES = (list, deque, set)
DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
Spot = tuple[Any, Any]  # A dict or class and a key, a closure's cell and None, or an object and a native descriptor.
_class_proxy = type.__dict__["__dict__"].__get__


class Probe(NamedTuple):
    """State that is no table of references, such as an array's elements."""

    label: str
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None = None
    same: Callable[[Any, Any], bool] = operator.eq
    is_guard: bool = True  # Otherwise it matters only if the call moves it, as a generator does.


def class_table(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`. Never write to it."""
    return gc.get_referents(_class_proxy(cls))[0]


def peek(owner: Any, key: Any) -> Any:
    try:
        if type(owner) is types.CellType:
            return owner.cell_contents
        if type(key) in DESCRIPTORS:
            return key.__get__(owner)
    except (ValueError, AttributeError):
        return MISSING
    return dict.get(owner if is_a(owner, dict) else class_table(owner), key, MISSING)


def poke(owner: Any, key: Any, value: object) -> None:
    base: Any
    if type(key) in DESCRIPTORS:
        key.__delete__(owner) if value is MISSING else key.__set__(owner, value)
    elif is_a(owner, dict):
        base = OrderedDict if is_a(owner, OrderedDict) else dict
        base.pop(owner, key, None) if value is MISSING else base.__setitem__(owner, key, value)
    else:
        base, key = (type, key) if key else (object, "cell_contents")
        base.__delattr__(owner, key) if value is MISSING else base.__setattr__(owner, key, value)


def base_of(sequence: object) -> Any:
    return next(base for base in SEQUENCES if is_a(sequence, base))


def items_of(sequence: Any) -> list[Any]:
    return list(sequence if type(sequence) in SEQUENCES else base_of(sequence).__iter__(sequence))


def fill(sequence: Any, items: Iterable[object]) -> None:
    base = base_of(sequence)
    base.clear(sequence)
    (base.update if base is set else base.extend)(sequence, items)


def _copy(owner: Any) -> dict[Any, Any]:
    return dict(dict.items(owner)) if is_a(owner, dict) else dict(unpatched(owner, class_table(owner)))


class PythonState:
    """A snapshot of the dicts, sequences and attributes that a call can read, to check them or put them back.

    Each part is kept, by reference, as it was when it was added. `accept` makes the whole ready for checks.
    """

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}  # Everything that was met, by id.
        self.labels: dict[int, str] = {}  # By the id of a table: the class or module whose attributes it has.
        self._tables: list[tuple[Any, dict[Any, Any]]] = []  # Dicts and classes.
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._spots: dict[tuple[int, Any], tuple[Spot, Any]] = {}
        self._probes: list[tuple[Probe, Any]] = []

    def add_table(self, owner: object) -> dict[Any, Any]:
        self._tables.append((owner, copy := _copy(owner)))
        return copy

    def add_sequence(self, sequence: object) -> list[Any]:
        self._sequences.append((sequence, items := items_of(sequence)))
        return items

    def add_spot(self, owner: object, key: Hashable) -> Any:
        return self._spots.setdefault((id(owner), key), ((owner, key), peek(owner, key)))[1]

    def add_probe(self, probe: Probe) -> Any:
        self._probes.append((probe, value := probe.read()))
        return value

    def accept(self) -> None:
        """Take the present state as the snapshot."""
        self._tables = [(owner, _copy(owner)) for owner, _ in self._tables]
        self._sequences = [(sequence, items_of(sequence)) for sequence, _ in self._sequences]
        self._spots = {key: (spot, peek(*spot)) for key, (spot, _) in self._spots.items()}
        self._probes = [(probe, probe.read()) for probe, _ in self._probes if probe.is_guard]
        dicts = [owner for owner, _ in self._tables if is_a(owner, dict)]
        self._empty = [table for table in dicts if type(table) in (dict, OrderedDict) and not table]
        self._full = [table for table in dicts if type(table) not in (dict, OrderedDict) or table]
        self._classes = [(owner, class_table(owner)) for owner, _ in self._tables if not is_a(owner, dict)]
        spots = [spot for spot, _ in self._spots.values()]
        entries = [(owner, key) for owner, key in spots if type(owner) is dict]
        self._entries = [owner for owner, _ in entries], [key for _, key in entries]
        self._others = [(owner, key) for owner, key in spots if type(owner) is not dict]
        self._sizes, self._values = self._read()

    def _read(self) -> tuple[list[int], list[Any]]:
        """This runs at every call, so its loops are native."""
        is_patched = any_patched()
        tables = [*self._full, *[unpatched(*pair) if is_patched else pair[1] for pair in self._classes]]
        sequences = [items_of(sequence) for sequence, _ in self._sequences]
        values = [
            *chain.from_iterable(map(dict.keys, self._full)),
            *chain.from_iterable(map(dict.values, tables)),
            *chain.from_iterable(sequences),
            *map(dict.get, *self._entries, repeat(MISSING)),
            *[peek(owner, key) for owner, key in self._others],
        ]
        return [any(self._empty), *map(dict.__len__, tables), *map(len, sequences)], values

    def replaced_tensors(self) -> dict[int, Tensor] | None:
        """None if the state has changed. Otherwise the tensors that took the place of others, by the old one's id."""
        sizes, values = self._read()
        if sizes != self._sizes or self.moved_probes():
            return None
        if all(map(operator.is_, values, self._values)):
            return {}
        replaced: dict[int, Tensor] = {}
        for old, new in zip(self._values, values, strict=True):
            if is_a(old, Tensor) and is_a(new, Tensor) and (old is new or not (vars(old) or vars(new))):
                if replaced.setdefault(id(old), new) is not new:
                    return None
            elif old is not new and not (type(old) in tree.ATOMS and tree.same_template(old, new)):
                return None
        return replaced if len(set(map(id, replaced.values()))) == len(replaced) else None

    def moved_probes(self) -> list[Probe]:
        return [probe for probe, old in self._probes if not probe.same(probe.read(), old)]

    def forget(self, probes: list[Probe]) -> None:
        self._probes = [entry for entry in self._probes if not any(entry[0] is probe for probe in probes)]

    def changes(self) -> tuple[list[tuple[Spot, Any]], list[tuple[Any, list[Any]]]]:
        """The spots and the sequences that differ from the snapshot, each with what it held then."""
        spots = [(spot, old) for spot, old in self._spots.values() if peek(*spot) is not old]
        for owner, old in self._tables:
            now = _copy(owner)
            keys = (key for key in {**old, **now} if old.get(key, MISSING) is not now.get(key, MISSING))
            spots += [((owner, key), old.get(key, MISSING)) for key in keys]
        return spots, [(now, old) for now, old in self._sequences if not same_items(items_of(now), old)]

    def restore(self) -> None:
        spots, sequences = self.changes()
        for spot, old in spots:
            poke(*spot, old)
        for sequence, items in sequences:
            fill(sequence, items)
        for probe, old in self._probes:
            if probe.write is not None and not probe.same(probe.read(), old):
                probe.write(old)

    def describe_change(self) -> str:
        for (owner, key), _ in self.changes()[0]:
            if type(key) is str:
                return f"`{self.labels[id(owner)]}.{key}`" if id(owner) in self.labels else f"`{key}`"
        return next((probe.label for probe in self.moved_probes()), "a hook, a container or a closed-over variable")


def same_items(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
