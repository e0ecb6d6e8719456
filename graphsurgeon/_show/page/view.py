"""One tab of a page: a graph, what is known of each node, and the answer that it opens on."""

from __future__ import annotations

import linecache
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from graphsurgeon._show.pictures.colours import Measure, costs
from graphsurgeon._show.pictures.sketch import Enclosure, Sketch


@dataclass
class Opening:
    """What stands above the graph. Each row leads to an item, and the first one's is selected at the start."""

    sentences: list[str] = field(default_factory=list)
    headings: tuple[str, ...] = ()
    rows: list[tuple[str, list[str]]] = field(default_factory=list)
    focus: str | None = None  # Selected instead.


@dataclass(eq=False)
class View:
    """One tab. Its dicts are by the keys of the sketch's items."""

    title: str
    sketch: Sketch
    facts: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    links: dict[str, list[tuple[View, str]]] = field(default_factory=lambda: defaultdict(list))  # The chief one first.
    flags: dict[str, str] = field(default_factory=dict)  # "first NaN", "NaN", "first infinite" or "infinite".
    module_sites: dict[Enclosure, str] = field(default_factory=dict)
    measures: list[Measure] = field(default_factory=list)
    given: Measure | None = None  # The one among them that is by `color_by`.
    opening: Opening = field(default_factory=Opening)
    note: str = ""

    def add_measure(self, title: str, unit: str, numbers: dict[str, int]) -> None:
        if any(numbers.values()):
            self.measures.append(costs(title, unit, numbers))


def code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()


def dtype_text(dtype: torch.dtype | list[torch.dtype | None] | None) -> str:
    dtypes = dtype if isinstance(dtype, list) else [dtype]
    return ", ".join(dict.fromkeys(str(each).removeprefix("torch.") for each in dtypes if each is not None))


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
