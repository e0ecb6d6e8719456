"""Put a folded sketch into a picture: its nodes, boxes, colours and edges."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from graphsurgeon._base.tables import percent, scaled
from graphsurgeon._show.pictures.colours import Scale, tint
from graphsurgeon._show.pictures.grouping import Unit, visible
from graphsurgeon._show.pictures.picture import Picture, heading, label, text
from graphsurgeon._show.pictures.sketch import ELLIPSIS, TIMES, Item, Sketch, abridged, stem

# Tints of the Okabe-Ito palette, which colour-blind readers can tell apart. Borders differ too, for print.
_ORANGE = {"fillcolor": "#F5B971", "color": "#9A4A00"}
_BLUE = {"fillcolor": "#9AD2F2", "color": "#00517F", "style": "rounded,filled,dashed"}
_YELLOW = {"fillcolor": "#F0E442", "color": "#5C5500", "penwidth": "2"}
_GREY = {"fillcolor": "#E4E4E4", "color": "#8A8A8A"}
STYLES = {
    "changed": _YELLOW,
    "computed": _ORANGE,
    "spliced": _BLUE,
    "reused": _GREY,
    "skipped": {"fillcolor": "white", "color": "#8A8A8A", "style": "rounded,filled,dotted"},
    "removed": {**_ORANGE, "style": "rounded,filled,dotted"},
    "partly merged": _BLUE,
    "changed mode": _YELLOW,
    "added": _YELLOW,
    "computed once": _BLUE,
    "shim": _YELLOW,
}
_EDGES = {
    "rewired": {"color": "#0072B2", "fontcolor": "#0072B2", "penwidth": "2", "label": " rewired"},
    "unused": {"style": "dotted", "label": " no gradient"},
    "loop": {"style": "dashed", "constraint": "false", "color": "#999999"},
}
_TITLE = {"shape": "plaintext", "style": "", "fontsize": "9", "margin": "0", "width": "0", "class": "title"}
_BOX_FILLS = ("#F7F7F7", "#EDF1F5")
_HEAT = (0x8C, 0xD4, 0xC0)
_ROOMY = 14  # Up to this many nodes, each takes two lines.


class Layout:
    """Adds one folded sketch to a picture: a node for each closed unit, and a box for each open one."""

    def __init__(self, sketch: Sketch, root: Unit, scale: Scale | None) -> None:
        self._sketch, self._root, self._scale = sketch, root, scale
        self.has_loops = False
        self._flops = root.flops
        self._is_roomy = sum(1 for _ in visible(root)) <= _ROOMY
        self._node_of: dict[str, str] = {}  # By item: the node that stands for it.
        self._order: dict[str, int] = {}
        self._single_ops: set[str] = set()

    def add_to(self, picture: Picture) -> None:
        self._add_parts(picture, [self._root], 0, "")
        edges: dict[tuple[str, str], str] = {}
        for (a, b), kind in self._sketch.edges.items():
            tail, head = self._node_of[a], self._node_of[b]
            if tail != head:
                edges.setdefault((tail, head), kind or ("loop" if self._order[head] < self._order[tail] else ""))
            elif tail in self._single_ops:  # One round of a repeat feeds the next.
                edges[tail, head] = "loop"
        for (tail, head), kind in edges.items():
            picture.edge(tail, head, **_EDGES.get(kind, {}))
        self.has_loops = "loop" in edges.values()

    def _add_parts(self, picture: Picture, twins: Sequence[Unit], level: int, inside: str) -> None:
        """`twins` are the rounds' counterparts, which are drawn as one. Paths are shown from the box `inside` on."""
        for parts in _counterparts(twins):
            if parts[0].is_open:
                self._add_box(picture, parts, level, inside)
            else:
                self._add_node(picture, parts, inside)

    def _add_box(self, picture: Picture, twins: Sequence[Unit], level: int, inside: str) -> None:
        unit = twins[0]
        if unit.kind == "stretch":
            return self._add_parts(picture, twins, level, inside)
        title, path = self._heading(twins)
        if unit.kind == "repeat" and len(unit.parts) == 1 and unit.parts[0].is_open:
            twins = [parts[0] for twin in twins for parts in twin.rounds]
        elif unit.kind == "repeat":
            title = f"{TIMES}{len(unit.rounds)}"
            path = ""
        share = self._share([item for twin in twins for item in twin.items])
        name = f"{unit.kind}_{level}_{self._name(unit.items[0])}"
        with picture.subgraph(name=f"cluster_{name}") as box:
            box.attr(
                label="",
                style="rounded,filled,dashed" if unit.kind == "repeat" else "rounded,filled",
                color="#555555" if unit.kind == "repeat" else "#BBBBBB",
                fillcolor=_BOX_FILLS[level % 2],
                margin="6",
                tooltip=text(path or title),
            )
            # Edges run through a cluster's own label, and around a node.
            box.node(f"title-{name}", heading(title, [_within(path, inside), share]), **_TITLE)
            self._add_parts(box, twins, level + 1, path or inside)
            box.edge(f"title-{name}", self._node_of[unit.items[0].key], style="invis", minlen="0")
        return None

    def _add_node(self, picture: Picture, twins: Sequence[Unit], inside: str) -> None:
        unit, items = twins[0], [item for twin in twins for item in twin.items]
        first, name = unit.items[0], self._name(unit.items[0])
        self._node_of.update(dict.fromkeys((item.key for item in items), name))
        self._order[name] = len(self._order)
        title, path = self._heading(twins)
        is_item = unit.kind == "item"
        self._single_ops.update([name] if is_item else [])
        notes = first.notes if is_item else []
        if len(items) > 1 and (saved := sum(item.saved_bytes for item in items)):
            notes = [*notes, f"saves {scaled(saved, 'B')} in all"]
        lines = [first.tooltip] if is_item else [f"{len(unit.items)} ops", first.tooltip, unit.items[-1].tooltip]
        style, shape = self._style(items), "" if unit.kind == "stretch" else unit.items[-1].shape
        picture.node(
            name,
            label(title, [_within(path, inside), shape, self._share(items)], notes, inline=not self._is_roomy),
            tooltip=text(" ".join([path, *lines[:2]]).strip() + "".join(f" {ELLIPSIS} {line}" for line in lines[2:])),
            shape="box",
            **({"peripheries": "0", "fillcolor": "#DDEBE4"} if is_item and first.is_end and not style else {}),
            **({"penwidth": "1.6"} if not is_item and "penwidth" not in style else {}),
            **style,
        )

    @staticmethod
    def _name(item: Item) -> str:
        """DOT takes a colon for a port, and drops some backslashes."""
        return "".join(
            char if char.isascii() and (char.isalnum() or char == "_") else f"-{ord(char)}-" for char in item.key
        )

    def _heading(self, twins: Sequence[Unit]) -> tuple[str, str]:
        unit = twins[0]
        if unit.kind == "item":
            return unit.items[0].title, _span(unit.items[0].path, twins[-1].items[0].path)
        if unit.kind == "module":
            return unit.name, _span(unit.path, twins[-1].path)
        if unit.kind == "repeat" and len(unit.parts) == 1:
            title, path = self._heading([unit.parts[0], twins[-1].rounds[-1][0]])
            return f"{title} {TIMES}{len(unit.rounds)}", path
        parts = unit.parts
        if unit.kind == "stretch":
            parts = sorted(parts, key=_cost, reverse=True)
        titles = list(dict.fromkeys(part.name or stem(part.items[0].title) for part in parts))
        listed = abridged(titles, 3)
        if unit.kind == "repeat":
            return f"({listed}) {TIMES}{len(unit.rounds)}", ""
        return listed, f"{len(unit.items)} ops"

    def _share(self, items: list[Item]) -> str:
        if self._scale is not None:
            measure = self._scale.measure
            return (
                "" if (number := measure.of(items)) is None else "= " * (not measure.adds_up) + measure.spelled(number)
            )
        flops = sum(item.flops for item in items)
        return f"{percent(flops / self._flops)} FLOPs" if flops else ""

    def _style(self, items: list[Item]) -> dict[str, str]:
        if self._scale is not None:
            return (
                {} if (number := self._scale.measure.of(items)) is None else {"fillcolor": self._scale.colour(number)}
            )
        statuses = Counter(item.status for item in items)
        if set(statuses) == {None}:
            share = sum(item.flops for item in items) / (self._flops or 1)
            return {"fillcolor": tint(_HEAT, 0.15 + 0.7 * share**0.5)} if share else {}
        if len(statuses) == 1:
            return STYLES[str(items[0].status)]
        # Each status gets a stripe that is wide enough to see, however few its ops.
        widths = {status: max(count / len(items), 0.1) for status, count in statuses.items()}
        stripes = [
            f"{STYLES[s]['fillcolor'] if s else 'white'};{w / sum(widths.values()) - 1e-4:.4f}"
            for s, w in widths.items()
        ]
        return {"style": "striped", "fillcolor": ":".join(stripes)}


