"""A run with a NaN opens on the op that made it."""

import os

from graphsurgeon._show.page.values import PageValues
from graphsurgeon._show.page.view import View

_NOUNS = {"NaN": "NaN", "infinite": "infinity"}


def _kind(summary: str) -> str | None:
    return next((kind for kind in _NOUNS if kind in summary), None)


def _place(facts: dict[str, str]) -> str:
    module, source = facts.get("Module"), facts.get("Source")
    return (f" in {module}" if module else "") + (f" at {os.path.basename(source)}" if source else "")


def open_on_nonfinite(view: View, values: PageValues) -> None:
    """An infinity that does not reach the output, as in a mask, is marked but is not the answer."""
    items = [item for item in view.sketch.items if "empty" not in item.title]
    view.flags = {item.key: kind for item in items if (kind := _kind(view.facts[item.key].get("Values", "")))}
    kind, sources = view.flags.get("output", "NaN"), view.sketch.sources()

    def leading_to(keys: set[str], flag: str) -> set[str]:
        for item in reversed(items):
            if item.key in keys:
                keys.update(key for key in sources[item.key] if view.flags.get(key) == flag)
        return keys

    reaching = leading_to({"output"} & view.flags.keys(), kind)
    first = next((i for i in items if view.flags.get(i.key) == kind and (i.key in reaching or not reaching)), None)
    if first is None:
        return
    place, noun = _place(view.facts[first.key]), _NOUNS[kind]
    if first.is_end:
        sentences = [f"The first {noun} comes in with {first.title}."]
    elif weight := values.bad_weights.get(first.key):
        sentences = [f"The first {noun} comes from {weight}, which {first.title}{place} reads."]
    else:
        sentences = [f"The first {noun} is made by {first.title}{place}."]
    infinite = leading_to({first.key}, "infinite") - {first.key} if kind == "NaN" else set()
    if origin := next((item for item in items if item.key in infinite), None):
        sentences.append(f"It reads an infinity, which begins at {origin.title}{_place(view.facts[origin.key])}.")
    sentences.append(f"The {noun} {'reaches' if reaching else 'does not reach'} the output.")
    view.flags[first.key] = f"first {kind}"
    view.opening.sentences[:0] = sentences
    view.opening.focus = first.key
