"""Folding: arrange a sketch's items in nested groups, and choose which groups to open."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from graphsurgeon._show.pictures.sketch import Item, only_rearranges

_MAX_PERIODS = 48  # How many lengths of a repeat to try at each position.
_MIN_LOOSE = 3
CHANGES = ("changed", "added", "removed")
_FAN_OUT = 16  # A group with far more parts than this is cut into stretches.


@dataclass(eq=False)
class Unit:
    """An item, or a group of them. Of a repeat, `parts` is the first round, and `rounds` has them all."""

    kind: str  # "item", "module", "repeat" or "stretch".
    items: list[Item]
    parts: list["Unit"] = field(default_factory=list)
    rounds: list[list["Unit"]] = field(default_factory=list)
    path: str = ""
    name: str = ""
    signature: int = 0  # Equal for units that would be drawn alike.
    is_open: bool = False

    @property
    def flops(self) -> int:
        return sum(item.flops for item in self.items)


def fold(
    items: list[Item], budget: int, depth: int | None, is_expanded: Callable[[str], bool], by_number: bool = False
) -> Unit:
    """The root of the groups. With `depth`, modules open down to that level; otherwise as far as `budget` allows.

    With `by_number`, items whose numbers differ are not rounds of one repeat.
    """
    fits = len(items) <= budget
    root = _Grouper(is_expanded, budget, not fits, by_number).group("module", items, 0)
    root.is_open = True
    _open(root, math.inf if fits and depth is None else depth or 0, is_expanded)
    if depth is None and not fits:
        _open_within(root, budget)
    return root


class _Grouper:
    """Nests items by module, and with `compress` gathers repeats and long runs of ops too."""

    def __init__(self, is_expanded: Callable[[str], bool], budget: int, compress: bool, by_number: bool) -> None:
        self._by_number = by_number
        self._is_expanded, self._compress, self._budget = is_expanded, compress, budget
        self._signatures: dict[Hashable, int] = {}

    def _signed(self, unit: Unit, *traits: Hashable) -> Unit:
        unit.signature = self._signatures.setdefault((unit.kind, *traits), len(self._signatures))
        return unit

    def group(self, kind: str, items: list[Item], level: int, path: str = "", name: str = "") -> Unit:
        parts = []
        for scope, run in itertools.groupby(items, lambda item: item.scopes[level : level + 1]):
            if not scope:
                parts += [self._item(item) for item in run]
                continue
            inner = self.group("module", list(run), level + 1, scope[0].path, scope[0].kind)
            parts.append(inner.parts[0] if len(inner.items) == 1 else inner)
        if self._compress:
            parts = self._stretches(self._loose(self._repeats(parts)), level == 0)
        own = path if self._is_expanded(path) else None  # A module that is asked for must not vanish in a repeat.
        return self._signed(Unit(kind, items, parts, path=path, name=name), name, own, *(p.signature for p in parts))

    def _item(self, item: Item) -> Unit:
        own = item.key if item.is_end or self._is_expanded(item.path) else None
        number = f"{item.number:.3g}" if self._by_number and item.number is not None else None
        return self._signed(Unit("item", [item]), item.title, item.shape, item.status, own, number)

    def _around(self, kind: str, parts: list[Unit]) -> Unit:
        unit = Unit(kind, [item for part in parts for item in part.items], parts)
        return self._signed(unit, *(part.signature for part in parts))

    def _repeats(self, units: list[Unit]) -> list[Unit]:
        symbols = [unit.signature for unit in units]
        following, latest = [len(units)] * len(units), dict[int, int]()
        for position in reversed(range(len(units))):
            following[position] = latest.get(symbols[position], len(units))
            latest[symbols[position]] = position
        folded, start = [], 0
        while start < len(units):
            period, count = _longest_repeat(symbols, following, start)
            covered = units[start : start + period * count]
            # Two short runs that look alike are as likely to be side by side as to be a repeat.
            if count < 2 or sum(len(unit.items) for unit in covered) < (4 if count > 2 else 10):
                folded.append(units[start])
                start += 1
                continue
            rounds = [self._loose(self._repeats(covered[i : i + period])) for i in range(0, len(covered), period)]
            repeat = Unit("repeat", [item for unit in covered for item in unit.items], rounds[0], rounds)
            folded.append(self._signed(repeat, count, *symbols[start : start + period]))
            start += period * count
        return folded

    def _loose(self, units: list[Unit]) -> list[Unit]:
        """Gather runs of cheap ops that belong to no layer of their own, such as those that build a mask."""

        def is_loose(unit: Unit) -> Hashable:
            item = unit.items[0]
            is_plain = unit.kind == "item" and not (item.flops or item.is_costly or item.is_end or item.notes)
            return is_plain and item.status not in ("changed", "shim") and (item.scopes, item.status)

        gathered = []
        has_change = any(unit.kind == "item" and unit.items[0].status == "changed" for unit in units)
        for loose, run in itertools.groupby(units, is_loose):
            members = list(run)
            is_worth_it = loose and len(members) >= _MIN_LOOSE and (has_change or len(members) < len(units) - 2)
            gathered += [self._around("stretch", self._stretches(members, False))] if is_worth_it else members
        return gathered

    def _stretches(self, units: list[Unit], is_root: bool) -> list[Unit]:
        limit = self._budget if is_root else 4 * _FAN_OUT
        while len(units) > limit:
            size = min(_FAN_OUT, math.ceil(len(units) / max(1, min(limit // 2, _FAN_OUT))))
            is_roomy = limit > 6 and len(units) > 3
            first, last = (units[:1], units[-1:]) if is_roomy else ([], [])
            middle = units[len(first) : len(units) - len(last)]
            cuts = [middle[i : i + size] for i in range(0, len(middle), size)]
            units = [*first, *(self._around("stretch", cut) if len(cut) > 1 else cut[0] for cut in cuts), *last]
        return units


def _longest_repeat(symbols: list[int], following: list[int], start: int) -> tuple[int, int]:
    """The period and count of the repeat from `start` that covers most."""
    best, candidate = (1, 1), following[start]
    for _ in range(_MAX_PERIODS):
        period = candidate - start
        if start + 2 * period > len(symbols):
            break
        is_multiple = best[1] > 1 and period % best[0] == 0 and 2 * period <= best[0] * best[1]
        if not is_multiple and symbols[candidate - 1] == symbols[candidate + period - 1]:
            body, count = symbols[start:candidate], 1
            while symbols[start + count * period : start + (count + 1) * period] == body:
                count += 1
            if count > 1 and period * count > best[0] * best[1]:
                best = period, count
        candidate = following[candidate]
    return best


def _open(unit: Unit, levels: float, is_expanded: Callable[[str], bool]) -> bool:
    """Open what `levels` and `is_expanded` ask for below `unit`. Says whether something there was named."""
    found = False
    for part in unit.parts:
        is_module = part.kind == "module"
        is_named = is_expanded(part.path if is_module else part.items[0].path if part.kind == "item" else "")
        leads_to_one = _open(part, max(levels - is_module, 1 if is_named and is_module else -1) - is_named, is_expanded)
        is_module_round = part.kind == "repeat" and len(part.parts) == 1
        part.is_open = bool(part.parts) and (
            is_named or leads_to_one or levels > 0 or (levels == 0 and not is_module and not is_module_round)
        )
        found = found or is_named or leads_to_one
    return found


def visible(unit: Unit) -> Iterator[Unit]:
    """The units under an open one that are drawn as nodes."""
    for part in unit.parts:
        yield from visible(part) if part.is_open else (part,)


def has_inner_change(items: list[Item]) -> bool:
    """Whether these are of a rerun that was changed inside a module."""
    return any(item.status == "changed" and item.scopes for item in items)


def _worth_opening(root: Unit) -> Callable[[Unit], bool]:
    if has_inner_change(root.items):
        return lambda unit: any(item.status == "changed" for item in unit.items)
    if any(item.is_costly for item in root.items):
        return lambda unit: any(item.is_costly or item.status or item.is_end for item in unit.items)
    return lambda _: True


def _weight(items: list[Item]) -> tuple[float, ...]:
    numbers = [math.inf if math.isnan(item.number) else abs(item.number) for item in items if item.number]
    return max(numbers, default=0), sum(item.flops or item.is_costly for item in items), len(items)


def _is_partly_changed(unit: Unit) -> bool:
    statuses = {item.status for item in unit.items}
    return len(statuses) > 1 and not statuses.isdisjoint(CHANGES)


def _open_within(root: Unit, budget: int) -> None:
    """Open groups while they fit: those with a change first, then those nearest the top, then the costliest.

    Like groups open together.
    """
    is_worth_it = _worth_opening(root)
    for part in _closable(root):
        part.is_open = False
    shown = list(visible(root))
    count, order = len(shown), itertools.count()
    waiting: list[tuple[bool, int, list[float], int, list[Unit]]] = []

    def offer(units: Sequence[Unit], level: int) -> None:
        alike = defaultdict(list)
        for unit in units:
            if unit.parts and not _is_thin(unit) and is_worth_it(unit):
                alike[unit.kind, unit.name or _inner(unit).name, _is_partly_changed(unit)].append(unit)
        for (kind, _, is_changed), group in alike.items():
            weight = [-part for part in _weight([item for unit in group for item in unit.items])]
            heapq.heappush(waiting, (not is_changed, level + 100 * (kind == "stretch"), weight, next(order), group))

    offer(shown, 0)
    while waiting:
        _, level, _, _, group = heapq.heappop(waiting)
        if count + sum(len(_inner(unit).parts) - 1 for unit in group) > budget:  # Then show one as an example.
            fitting = [unit for unit in group if count + len(_inner(unit).parts) - 1 <= budget]
            fitting.sort(key=lambda unit: (_weight(unit.items)[0], len(_inner(unit).parts)), reverse=True)
            group = fitting[:1] if level < 100 else []
        for unit in group:
            unit.is_open = _inner(unit).is_open = True
            count += len(_inner(unit).parts) - 1
        offer([part for unit in group for part in _inner(unit).parts], level % 100 + 1)


def _is_thin(unit: Unit) -> bool:
    """A layer that is one product between two reshapes says no more when it is open."""
    is_small = unit.kind == "module" and len(unit.items) <= 3
    return is_small and all(item.flops or only_rearranges(item.title) for item in unit.items)


def _inner(unit: Unit) -> Unit:
    """A repeat of one module opens together with that module."""
    return unit.parts[0] if unit.kind == "repeat" and len(unit.parts) == 1 and unit.parts[0].parts else unit


def _closable(root: Unit) -> list[Unit]:
    return [part for part in root.parts if part.is_open and not _holds_an_open_module(part)]


def _holds_an_open_module(unit: Unit) -> bool:
    return unit.is_open and (unit.kind == "module" or any(map(_holds_an_open_module, unit.parts)))
