"""Masks over inputs, as heat maps."""

import functools
import itertools
import math
import textwrap

import numpy as np
from numpy.typing import NDArray

from graphsurgeon._ask.dependence.queries import Elements, spelled
from graphsurgeon._show.pictures.picture import Picture, cell, label, patch, table

_MAX_CELLS, _SIDE = 112, 336  # Along one side, and its length in points.
_MAX_TICKS, _DIGIT, _LINE = 12, 6, 14  # The last two are the room for a tick's text, in points.
_LIGHT, _DARK, _EMPTY = np.array([198, 219, 239]), np.array([8, 81, 156]), "#F0F0F0"
_corner = functools.partial(cell, align="LEFT", valign="TOP")


def heat_maps(masks: dict[str, Elements]) -> Picture:
    picture = Picture()
    for number, (name, mask) in enumerate(masks.items()):
        shares, sizes, axes = _plane(mask.cpu().numpy())
        box = mask.box
        facts = [str(tuple(mask.shape)), f"{int(mask.sum()):,} marked", "" if box is None else f"box {spelled(box)}"]
        with picture.subgraph(name=f"cluster_{number}") as panel:
            panel.attr(
                label=label(name, facts, [axes, *textwrap.wrap(mask.description, 70)]), labelloc="b", color="white"
            )
            panel.node(f"map{number}", _grid(shares, sizes), shape="plain", style="")
    return picture


def _plane(mask: NDArray[np.bool_]) -> tuple[NDArray[np.float64], list[int], str]:
    """The share of marked elements over the last two dimensions, among the slices that have any."""
    dims = [dim for dim, size in enumerate(mask.shape) if size > 1][-2:]
    sizes = [1, 1, *(mask.shape[dim] for dim in dims)][-2:]
    planes = mask.reshape(-1, *sizes) if mask.size else np.zeros((1, 1, 1), bool)
    shares = planes.sum(0) / max(1, planes.any((1, 2)).sum())
    for axis, size in enumerate(shares.shape):
        starts = np.arange(0, size, math.ceil(size / _MAX_CELLS))
        shares = np.add.reduceat(shares, starts, axis) / np.expand_dims(np.diff(starts, append=size), 1 - axis)
    words = [f"dimension {dim} {way}" for dim, way in zip(dims, ("down", "across")[2 - len(dims) :], strict=True)]
    return shares, sizes, ", ".join(words) or "one element"


def _colour(share: float) -> str:
    return "#{:02X}{:02X}{:02X}".format(*(_LIGHT + (_DARK - _LIGHT) * share).astype(int)) if share else _EMPTY


def _grid(shares: NDArray[np.float64], sizes: list[int]) -> str:
    size = min(24, max(3, _SIDE // max(shares.shape)))
    height, gap = max(size, 24 // len(shares)), int(size >= 8)
    # Without gaps, equal neighbours among the rows and columns become one.
    starts = [np.arange(len(side)) if gap else _changes(side) for side in (shares, shares.T)]
    rows, columns = (list(itertools.pairwise([*first, n])) for first, n in zip(starts, shares.shape, strict=True))
    body = [[patch((r - x) * size, (b - y) * height, _colour(shares[y, x])) for x, r in columns] for y, b in rows]
    down, across = _axis(sizes[0], height + gap, is_down=True), _axis(sizes[1], size + gap, is_down=False)
    return f"<{table([[cell(), _corner(across)], [_corner(down), _corner(table(body, spacing=gap))]])}>"


def _axis(count: int, pitch: int, is_down: bool) -> str:
    """Ticks at round indices, each at the edge where its element starts. `pitch` is the length of one cell."""
    per_cell = max(1, math.ceil(count / _MAX_CELLS))
    unit, length = pitch / per_cell, pitch * max(1, math.ceil(count / per_cell))
    breadth = _DIGIT * len(str(count)) + 4
    least = _LINE if is_down else breadth
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if step * unit >= max(least, length / _MAX_TICKS))
    ticks = [index for index in range(0, max(1, count), step) if not index or length - index * unit >= least]
    cells = []
    for index, (start, end) in zip(ticks, itertools.pairwise([*(round(i * unit) for i in ticks), length]), strict=True):
        width, height, side = (breadth, end - start, "T") if is_down else (end - start, _LINE, "L")
        text = f'<FONT POINT-SIZE="8">{index}</FONT>'
        cells.append(_corner(text, fixedsize="TRUE", width=width, height=height, border=1, sides=side, color="#888888"))
    return table([[each] for each in cells] if is_down else [cells])


def _changes(rows: NDArray[np.float64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(1)])
