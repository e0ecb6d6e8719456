"""`color_by`: a number for each node of a picture, and the colour that stands for it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.tables import scaled
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._graphs.autograd.live_graph import autograd_graph
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._graphs.tape.grammar import Site, short
from graphsurgeon._runs.run.run import Run, require_run
from graphsurgeon._show.measure.op_costs import inspect_ops, output_bytes, time_ops
from graphsurgeon._show.pictures.before_after import before_and_after
from graphsurgeon._show.pictures.sketch import Drawable, Item, maker, run_sketch
from graphsurgeon._train.rewrite.runtime.module import Rewritten

# A mapping's keys are sites. Its type cannot say so, since a `dict[str, float]` would then not be one.
ColorBy: TypeAlias = Mapping[Any, float | Tensor] | str

_TIMINGS = 3
# Light enough at the far end for black text.
_POSITIVE, _NEGATIVE, _NOT_FINITE = (0xF0, 0x7F, 0x2E), (0x4F, 0xA3, 0xDC), "#D98FC0"
_DECADES = 1000  # Numbers that span more than this factor get a logarithmic scale.


class Measure(NamedTuple):
    """Numbers by `Item.key`, which for a run is the name of the fx node."""

    title: str
    numbers: dict[str, float]
    unit: str = ""
    adds_up: bool = True  # Costs do. The user's own numbers do not, and may be negative, infinite or NaN.

    def of(self, items: Iterable[Item]) -> float | None:
        """The number of a node that stands for all of these: their sum, or else the largest."""
        numbers = [self.numbers[item.key] for item in items if item.key in self.numbers]
        return (sum if self.adds_up else largest)(numbers) if numbers else None

    def spelled(self, number: float) -> str:
        return scaled(number, self.unit) if self.adds_up else f"{number:.3g}"


def costs(title: str, unit: str, numbers: Mapping[str, float]) -> Measure:
    return Measure(title, {key: number for key, number in numbers.items() if number}, unit)


def measure(thing: Drawable, color_by: ColorBy) -> Measure:
    """A site's number goes to the op that made its value."""
    if not (isinstance(color_by, Mapping) or (isinstance(color_by, str) and color_by in ("time", "memory", "flops"))):
        raise GraphSurgeonError(
            f'`color_by` takes a dict from sites to numbers, "time", "memory" or "flops", and got {short(color_by)}.'
        )
    if isinstance(thing, Run) and isinstance(color_by, Mapping):
        return Measure(str(getattr(color_by, "_legend", "value")), _by_site(thing, color_by), adds_up=False)
    if isinstance(thing, Run) and color_by != "flops":
        return _by_running(thing, str(color_by))
    if not isinstance(thing, (Run, Graph, Rewritten)):
        if color_by == "memory":
            return costs("saved for backward", "B", dict(autograd_graph(thing).nodes(data="saved_bytes")))
    elif isinstance(thing, Rewritten) and thing.gs_report._account is not None:
        raise GraphSurgeonError("A compiled step is drawn by line, with the FLOPs of each. Leave `color_by` out.")
    elif color_by == "flops":
        sketches = before_and_after(thing).values() if isinstance(thing, Rewritten) else [run_sketch(thing)]
        return costs("FLOPs", "FLOP", {item.key: item.flops for sketch in sketches for item in sketch.items})
    what = "sites" if isinstance(color_by, Mapping) else f'"{color_by}"'
    raise GraphSurgeonError(
        f"Only a run can be coloured by {what}. Write gs.draw(gs.trace(model, example), color_by=...)."
    )


def _by_running(run: Run, what: str) -> Measure:
    held, _ = require_run("gs.draw", run)
    names, nodes = held.tape.node_names, held.tape.nodes
    try:
        with outside_any_trace("calls gs.draw"):
            found = time_ops(held, _TIMINGS) if what == "time" else inspect_ops(held).saved_bytes
    except Inexact as reason:
        raise GraphSurgeonError(f'Cannot measure the {what} of each op: {reason}. Use color_by="flops".') from None
    numbers = {name: found.get(index, 0) for index, name in names.items()}
    if what == "time":
        return costs("time", "s", numbers)
    if any(numbers.values()):
        return costs("saved for backward", "B", numbers)
    return costs("size of results", "B", {name: output_bytes(held, nodes[index]) for index, name in names.items()})


def _by_site(run: Run, numbers: Mapping[Site, float | Tensor]) -> dict[str, float]:
    held, sites = require_run("gs.draw", run, is_computed_with=False)
    builder, found = run.graph._builder(), dict[str, float]()
    ops = {f"%{name}" for name in held.tape.node_names.values()}
    for site, given in numbers.items():
        number = _number(site, given)
        if isinstance(site, str) and site in ops:  # Finding one searches the tape, and a mapping may name them all.
            found[site[1:]] = largest([found.get(site[1:], 0.0), number])
            continue
        for target in sites.all(site):
            own = held.tape.node_names.get(target.node.index)
            for name in [own] if own else [maker(builder._slot(slot)).name for slot in target.slots]:
                found[name] = largest([found.get(name, 0.0), number])
    return found


def _number(site: Site, given: float | Tensor) -> float:
    try:
        return float(given.detach() if isinstance(given, Tensor) else given)
    except (TypeError, ValueError, RuntimeError):
        raise GraphSurgeonError(
            f"`color_by` needs one number for `{short(site)}`, and got a {type(given).__name__}. Reduce it, as with "
            ".norm()."
        ) from None


def largest(numbers: Iterable[float]) -> float:
    """By magnitude. A NaN beats them all, so that folding never hides one."""
    return max(numbers, key=lambda number: (math.isnan(number), abs(number)))


def tint(colour: tuple[int, int, int], strength: float) -> str:
    """From white at 0 to the colour itself at 1."""
    return "#" + "".join(f"{round(255 + (channel - 255) * strength):02X}" for channel in colour)


class Scale:
    """Colours for the numbers that a picture shows: white at zero, orange above it and blue below."""

    def __init__(self, measure: Measure, nodes: Iterable[list[Item]]) -> None:
        self.measure, self._numbers = measure, [number for number in map(measure.of, nodes) if number is not None]
        sizes = [abs(number) for number in self._numbers if number and math.isfinite(number)] or [0.0]
        self._low, self._high = min(sizes), max(sizes)
        self.is_logarithmic = not measure.adds_up and self._high > _DECADES * self._low

    def colour(self, number: float) -> str:
        if not math.isfinite(number):
            return _NOT_FINITE
        strength = abs(number) / self._high if number else 0.0
        if number and self.is_logarithmic:
            low, high = math.log(self._low), math.log(self._high)
            strength = 0.1 + 0.9 * (math.log(abs(number)) - low) / (high - low)
        return tint(_POSITIVE if number > 0 else _NEGATIVE, strength)

    def legend(self) -> dict[str, str]:
        """The colours of some numbers, in order."""
        if self.is_logarithmic:
            sizes = [self._low ** (1 - step / 3) * self._high ** (step / 3) for step in range(4)]
        else:
            sizes = [self._high / 2, self._high]
        finite = [number for number in self._numbers if math.isfinite(number)]
        signs = {math.copysign(1, number) for number in finite if number}
        stops = sorted([0.0, *(sign * size for sign in signs for size in sizes)])
        stops += [number for number in self._numbers if not math.isfinite(number)]
        return {self.measure.spelled(stop): self.colour(stop) for stop in stops}
