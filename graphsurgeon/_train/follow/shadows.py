"""*Shadows* are hidden values of the placeholders. Whatever computing them does can be undone."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext

from torch import Tensor

from graphsurgeon._base.backup import Backup
from graphsurgeon._base.randomness import take_back
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._train.follow.paths import DeferredOp, play


class Shadows(Backup):
    """The values of a stretch so far, by slot, and what its inputs held before those were computed."""

    def __init__(self, inputs: dict[int, Tensor]) -> None:
        super().__init__()
        self.values = inputs

    def play(self, ops: Sequence[DeferredOp], kept: Collection[int]) -> None:
        for root in {root for op in ops for root in op.writes if root < 0}:
            self.save(self.values[root])
        with Undrawn() if any([op.draws for op in ops]) else nullcontext():
            play(ops, self.values, kept)


class Undrawn(Audit):
    """For a block whose random draws are taken back."""

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        take_back(self.draws)
