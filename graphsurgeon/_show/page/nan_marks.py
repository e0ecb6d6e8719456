"""A run with a NaN opens on the op that made it."""

import os
from collections import defaultdict

from graphsurgeon._show.page.values import PageValues
from graphsurgeon._show.page.view import View

_NOUNS = {"NaN": "NaN", "infinite": "infinity"}


def _kind(summary: str) -> str | None:
    return next((kind for kind in _NOUNS if kind in summary), None)


def open_on_nonfinite(view: View, values: PageValues) -> None:
    """An infinity that does not reach the output, as in a mask, is marked but is not the answer."""
    items = [item for item in view.sketch.items if "empty" not in item.title]
    view.flags = {item.key: kind for item in items if (kind := _kind(view.facts[item.key].get("Values", "")))}
    kind = view.flags.get("output", "NaN")
    sources = defaultdict(list)
    for a, b in view.sketch.edges:
        sources[b].append(a)
    reaching = {"output"} & view.flags.keys()
    for item in reversed(items):
        if item.key in reaching:
            reaching.update(key for key in sources[item.key] if view.flags.get(key) == kind)
    first = next((i for i in items if view.flags.get(i.key) == kind and (i.key in reaching or not reaching)), None)
    if first is None:
        return
    facts, noun = view.facts[first.key], _NOUNS[kind]
    place = f" in {facts['Module']}" * bool(facts.get("Module"))
    place += f" at {os.path.basename(facts['Source'])}" if facts.get("Source") else ""
    if first.is_end:
        sentences = [f"The first {noun} comes in with {first.title}."]
    elif weight := values.bad_weights.get(first.key):
        sentences = [f"The first {noun} comes from {weight}, which {first.title}{place} reads."]
    else:
        sentences = [f"The first {noun} is made by {first.title}{place}."]
    if kind == "NaN" and any(view.flags.get(key) == "infinite" for key in sources[first.key]):
        sentences.append("One of its inputs is infinite.")
    sentences.append("It reaches the output." if reaching else "It does not reach the output.")
    view.flags[first.key] = f"first {kind}"
    view.opening.sentences[:0] = sentences
    view.opening.focus = first.key
