"""`compare`: align the sites of two runs, and say how far apart their values are."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base.equality import default_tolerance, differs
from graphsurgeon._base.errors import GraphSurgeonError, Source, require_tolerances
from graphsurgeon._base.tables import Table, Tabular
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.listing import Listing, spelt
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._runs.run.run import Run, require_run

_MAX_ROWS = 12


class Difference(NamedTuple):
    """One site of both runs."""

    site: Site
    error: float  # The norm of the difference over the larger of the two norms. Infinite if they cannot be compared.
    largest: float  # The largest difference of two elements.
    differs: bool
    source: Source
    note: str = ""


class Comparison(Tabular, Mapping[Site, float]):
    """What `gs.compare` gives. It maps each aligned site of the first run to its relative error, and prints as a table.

    Attributes:
        rows: For each such site, in order: `.site`, `.error`, `.largest`, `.differs` and `.source`.
        first: The first row that differs, or None.
        unmatched: The sites that only the first run has, and those that only the other has.
    """

    _legend = "relative error"

    def __init__(self, rows: list[Difference], unmatched: tuple[list[Site], list[Site]]) -> None:
        self.rows, self.unmatched = rows, unmatched
        self.first = next((row for row in rows if row.differs), None)
        self._errors = {row.site: row.error for row in rows}

    def __getitem__(self, site: Site) -> float:
        return self._errors[site]

    def __iter__(self) -> Iterator[Site]:
        return iter(self._errors)

    def __len__(self) -> int:
        return len(self._errors)

    def _tables(self) -> list[Table]:
        alone = sum(map(len, self.unmatched))
        differing = [row for row in self.rows if row.differs]
        caption = f"{len(differing)} of {len(self.rows)} sites differ." + f" In one run only: {alone}." * bool(alone)
        if self.first is None:
            return [Table(f"The runs agree at all {len(self.rows)} sites that both have.", (), [])]
        spaced = {round(i * (len(differing) - 1) / (_MAX_ROWS - 1)) for i in range(_MAX_ROWS)}
        rows = [
            [spelt(row.site), str(row.source), row.note or f"{row.error:.1e}", "" if row.note else f"{row.largest:.1e}"]
            for row in map(differing.__getitem__, sorted(spaced))
        ]
        title = f"The runs first differ at {spelt(self.first.site)}"
        return [Table(title, ("Site", "Line", ">Relative error", ">Largest"), rows, caption)]


def compare(run: Run, other: Run, *, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Where two runs first differ, and how the error grows. Sites are aligned by module path, op and count.

    Args:
        run: From `gs.trace` or `rerun`.
        other: Another, as of the same model in another mode or dtype, or of an edited one.
        rtol: A site differs if an element is further than `atol + rtol * abs(value)` from its value in `run`. The
            default suits the finer of the two dtypes.
        atol: The default follows the size of the values.

    Example:
        >>> net, x = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout()), torch.ones(9)
        >>> gs.compare(gs.trace(net.train(), x), gs.trace(net.eval(), x)).first.site
        '1'
    """
    require_tolerances("gs.compare", rtol, atol)
    ours, theirs = _keyed(run), _keyed(other)
    rows = [
        _difference(site, target, run[target].detach(), other[theirs[key][1]].detach(), rtol, atol)
        for key, (site, target) in ours.items()
        if key in theirs
    ]
    if not rows:
        raise GraphSurgeonError("gs.compare finds no site that both runs have. Trace both in the same way.")
    sides = ((ours, theirs), (theirs, ours))
    first, second = ([site for key, (site, _) in own.items() if key not in others] for own, others in sides)
    return Comparison(rows, (first, second))


def _keyed(run: Run) -> dict[Hashable, tuple[Site, Target]]:
    """Ops are counted within their module, so that an edit elsewhere does not shift them."""
    _, sites = require_run("gs.compare", run, is_computed_with=False)
    counts: Counter[Hashable] = Counter()
    found: dict[Hashable, tuple[Site, Target]] = {}
    for site, target in Listing(sites).tensors():
        node = target.node
        path = "" if node.module is None else sites.tape.names.path(node.module)
        key = (target.label,) if node.place is not None else (path, node.name.rstrip("_"), target.path)
        counts[key] += 1
        found[key, counts[key]] = site, target
    return found


def _difference(site: Site, target: Target, a: Tensor, b: Tensor, rtol: float | None, atol: float | None) -> Difference:
    source = target.node.source
    a, b = (t.to_padded_tensor(0) if t.is_nested else t.dequantize() if t.is_quantized else t for t in (a, b))
    if a.shape != b.shape:
        return Difference(site, math.inf, math.inf, True, source, f"shapes {list(a.shape)} and {list(b.shape)}")
    a, b = (t.to_dense().cpu() for t in (a, b))
    finer = min((t.dtype for t in (a, b) if default_tolerance(t.dtype)), key=default_tolerance, default=None)
    ours, theirs = (t.to(torch.complex128 if a.is_complex() or b.is_complex() else torch.float64) for t in (a, b))
    is_wrong = differs(b, a, rtol, atol) if finer is None else differs(theirs, ours, rtol, atol, finer)
    # An equal mask must not drown the rest.
    masked = (ours == theirs) & (ours.abs() > 1e30) | (ours.isnan() & theirs.isnan())
    ours, theirs = ours.masked_fill(masked, 0), theirs.masked_fill(masked, 0)
    if not (gaps := (ours - theirs).abs()).isfinite().all():
        return Difference(site, math.inf, math.inf, True, source, "not finite in one run")
    error = float(gaps.norm() / torch.maximum(ours.norm(), theirs.norm()).clamp_min(1e-300))
    return Difference(site, error, float(gaps.max()) if gaps.numel() else 0.0, bool(is_wrong), source)
