"""Which slots share memory that some node writes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


class Access(Protocol):
    """The slots that a node reads and writes, as `Node` has them."""

    index: int
    inputs: Sequence[int]
    writes: Sequence[int]
    hidden_writes: Sequence[int]


@dataclass(eq=False)
class AliasGroup:
    """A written storage. Its slots show its last state; an earlier one needs its creator, views and writers again."""

    slots: list[int] = field(default_factory=list)
    writers: list[int] = field(default_factory=list)
    externals: list[int] = field(default_factory=list)


class Aliases:
    """The written storages of a tape, found by slot in `group_of` and by writing node in `written_by`."""

    def __init__(self, nodes: Sequence[Access], storages: list[int], producers: list[int]) -> None:
        # Running statistics that nothing else looks at cannot affect a result, so writes to them order nothing.
        self.unread = {storages[slot] for node in nodes for slot in node.hidden_writes}
        if self.unread:
            for node in nodes:
                self.unread.difference_update(storages[s] for s in node.inputs if s not in node.hidden_writes)

        groups: dict[int, AliasGroup] = defaultdict(AliasGroup)
        self.written_by: dict[int, list[AliasGroup]] = {}
        for node in nodes:
            if node.writes and (written := {storages[slot] for slot in node.writes} - self.unread):
                self.written_by[node.index] = [groups[storage] for storage in written]
                for storage in written:
                    groups[storage].writers.append(node.index)

        self.group_of: dict[int, AliasGroup] = {}
        for slot, storage in enumerate(storages if groups else ()):
            if storage in groups:
                group = self.group_of[slot] = groups[storage]
                group.slots.append(slot)
                if producers[slot] < 0:
                    group.externals.append(slot)

    def overwritten(self, slot: int, index: int) -> bool:
        """Whether `slot` is written after node `index`."""
        group = self.group_of.get(slot)
        return group is not None and group.writers[-1] > index
