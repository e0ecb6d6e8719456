"""The sites of a tape, each spelt so that every function takes it."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, Source
from graphsurgeon._base.tables import Table, Tabular
from graphsurgeon._graphs.tape.grammar import InputOf, Op, Site, short
from graphsurgeon._graphs.tape.sites import Sites, Target, arguments_of
from graphsurgeon._graphs.tape.tape import Meta, Node

_MAX_ROWS = 40


class SiteRow(NamedTuple):
    """One tensor that can be named."""

    site: Site
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    source: Source


def spelt(site: Site) -> str:
    """As one would type it, less the quotes around a plain name."""
    if isinstance(site, Op):
        within = "" if site.within is None else f", within={site.within!r}"
        return f"gs.op({site.name!r}{within}, call={site.call})"
    return f"gs.{site}" if isinstance(site, InputOf) else short(site)


class SiteTable(Tabular, list[SiteRow]):
    """What `run.sites` gives: a list of rows, which prints as a table."""

    def _tables(self) -> list[Table]:
        rows = [
            [
                spelt(row.site),
                "x".join(map(str, row.shape or ())),
                str(row.dtype).removeprefix("torch."),
                str(row.source),
            ]
            for row in self[:_MAX_ROWS]
        ]
        more = f"{len(self) - len(rows)} more are in the list. A pattern narrows it." if len(self) > len(rows) else ""
        return [Table("Sites", ("Site", "Shape", "Dtype", "Line"), rows, more)]


class Listing:
    """Spells the targets of one tape."""

    def __init__(self, sites: Sites) -> None:
        self._sites, self._tape = sites, sites.tape
        self._calls = Counter((node.place.role, node.place.owner) for node in sites.tape.nodes if node.place)

    @cached_property
    def _ops(self) -> dict[int, Op]:
        counts: Counter[Any] = Counter()
        found = {}
        for node in (self._tape.nodes[index] for index in self._tape.node_names):
            if node.outputs:
                name, path = node.name.rstrip("_"), node.module is not None and self._tape.names.path(node.module)
                is_own = path and path != "output" and self._calls["output", node.module] == 1
                found[node.index] = Op(name, path, counts[name, path]) if is_own else Op(name, None, counts[name])
                counts.update([name, (name, path)])
        return found

    def site_of(self, node: Node) -> Op | None:
        """That of an op. One that gives no tensor has none."""
        return self._ops.get(node.index)

    def _name(self, node: Node) -> str:
        role, owner, call = self._tape.place(node)
        name = owner if role == "mark" else self._tape.names.path(owner)
        return f"{name}#{call}" if name and self._calls[role, owner] > 1 else name

    def spell(self, target: Target) -> Site | None:
        node, role = target.node, target.node.place and target.node.place.role
        if role is None:
            return target.label if target.path else self._ops[node.index]
        if role == "input":
            arguments = arguments_of(node, self._tape.place(node).owner)
            position, name = next((i, name) for i, name, path in arguments if path == target.path[:2])
            return InputOf(self._name(node), name if position is None else position)
        if role == "result" or self._means(target):
            return target.label
        if role == "arguments":  # Its name is a module's or a mark's too.
            return next((i for i, _, path in self._sites.arguments if path == target.path), None)
        return None if target.path or role == "mark" else self._tape.place(node).owner

    def _means(self, target: Target) -> bool:
        if target.node.place is not None and target.node.place.call:  # Looking each call up would be quadratic.
            return not target.label.startswith("output#")
        try:
            return self._sites.one(target.label).node is target.node
        except GraphSurgeonError:
            return False

    def everything(self) -> Iterator[Target]:
        """Without an op whose result is its module's, which has the plainer name."""
        tape = self._tape
        yield from (Target(tape.arguments, path, name) for _, name, path in self._sites.arguments)
        returned = {
            (n.place.owner, s)
            for n in tape.nodes
            if n.place and n.place.role == "output" and self._name(n)
            for s in n.inputs
        }
        for node in tape.nodes[1:-1]:
            if node.index in self._ops and not all((node.module, slot) in returned for slot in node.outputs):
                yield Target(node, (), f"%{tape.node_names[node.index]}")
            elif node.place is not None and node.place.role in ("output", "mark") and (name := self._name(node)):
                yield Target(node, (), name)
        yield Target.output_of(tape)

    def tensors(self, pattern: Site | None = None) -> Iterator[tuple[Site, Target]]:
        """The site and the target of each tensor in what matches."""
        for whole in self.everything() if pattern is None else self._sites.all(pattern):
            for target in _leaves(whole):
                if (site := self.spell(target)) is not None:
                    yield site, target

    def table(self, pattern: Site | None, metas: list[Meta]) -> SiteTable:
        found = ((site, metas[target.slots[0]], target.node) for site, target in self.tensors(pattern))
        return SiteTable(SiteRow(s, m.shape and tuple(m.shape), m.dtype, node.source) for s, m, node in found)


def _leaves(target: Target) -> Iterator[Target]:
    template = target.template
    if type(template) is tree.Ref:
        yield target
    for i, key in enumerate(template.keys if type(template) is tree.Box else ()):
        yield from _leaves(Target(target.node, (*target.path, i), target.label + tree.spell(key)))
