"""`Run.sweep`: many changes, computed together in chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.progress import progress_bar
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.changes import Parsed
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._runs.rows.evaluator import NewValues
from graphsurgeon._runs.rows.known_rows import KnownRows
from graphsurgeon._runs.rows.partly import Partly, as_values, new_tensors
from graphsurgeon._runs.run.outcome import Outcome
from graphsurgeon._runs.run.rerun import parse_changes, rerun

_MEMORY_ON_CPU, _MEMORY_ON_ACCELERATORS = 2**28, 2**31


class Sweep(list[Any]):
    """What `run.sweep` gives: a list with one result for each change.

    Attributes:
        flops: The FLOPs spent in matrix products, convolutions and attention.
        flops_saved: What a full call for each change would have spent beyond that.
        reruns: The places of the changes that could not be batched, and had a rerun of their own.
    """

    def __init__(self) -> None:
        self.flops = self.flops_saved = 0
        self.reruns: list[int] = []

    def __reduce__(self) -> Any:
        return list, (list(self),)  # Saved files must not name this private class.


@contextmanager
def _at(place: int, what: str = "Change") -> Iterator[None]:
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        kind = "" if isinstance(error, GraphSurgeonError) else f"{type(error).__name__}: "
        raise GraphSurgeonError(f"{what} {place} of the sweep failed: {kind}{error}") from error


class Sweeper:
    """Carries out one sweep. It gathers changes into chunks that are computed in rows, and reruns the others."""

    def __init__(
        self, parent: Outcome, of: Site, metric: Callable[[Tree], Any] | None, limit: int | None, differentiable: bool
    ) -> None:
        self._parent, self._metric, self._differentiable = parent, metric, differentiable
        self._held, self._of = parent.held, parent.sites.one(of)
        parent.check_kept([self._of], "read")
        self._readers: dict[tuple[int, tree.Path], Partly] = {}
        is_cpu = all(meta.device.type == "cpu" for meta in self._held.metas)
        self._limit = limit or (_MEMORY_ON_CPU if is_cpu else _MEMORY_ON_ACCELERATORS)
        self._results = Sweep()
        self._chunk: list[tuple[int, Parsed, NewValues]] = []
        self._bytes = 0
        self._partly: Partly | None = None
        self._known: KnownRows | None = None

    def sweep(self, changes: Iterable[Mapping[Any, Tree]], progress: bool | None) -> Sweep:
        results, random = self._results, RandomState()
        with suppress(Inexact):
            self._partly = None if self._differentiable else Partly(self._held, keeps_all=False, of=self._of)
        try:
            with progress_bar(
                "Sweeping", len(changes) if isinstance(changes, Sized) else None, progress
            ) as self._advance:
                for place, change in enumerate(changes):
                    results.append(None)
                    self._add(place, change)
                self._flush()
        except BaseException:
            random.restore()
            raise
        report = self._parent.report
        results.flops_saved = len(results) * (report.flops + report.flops_saved) - results.flops
        return results

    def _add(self, place: int, change: Mapping[Any, Tree]) -> None:
        with _at(place):
            parsed, variant = parse_changes(self._parent, change, warns=self._of.node is self._held.tape.result), None
            if self._partly is not None:
                with suppress(Inexact):
                    later = [each for each in parsed if each.target.node.index > self._of.node.index]
                    values = [each for each in parsed if each.target.node.index <= self._of.node.index]
                    values = as_values(values, self._held.tape, self._parent.read, self._read_after)
                    parsed = values + later  # On another branch, those may come before the site.
                    for _, each, _ in parsed:
                        each.keep_apart()
                        if each.further is not None:
                            each.further.ahead = None
                    variant = self._partly.variant(new_tensors(self._held, values))
        if variant is None or self._partly is None:
            self._rerun(place, parsed)
            return
        with self._partly.computing():
            size = self._partly.evaluator(variant).bytes_for_each + sum(new.nbytes for new in variant.values())
        if self._bytes + size > self._limit:
            self._flush()
        self._chunk.append((place, parsed, variant))
        self._bytes += size

    def _read_after(self, target: Target, earlier: Parsed) -> Tree:
        """Not left for the chunk: by then a generator has moved on, and with it the variables that a function reads."""
        key = target.node.index, target.path
        if key not in self._readers:
            self._readers[key] = Partly(self._held, keeps_all=False, of=target)
        partly = self._readers[key]
        variant = partly.variant(new_tensors(self._held, earlier))
        with partly.computing():
            variants = partly.run([variant])
            self._results.flops += round(variants.flops)
            if variants.failed:
                raise Inexact("an earlier change needs a rerun")
            return target.build(partly.leaves(variants, 0))

    def _flush(self) -> None:
        chunk, self._chunk, self._bytes, partly = self._chunk, [], 0, self._partly
        if not chunk or partly is None:
            return
        self._parent.check_fresh()
        with partly.computing():
            variants = partly.run([variant for _, _, variant in chunk])
        self._results.flops += round(variants.flops)
        for number, (place, parsed, variant) in enumerate(chunk):
            if number in variants.failed:
                if self._known is None and partly.evaluator(variant).is_routed:
                    self._known = KnownRows(partly.lowered.graph)
                self._rerun(place, parsed, self._known)
                continue
            with partly.computing():
                leaves = partly.leaves(variants, number)
            self._finish(place, self._of.build(leaves))

    def _rerun(self, place: int, parsed: Parsed, known: KnownRows | None = None) -> None:
        with _at(place), known or nullcontext():
            value, flops = self._value_after(parsed)
        if known is not None:
            flops, known.saved = flops - known.saved, 0
        self._results.flops += flops
        self._results.reruns = sorted([*self._results.reruns, place])
        self._finish(place, value if self._differentiable else tree.map_tensors(lambda t: t.detach(), value))

    def _value_after(self, parsed: Parsed) -> tuple[Tree, int]:
        """The value at the site, and the FLOPs that it took."""
        is_output = self._of.node is self._held.tape.result and not self._of.path
        child = rerun(self._parent, parsed, partial=False, until=None if is_output else self._of)
        if is_output or child.report.fallback is None:
            return child.output, child.report.flops
        tape, place = child.held.tape, self._held.tape.place(self._of.node)
        for node in tape.nodes:
            if (node.place or node.is_op_site) and tape.place(node) == place:
                return child.read(self._of._replace(node=node)), child.report.flops
        raise GraphSurgeonError(f"it takes a branch without `{self._of.label}`. Read a site that every branch has.")

    def _finish(self, place: int, output: Tree) -> None:
        with _at(place, "The metric of change"):
            self._results[place] = output if self._metric is None else self._metric(output)
        self._advance(1)
