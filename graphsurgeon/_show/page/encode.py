"""Views as the JSON that the page's script reads.

Every text is an index into one table, since a model repeats its shapes, paths and lines many times over.
"""

import math

from graphsurgeon._show.page.view import View
from graphsurgeon._show.page.words import OF_GRAPHS
from graphsurgeon._show.pictures.colours import Measure
from graphsurgeon._show.pictures.grouping import Unit, fold
from graphsurgeon._show.pictures.sketch import TIMES, abridged

_Object = dict[str, object]  # In JSON's sense.

_MAX_PARTS = 48  # Opening a group shows no more nodes than this, which keeps each layout quick.
_STRETCH = 24
_MAX_ROWS = 50
_ODD = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # JSON lacks them, but JavaScript's `Number` reads these.


class _Texts(dict[str, int]):
    """The table of texts. Looking one up gives its index, and adds it if it is new."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def encode(views: list[View], name: str) -> _Object:
    texts = _Texts()
    places = {
        (view, item.key): (number, index)
        for number, view in enumerate(views)
        for index, item in enumerate(view.sketch.items)
    }
    encoded = [_Encoder(view, texts, places).view() for view in views]
    return {"name": name, "views": encoded, "texts": list(texts), "words": OF_GRAPHS}


class _Encoder:
    """Writes one view. `places` has the tab and index of every item, for the links between tabs."""

    def __init__(self, view: View, texts: _Texts, places: dict[tuple[View, str], tuple[int, int]]) -> None:
        self._view, self._texts, self._places = view, texts, places
        self._index = {item.key: index for index, item in enumerate(view.sketch.items)}

    def view(self) -> _Object:
        view, texts, index, opening = self._view, self._texts, self._index, self._view.opening
        items = [
            [
                *(texts[text] for text in (item.title, item.path, item.shape, item.status or "")),
                texts[view.flags.get(item.key, "")],
                int(item.is_end),
                [texts[text] for fact in view.facts[item.key].items() if fact[1] for text in fact],
                [self._places[link] for link in view.links[item.key]],
            ]
            for item in view.sketch.items
        ]
        focus = opening.focus or next((key for key, _ in opening.rows), "")
        return {
            "title": view.title,
            "note": view.note,
            "sentences": opening.sentences,
            "headings": opening.headings,
            "rows": [(index[key], cells) for key, cells in opening.rows[:_MAX_ROWS]],
            "focus": index.get(focus),
            "items": items,
            "edges": [[index[a], index[b], texts[kind]] for (a, b), kind in view.sketch.edges.items()],
            **self._contents(fold(view.sketch.items, _STRETCH, None, lambda _: False)),
            "measures": list(map(self._measure, view.measures)),
        }

    def _measure(self, measure: Measure) -> _Object:
        known = [(self._index[key], number) for key, number in measure.numbers.items() if key in self._index]
        return {
            "title": measure.title,
            "unit": measure.unit,
            "addsUp": measure.adds_up,
            "isGiven": measure is self._view.given,
            "numbers": [(index, _ODD.get(str(number), number)) for index, number in known],
        }

    def _contents(self, unit: Unit) -> _Object:
        """An item is its index, and a group is a dict. Unlike a picture, the page has every round of a repeat."""
        parts = [self._part(part) for each in unit.rounds or [unit.parts] for part in each]
        period = whole = len(unit.parts) if unit.rounds else 1
        while len(parts) > _MAX_PARTS:
            size = min(_STRETCH, math.ceil(math.sqrt(len(parts))))
            size = max(size - size % whole, whole) if whole <= _MAX_PARTS else size  # Rounds stay in one piece.
            cuts, whole = [parts[i : i + size] for i in range(0, len(parts), size)], 1
            parts = [{"kind": "cut", "parts": cut} if len(cut) > 1 else cut[0] for cut in cuts]
        return {"parts": parts, "period": period} if unit.rounds else {"parts": parts}

    def _part(self, unit: Unit) -> int | _Object:
        if unit.kind == "item":
            return self._index[unit.items[0].key]
        group: _Object = {"kind": unit.kind, **self._contents(unit)}
        if unit.kind == "module":
            sites = (self._view.module_sites.get(scope) for scope in unit.items[0].scopes if scope.path == unit.path)
            group.update(title=unit.name, path=unit.path, site=next(sites, None) or "")
        elif unit.kind == "repeat":
            names = list(dict.fromkeys(part.name or part.items[0].title for part in unit.parts))
            listed = abridged(names, 3)
            group["title"] = f"{listed if len(names) == 1 else f'({listed})'} {TIMES}{len(unit.rounds)}"
        return group
