"""Finding the fields of a config that give a pruned model's sizes, by building models from it on the meta device."""

import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from torch import nn

from graphsurgeon._edit.surgery.configs import Changes, Description, Gaps, built, closed, description
from graphsurgeon._edit.surgery.notes import noted

_MAX_BUILDS = 400
Setting = tuple[str, str]  # A module's path, and an attribute.


class _Knob(NamedTuple):
    """A number in a config, or a field that is None and so may take one."""

    path: tuple[str, ...]
    field: str
    entry: int | None  # Its place, if the field is a list.
    value: float | None


def resized(model: Any, gaps: Gaps, changes: Changes, twin: nn.Module) -> Iterator[tuple[Changes, nn.Module]]:
    """More changes under which the class builds the model's shapes and settings, each with what it builds.

    `twin` is built under `changes`, and has the model's depth and its sizes before pruning.
    """
    saved = model.state_dict().keys()
    if any(f"{p}.{name}".lstrip(".") not in saved for p, m in model.named_modules() for name in noted(m, "cuts")):
        return  # A constructor would compute that tensor, and not cut it.
    search = _Search(model, description(model, gaps), description(twin), gaps)
    for found in search.solutions(changes, search.first, list(_knobs(model.config, ()))):
        if (reread := built(model, found, is_reread=True)) is not None and not any(search.errors(description(reread))):
            yield found, reread


def _knobs(config: Any, path: tuple[str, ...]) -> Iterator[_Knob]:
    for field, value in vars(config).items():
        if field.startswith("_"):
            continue
        if value is None or (type(value) in (int, float) and value > 1):
            yield _Knob(path, field, None, value)
        elif type(value) in (list, tuple) and all(type(each) is int for each in value):
            yield from (_Knob(path, field, entry, each) for entry, each in enumerate(value))
        elif hasattr(type(value), "to_json_file"):
            yield from _knobs(value, (*path, field))


class _Search:
    """Turns one knob at a time, as long as that leaves fewer differences, and goes back from dead ends."""

    def __init__(self, model: Any, wanted: Description, first: Description, gaps: Gaps) -> None:
        self._model, self.first, self._builds = model, first, 0
        self._wanted = {path: each for path, each in wanted.items() if path in first}
        modules = model.named_modules(remove_duplicate=False)
        self._resized = {(closed(path, gaps), name) for path, module in modules for name in noted(module, "sizes")}
        self._inert: set[_Knob] = set()
        self._seen: set[str] = set()
        self._ratios = {Fraction(new, old) for old, new in self._shape_errors(first) if old}

    def _shape_errors(self, have: Description) -> list[tuple[int, int]]:
        """Each size that differs: as built, and as wanted."""
        shapes = ((have[path][1].get(name), s) for path, each in self._wanted.items() for name, s in each[1].items())
        return [(a, b) for old, new in shapes for a, b in zip(old or (0,) * len(new), new, strict=False) if a != b]

    def _setting_errors(self, have: Description) -> dict[Setting, tuple[Any, Any]]:
        """A size that only the constructor reads is not kept up by pruning, so it may shrink as the weights have."""
        found = {}
        for path, (_, _, settings) in self._wanted.items():
            for name, value in settings.items():
                new, first = have[path][2].get(name, value), self.first[path][2].get(name)
                is_stale = value == first and type(new) is type(value) is int and value
                is_kept = new == first and (path, name) not in self._resized  # It may count blocks, or be the user's.
                if new != value and not is_kept and not (is_stale and Fraction(new, value) in self._ratios):
                    found[path, name] = new, value
        return found

    def errors(self, have: Description) -> tuple[float, int]:
        if have.keys() != self.first.keys():
            return float("inf"), 0
        return len(self._shape_errors(have)), len(self._setting_errors(have))

    def solutions(self, changes: Changes, have: Description, knobs: list[_Knob]) -> Iterator[Changes]:
        if not any(errors := self.errors(have)):
            yield changes
            return
        numbers = (pair for pair in self._setting_errors(have).values() if all(type(n) is int for n in pair))
        pairs = list(dict.fromkeys([*self._shape_errors(have), *numbers]))
        sizes = {old for old, _ in pairs}
        for knob in sorted(knobs, key=lambda knob: (knob.value not in sizes, knob.value is None)):
            for value in _values(knob, pairs):
                if knob in self._inert or self._builds > _MAX_BUILDS:
                    break
                turned, found = self._turned(changes, knob, value, have)
                if found == have:
                    self._inert.add(knob)
                elif found is not None and self.errors(found) < errors and self._is_new(turned):
                    yield from self.solutions(turned, found, [each for each in knobs if each != knob])

    def _is_new(self, changes: Changes) -> bool:
        key, count = repr(sorted({(path, field): value for path, field, value in changes}.items())), len(self._seen)
        self._seen.add(key)
        return len(self._seen) > count

    def _turned(
        self, changes: Changes, knob: _Knob, value: Any, have: Description
    ) -> tuple[Changes, Description | None]:
        """A default that follows the knob, as a head's width does their number, is held by a field of its name."""
        config = functools.reduce(getattr, knob.path, self._model.config)
        fields = vars(config) | {field: each for path, field, each in changes if path == knob.path}
        if knob.entry is not None:
            old = fields[knob.field]
            value = type(old)(value if entry == knob.entry else each for entry, each in enumerate(old))
        changes = [*changes, (knob.path, knob.field, value)]
        if (found := self._description(changes)) is None:
            return changes, None
        known = self._setting_errors(have)
        broken = {key[1]: wanted for key, (_, wanted) in self._setting_errors(found).items() if key not in known}
        pins = {name: size for name, size in broken.items() if type(size) is int and fields.get(name) is None}
        for name, size in pins.items() if knob.value is not None else ():
            pinned = self._description([*changes, (knob.path, name, size)])
            if pinned is not None and self.errors(pinned) < self.errors(found):
                changes, found = [*changes, (knob.path, name, size)], pinned
        return changes, found

    def _description(self, changes: Changes) -> Description | None:
        self._builds += 1
        twin = built(self._model, changes)
        return None if twin is None or (found := description(twin)).keys() != self.first.keys() else found


def _values(knob: _Knob, pairs: list[tuple[int, int]]) -> list[float]:
    if knob.value is None:
        return list(dict.fromkeys(new for _, new in pairs))
    nearest = sorted(pairs, key=lambda pair: pair[0] != knob.value)
    scaled = dict.fromkeys(Fraction(knob.value) * new / old for old, new in nearest if old)
    return [type(knob.value)(each) for each in scaled if each.denominator == 1 or type(knob.value) is float]
