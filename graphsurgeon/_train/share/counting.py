"""The FLOPs of the work that is not shared, for the report."""

from typing import Any

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import cost_of
from graphsurgeon._graphs.kernels.facts import FACTS, decomposed, decomposes
from graphsurgeon._train.share.share_report import RowTally


def counted(tally: RowTally, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
    """The commonest functions are counted by their shapes, since a dispatch mode costs more than a small layer does."""
    if name not in ("linear", "addmm", "scaled_dot_product_attention") or len(args) < 3 - (name == "linear"):
        with _Counter(tally):
            return func(*args, **kwargs)
    result = func(*args, **kwargs)
    if result.is_nested:
        return result
    if name == "scaled_dot_product_attention":
        tally.add(2 * (args[0].numel() + result.numel()) * args[1].shape[-2], None)
    else:
        tally.add(2 * result.numel() * args[1].shape[-1], None)
    return result


class _Counter(_torch.KernelMode):
    def __init__(self, tally: RowTally) -> None:
        self._tally = tally

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        facts, kwargs = FACTS.of(op), kwargs or {}
        if facts.composite and decomposes(facts, args):
            return decomposed(self, op, args, kwargs)
        result = facts.call(*args, **kwargs)
        if facts.costly:
            self._tally.add(cost_of(op, args, kwargs, result), None)
        return result
