"""An answer that points at one op of a run."""

from dataclasses import dataclass, field
from typing import Any

from graphsurgeon._base.tables import Table, Tabular
from graphsurgeon._errors import Source
from graphsurgeon._tape.listing import Listing, spelt
from graphsurgeon._tape.sites import Sites
from graphsurgeon._tape.tape import Node


@dataclass(repr=False)
class Answer(Tabular):
    """What `gs.find_nonfinite` and `gs.why_no_grad` give. It is false if nothing is wrong, and prints as a table."""

    kind: str | None  # One word, such as "nan", "inf", "detach" or "zero".
    reason: str
    op: str | None = None
    site: Any = None
    source: Source | None = None
    phase: str | None = None  # "forward", "inner gradient" or "backward".
    inputs: list[Any] = field(default_factory=list)  # At a bad element: each input's value, or its least and greatest.
    labels: list[str] = field(default_factory=list)  # The names of those inputs that are weights or buffers.
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, sites: Sites, node: Node, kind: str, reason: str, **more: Any) -> "Answer":
        labels = [sites.tape.labels.get(slot, "").rpartition(".")[2] for slot in node.inputs]
        return cls(kind, reason, node.name, Listing(sites).site_of(node), node.source, labels=labels, **more)

    def __bool__(self) -> bool:
        return self.kind is not None

    def _tables(self) -> list[Table]:
        values = [f"{v[0]:.4g} to {v[1]:.4g}" if isinstance(v, tuple) else f"{v:.4g}" for v in self.inputs]
        inputs = [f"{label} {value}".strip() for label, value in zip(self.labels, values, strict=False)]
        facts = {"Line": self.source, "Site": self.site and spelt(self.site), "Inputs": ", ".join(inputs), **self.notes}
        return [Table(self.reason, (), [[name, str(value)] for name, value in facts.items() if value])]
