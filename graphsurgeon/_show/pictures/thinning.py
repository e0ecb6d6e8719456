"""Make room in a large autograd graph: leave out its views, and find blocks where no module is known."""

import itertools
from collections import Counter
from dataclasses import replace

from graphsurgeon._show.pictures.sketch import Enclosure, Item, Sketch, only_rearranges, stem

_MIN_BLOCK = 3


def height(sketch: Sketch) -> int:
    """How many items the longest path has."""
    parents, depths = sketch.sources(), dict[str, int]()
    for item in sketch.items:
        depths[item.key] = 1 + max((depths.get(parent, 0) for parent in parents[item.key]), default=0)
    return max(depths.values(), default=0)


def without_views(sketch: Sketch) -> Sketch:
    """The op before a dropped view takes its shape, so that a layer still shows the shape that it returns."""
    parents, users = sketch.sources(), Counter(a for a, _ in sketch.edges)
    kept: dict[str, Item] = {}
    origins: dict[str, str] = {}
    for item in sketch.items:
        sources = parents[item.key]
        is_view = only_rearranges(item.title) and not (item.is_end or item.notes)
        if not (is_view and len(sources) == 1 and sources[0] in origins and not sketch.edges[sources[0], item.key]):
            kept[item.key], origins[item.key] = item, item.key
            continue
        origin = origins[item.key] = origins[sources[0]]
        if origin == sources[0] and users[origin] == 1 and item.scopes and kept[origin].scopes == item.scopes:
            kept[origin] = replace(kept[origin], shape=item.shape)
    edges = {(origins[a], b): kind for (a, b), kind in sketch.edges.items() if b in kept}
    return Sketch(list(kept.values()), edges)


def with_blocks(sketch: Sketch) -> Sketch:
    """A block lies between two ops that no edge passes by, as a residual block does."""
    inner = [item for item in sketch.items if not item.is_end]
    places = {item.key: place for place, item in enumerate(inner)}
    reach = list(range(len(inner)))
    for a, b in sketch.edges:
        if a in places and b in places:
            reach[places[a]] = max(reach[places[a]], places[b])
    passed = itertools.accumulate([0, *reach[:-1]], max)
    cuts = [place for place, furthest in enumerate(passed) if furthest <= place]
    scoped = {}
    for start, end in itertools.pairwise(cuts):
        members = inner[start + 1 : end + 1]
        costly = Counter(stem(item.title) for item in members if item.is_costly)
        if costly and _MIN_BLOCK <= len(members) <= len(inner) // 2:
            name = ", ".join(f"{count} {op}" for op, count in costly.most_common(2))
            paths = [item.path.split(".") for item in members if item.path]
            shared = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
            scope = Enclosure(start, ".".join(words[0] for words in shared), f"block with {name}")
            scoped.update({item.key: replace(item, scopes=(scope,)) for item in members})
    return Sketch([scoped.get(item.key, item) for item in sketch.items], sketch.edges)
