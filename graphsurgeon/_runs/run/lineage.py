"""The changes and watches that a run hands on to its reruns."""

from dataclasses import dataclass, field, replace

from graphsurgeon._graphs.autograd.timeline import Timeline
from graphsurgeon._graphs.tape.changes import Change, Changes, Parsed, with_added
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Tape
from graphsurgeon._runs.replay.stale import Watch
from graphsurgeon._runs.run.full_call import FirstCall


@dataclass(eq=False)
class Lineage:
    """What a run takes over from its parent, whichever way it was made."""

    call: FirstCall
    keep: Site | None
    changes: Changes = field(default_factory=dict)
    watches: tuple[tuple[Watch, Sites], ...] = ()
    change_watches: dict[Change, Watch] = field(default_factory=dict)
    timelines: tuple[Timeline, ...] = ()


def descend(lineage: Lineage, new: Parsed, tape: Tape, sites: Sites) -> Lineage:
    changes = lineage.changes
    for target, change, _ in new:
        changes = with_added(changes, tape.place(target.node), change)
    for target, change, spreads in new:
        place = target.node.place
        if spreads and place is not None and place.role not in ("arguments", "result") and sites.is_last_call(place):
            changes = with_added(changes, place._replace(call=None), change.further or change)
    watches = {
        change: lineage.change_watches.get(change) or Watch(change.named_tensors())
        for chain in changes.values()
        for change in chain
        if change.tensors
    }
    return replace(lineage, changes=changes, change_watches=watches)