def _cost(unit: Unit) -> tuple[float, bool, int]:
    """A stretch is named for its dearest ops: by the picture's numbers if it has any."""
    return sum(abs(item.number or 0) for item in unit.items), unit.items[0].is_costly, unit.flops


def _counterparts(twins: Sequence[Unit]) -> Iterator[tuple[Unit, ...]]:
    return zip(*(parts for twin in twins for parts in twin.rounds or [twin.parts]), strict=True)


def nodes_of(twins: Sequence[Unit]) -> Iterator[list[Item]]:
    """The items that each node stands for."""
    for parts in _counterparts(twins):
        yield from nodes_of(parts) if parts[0].is_open else [[item for part in parts for item in part.items]]


def _within(path: str, box: str) -> str:
    if path != box and re.fullmatch(r"\d+(\N{EN DASH}\d+)?", path):  # A bare number would pass for a size.
        return f"layer {path}"
    rest = "" if path == box else path.removeprefix(box + ".")
    return f"{box.rpartition('.')[2]}.{rest}" if rest != path and rest[:1].isdigit() else rest


def _span(first: str, last: str) -> str:
    """`h.0.attn` and `h.5.attn` give `h.0-5.attn`."""
    a, b = first.split("."), last.split(".")
    if len(a) != len(b):
        return f"{first} {ELLIPSIS} {last}"
    return ".".join(x if x == y else f"{x}\N{EN DASH}{y}" for x, y in zip(a, b, strict=True))
