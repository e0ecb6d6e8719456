"""What a rewrite makes of one stretch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from graphsurgeon._graphs.kernels.sizes.symbols import Values
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport


@dataclass(eq=False)
class Program:
    """`run` takes the stretch's inputs, and gives the tensors that are held, or None. Without it the ops run."""

    run: Callable[..., list[Tensor] | None] | None
    report: RewriteReport
    saves: float = float("inf")  # Seconds.
    holds: Callable[[list[Tensor]], bool] | None = None  # Whether it still serves for these inputs.
    calls: int = 0
    # A program for many sizes takes the values of the stretch's symbols too, as `sizes=`.
    admits: Callable[[Values], bool] | None = None
    priced_at: Values = ()

    def saves_at(self, sizes: Values | None) -> float:
        growths = [now / then for now, then in zip(sizes or (), self.priced_at, strict=False) if then > 0]
        return self.saves * max([1, *growths])
