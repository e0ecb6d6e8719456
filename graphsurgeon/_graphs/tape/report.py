"""What a run computed, and what it took from its parent."""

from collections.abc import Sequence
from functools import cached_property

from graphsurgeon._base.savings import Report, Total
from graphsurgeon._graphs.kernels.cost import Cost, count_flops
from graphsurgeon._graphs.tape.tape import Tape

REUSED, SPLICED, COMPUTED, SKIPPED = "reused", "spliced", "computed", "skipped"


class RunReport(Report):
    """The work behind a run. Nodes are named as in `run.graph.fx`."""

    def __init__(
        self,
        tape: Tape,
        statuses: dict[int, str],
        default: str,
        spent: Sequence[Cost],
        costs: dict[int, Sequence[Cost]],
        fallback: str | None = None,
    ) -> None:
        self._tape, self._statuses, self._default, self._spent, self._costs = tape, statuses, default, spent, costs
        self.fallback = fallback

    def _status(self, index: int) -> str:
        return self._statuses.get(index, self._default)

    def _node_flops(self, index: int) -> int:
        return count_flops(self._costs.get(index, self._tape.nodes[index].costs))

    def _unseen_flops(self) -> int:
        return count_flops(cost for stretch in self._tape.unseen for cost in stretch.costs)

    def _names(self, status: str) -> list[str]:
        return [name for index, name in self._tape.node_names.items() if self._status(index) == status]

    @property
    def computed(self) -> list[str]:
        """The nodes whose kernels ran."""
        return self._names(COMPUTED)

    @property
    def reused(self) -> list[str]:
        """The nodes whose recorded value and autograd history served as they were."""
        return self._names(REUSED)

    @property
    def spliced(self) -> list[str]:
        """The nodes whose recorded value served under a new autograd history."""
        return self._names(SPLICED)

    @cached_property
    def flops(self) -> int:
        """The FLOPs spent in matrix products, convolutions, attention, recurrent kernels and Fourier transforms."""
        return count_flops(self._spent) + self._unseen_flops()

    @cached_property
    def flops_saved(self) -> int:
        """The FLOPs that a full call would have spent beyond `flops`."""
        return sum(map(self._node_flops, self._tape.node_names)) + self._unseen_flops() - self.flops

    def _title(self) -> str:
        return f"A run: {len(self.computed)} ops computed, {len(self.spliced)} spliced, {len(self.reused)} reused"

    def _totals(self) -> list[Total]:
        return [Total("FLOPs", self.flops + self.flops_saved, self.flops)]
