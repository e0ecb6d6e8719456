"""Views as the JSON that the page's script reads.

Every text is an index into one table, since a model repeats its shapes, paths and lines many times over.
"""

import math

from graphsurgeon._report.fold import Unit, fold
from graphsurgeon._report.page.views import View
from graphsurgeon._report.sketch import ELLIPSIS, TIMES

_Object = dict[str, object]  # In JSON's sense.

_MAX_PARTS = 48  # Opening a group shows no more nodes than this, which keeps each layout quick.
_STRETCH = 24


class _Texts(dict[str, int]):
    """The table of texts. Looking one up gives its index, and adds it if it is new."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def encode(views: list[View]) -> _Object:
    texts = _Texts()
    places = {
        (view, item.key): (number, index)
        for number, view in enumerate(views)
        for index, item in enumerate(view.sketch.items)
    }
    encoded = [_Encoder(view, texts, places).view() for view in views]
    return {"views": encoded, "texts": list(texts)}


class _Encoder:
    """Writes one view. `places` has the tab and index of every item, for the links between tabs."""

    def __init__(self, view: View, texts: _Texts, places: dict[tuple[View, str], tuple[int, int]]) -> None:
        self._view, self._texts, self._places = view, texts, places
        self._index = {item.key: index for index, item in enumerate(view.sketch.items)}

    def view(self) -> _Object:
        view, texts, index = self._view, self._texts, self._index
        items = [
            [
                *(texts[text] for text in (item.title, item.path, item.shape, item.status or "")),
                int(item.is_end),
                item.flops,
                item.saved_bytes,
                [texts[text] for fact in view.facts[item.key].items() if fact[1] for text in fact],
                [self._places[link] for link in view.links[item.key]],
            ]
            for item in view.sketch.items
        ]
        root = fold(view.sketch.items, _STRETCH, None, lambda _: False)
        return {
            "title": view.title,
            "note": view.note,
            "items": items,
            "edges": [[index[a], index[b], texts[kind]] for (a, b), kind in view.sketch.edges.items()],
            "parts": self._parts(root),
            "colouring": self._colouring(),
        }

    def _colouring(self) -> _Object | None:
        if self._view.colouring is None:
            return None
        title, numbers, unit, adds_up = self._view.colouring
        # JSON has no NaN and no infinity, but JavaScript's `Number` reads these texts.
        odd = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
        known = [(self._index[key], float(number)) for key, number in numbers.items() if key in self._index]
        return {"title": title, "unit": unit, "addsUp": adds_up, "numbers": [(i, odd.get(str(n), n)) for i, n in known]}

    def _parts(self, unit: Unit) -> list[int | _Object]:
        """An item is its index, and a group is a dict. Unlike a picture, the page has every round of a repeat."""
        parts = [self._part(part) for each in unit.rounds or [unit.parts] for part in each]
        while len(parts) > _MAX_PARTS:
            size = min(_STRETCH, math.ceil(math.sqrt(len(parts))))
            cuts = [parts[i : i + size] for i in range(0, len(parts), size)]
            parts = [{"kind": "stretch", "parts": cut} if len(cut) > 1 else cut[0] for cut in cuts]
        return parts

    def _part(self, unit: Unit) -> int | _Object:
        if unit.kind == "item":
            return self._index[unit.items[0].key]
        group: _Object = {"kind": unit.kind, "parts": self._parts(unit)}
        if unit.kind == "module":
            sites = (self._view.module_sites.get(scope) for scope in unit.items[0].scopes if scope.path == unit.path)
            group.update(title=unit.name, path=unit.path, site=next(sites, None) or "")
        elif unit.kind == "repeat":
            names = list(dict.fromkeys(part.name or part.items[0].title for part in unit.parts))
            listed = ", ".join(names[:3]) + (f", {ELLIPSIS}" if len(names) > 3 else "")
            group["title"] = f"{listed if len(names) == 1 else f'({listed})'} {TIMES}{len(unit.rounds)}"
        return group
