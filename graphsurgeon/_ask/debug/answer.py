"""An answer that points at one op of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphsurgeon._base.errors import Source
from graphsurgeon._base.tables import Table, Tabular
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.listing import Listing, spelt
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Node

Reading = float | tuple[float, float]  # A tensor's value at one element, or else its least and greatest.


@dataclass(repr=False)
class Answer(Tabular):
    """What `gs.find_nonfinite` and `gs.why_no_grad` give. It is false if nothing is wrong, and prints as a table."""

    kind: str | None  # One word, such as "nan", "inf", "detach" or "zero".
    reason: str
    op: str | None = None
    site: Site | None = None
    source: Source | None = None
    phase: str | None = None  # "forward", "inner gradient" or "backward".
    inputs: list[Reading] = field(default_factory=list)  # Of each input, at a bad element.
    labels: list[str] = field(default_factory=list)  # The names of those inputs that are weights or buffers.
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def at(
        cls,
        sites: Sites,
        node: Node,
        kind: str,
        reason: str,
        phase: str | None = None,
        inputs: Sequence[Reading] = (),
        notes: dict[str, str] | None = None,
    ) -> Answer:
        labels = [sites.tape.labels.get(slot, "").rpartition(".")[2] for slot in node.inputs]
        site = Listing(sites).site_of(node)
        return cls(kind, reason, node.name, site, node.source, phase, list(inputs), labels, notes or {})

    def __bool__(self) -> bool:
        return self.kind is not None

    def _tables(self) -> list[Table]:
        values = [f"{v[0]:.4g} to {v[1]:.4g}" if isinstance(v, tuple) else f"{v:.4g}" for v in self.inputs]
        inputs = [f"{label} {value}".strip() for label, value in zip(self.labels, values, strict=False)]
        facts = {"Line": self.source, "Site": self.site and spelt(self.site), "Inputs": ", ".join(inputs), **self.notes}
        return [Table(self.reason, (), [[name, str(value)] for name, value in facts.items() if value])]
