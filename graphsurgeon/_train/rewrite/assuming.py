"""The engine of a rewrite that takes `assume_equal`: it notes the sites in each call, and makes claims of them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphsurgeon._base.backup import Backup
from graphsurgeon._base.errors import GraphSurgeonError, require_tolerances, user_line
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.extractor import Extraction, Finder
from graphsurgeon._edit.edits.rules import Rule, vocabulary_of
from graphsurgeon._graphs.tape.grammar import Site, short
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._graphs.tape.tape import Place
from graphsurgeon._train.follow.endings import Ending
from graphsurgeon._train.follow.following import Following
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.claims import Claim, FalseClaim, Tolerance, claims_among
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.runtime.follower import Follower
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import Call
from graphsurgeon._train.rewrite.undone import find_places


class Assuming(Follower):
    """A claim is used, and checked, where both of its values are in one stretch."""

    stored: tuple[str, ...] = ("_assumed", "_tolerance")

    def __init__(self, fn: Callable[..., Tree], assume_equal: Site, tolerance: Tolerance) -> None:
        require_tolerances(self.name, *tolerance)
        super().__init__(fn)
        self._assumed = list(assume_equal) if isinstance(assume_equal, (list, tuple, set)) else [assume_equal]
        self._tolerance = tolerance

    def _start(self) -> None:
        super()._start()
        self._extraction: Extraction | None = None
        self._places: dict[Rule, Place] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if not self._assumed:
            return super().__call__(args, kwargs)
        if self._extraction is None:
            words = vocabulary_of(self.fn, Call(self.fn, args, kwargs).names, kwargs)
            extraction = Extraction(self._assumed, words, self.fn, "assume anything of")
            find_places(extraction.wanted, self._places, self.fn, (args, kwargs))
            self._extraction = extraction
        random = RandomState()
        try:
            return super().__call__(args, kwargs)
        except FalseClaim:
            random.restore()
            raise

    def followed(self, call: Call) -> Tree:
        if self._extraction is None:
            return super().followed(call)

        def note(tensor: Tensor, name: str) -> str:
            following.note(_noted, tensor, name)
            return name

        following, call.finder = local.following, Finder(self._extraction, self._places, note)
        return call.finder.call(self.fn, call.args, call.kwargs)

    def conclude(self, call: Call, following: Following) -> None:
        super().conclude(call, following)
        for site, found in zip(self._assumed, call.finder.chosen(), strict=True) if call.finder else ():
            if len(found) < 2 or len({len(each.tensors) for each in found.values()}) > 1:
                raise GraphSurgeonError(
                    f"`assume_equal` needs a site that occurs several times with one structure, and `{short(site)}` "
                    "does not. To equate different sites, put them in a list of their own: `assume_equal=[[a, b]]`."
                )

    def claims_of(self, flow: Flow, call: Call) -> list[Claim]:
        marks = {node.place.owner: node for node in flow.tape.nodes if node.place and node.place.role == "mark"}
        claims = []
        for found in call.finder.chosen(is_whole=False) if call.finder else ():
            here = [(label, each.tensors) for label, each in found.items() if marks.keys() >= set(each.tensors)]
            for names in zip(*[each for _, each in here], strict=False):
                targets = [Target(marks[name], (), label) for name, (label, _) in zip(names, here, strict=True)]
                claims += claims_among(targets, self._tolerance, flow.tape.precision)
        return claims

    def run(self, program: Program, stretch: Stretch, ending: Ending, **options: Any) -> list[Tensor] | None:
        """A false claim leaves the buffers as they were."""
        if not (self._assumed and stretch.written):
            return super().run(program, stretch, ending, **options)
        backup = Backup()
        for key in stretch.written:
            backup.save(stretch.inputs[-1 - stretch.storages[key]])
        try:
            return super().run(program, stretch, ending, **options)
        except FalseClaim:
            backup.restore()
            raise


def _noted(tensor: Tensor, name: str) -> Tensor:
    """In a recording it is a mark."""
    if local.recorder is None or local.recorder.builder.serves_reruns:
        return tensor
    boundaries = local.recorder.boundaries
    return boundaries.cross(tensor, Place("mark", name), boundaries.undo, user_line())
