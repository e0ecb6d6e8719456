"""Decides, from bytes alone, which matrix products are put off."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import user_line, warn_fallback
from graphsurgeon._base.tables import scaled
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._train.memory.heads.kernels import LazyCall, is_ordinary, may_put_off, new_lazy
from graphsurgeon._train.memory.heads.lazy import Lazy, making
from graphsurgeon._train.memory.heads.nodes import PlainOperand, RowNode, upstream
from graphsurgeon._train.memory.heads.piecewise import Head
from graphsurgeon._train.memory.heads.sources import ReadTensor

_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default
_LEAST_WIDTH, _LEAST_GROWTH = 1024, 4  # A head is wider than this, and than so many times its input.
_COPIES = 3  # The backward of a softmax holds its result and two gradients, whatever is dropped.
_SMALL_SHARE = 128  # A result with so many times fewer elements than the budget has bytes may be whole.
_LEAST_ROWS = 128  # Up to here larger pieces are faster, however narrow the input.


class Heads:
    """The wide products of one checkpointed function."""

    def __init__(self, budget_for: Callable[[int], float]) -> None:
        self._budget_for = budget_for
        self._saved_per_row: dict[tuple[int, int], float] = {}  # By the weight's shape: what the call saves before it.
        self._needed: dict[tuple[int, int], int] = {}  # Likewise: from how many rows on no plan met the budget.
        self._most_rows = 0  # If a plan has fixed that.
        self.begin()

    def begin(self) -> Self:
        """Before a call that is surveyed."""
        self.plain_bytes = 0  # An estimate of the peak that the whole results would set.
        self._started: dict[Head, str] = {}
        self._widths: set[tuple[int, int]] = set()  # The shapes of the weights whose products were put off.
        self._passed: dict[tuple[int, int], int] = {}
        return self

    def _need(self, rows: int, depth: int, width: int, itemsize: int) -> tuple[int, float] | None:
        """The plain peak and the budget, if a product of these sizes has to be put off."""
        if width < _LEAST_WIDTH or width <= _LEAST_GROWTH * depth or rows < 2:
            return None
        least = _COPIES * rows * width * max(4, itemsize)  # Losses are computed in float32.
        plain = least + int(rows * self._saved_per_row.get((depth, width), 0))
        budget = self._budget_for(plain)
        if least > budget or rows >= self._needed.get((depth, width), rows + 1):
            return plain, budget
        if 4 * least > budget:
            self._passed[depth, width] = rows
        return None

    def would_start(self, rows: Tensor, depth: int, width: int) -> bool:
        return self._need(rows.numel() // max(1, depth), depth, width, rows.itemsize) is not None

    def start(self, facts: Facts, args: Any, kwargs: dict[str, Any], saved_bytes: int | None) -> Lazy | None:
        """A survey knows `saved_bytes`, which the call has saved for backward so far."""
        if facts.op not in _PRODUCTS or not all(map(is_ordinary, args)) or args[-1].shape[-1:] < (_LEAST_WIDTH,):
            return None
        *bias, left, right = args
        batch = (1,) if facts.name == "bmm" else ()  # As `einsum` has it.
        if any([t.ndim < 2 or t.shape[:-2] != batch for t in (left, right)]) or not left.is_floating_point():
            return None
        (rows, depth), width = left.shape[-2:], right.shape[-1]
        if depth != right.shape[-2] or any([each.shape != (width,) for each in bias]):
            return None
        if len({(each.dtype, each.device) for each in args}) > 1:
            return None
        if getattr(making, "is_whole", False) or _torch.running_node() is not None or not may_put_off():
            return None
        if saved_bytes is not None:
            self._saved_per_row[depth, width] = saved_bytes / max(1, rows)
        if (need := self._need(rows, depth, width, left.itemsize)) is None:
            return None
        plain, budget = need
        small = max(min(int(budget) // _SMALL_SHARE, rows * width // 8), rows)
        head = Head(
            budget, rows * self._saved_per_row.get((depth, width), 0), self._most_rows or max(_LEAST_ROWS, depth), small
        )
        if saved_bytes is not None:
            self.plain_bytes = max(self.plain_bytes, plain)
            self._widths.add((depth, width))
            self._started[head] = f"{scaled(rows * width * left.itemsize, 'B')} at {user_line()}"
        inputs = [
            *[PlainOperand(ReadTensor(each)) for each in bias],
            PlainOperand(ReadTensor(left), (*batch, rows)),
            PlainOperand(ReadTensor(right)),
        ]
        node = RowNode(functools.partial(LazyCall(facts, args, kwargs).run, 0), inputs, rows, width, left.dtype)
        node.is_product = not (kwargs or batch)
        return new_lazy(node, (*batch, rows, width), head, left.device)

    def widen(self) -> bool:
        """After a survey that found no plan. Whether it left a wide product whole, which will now be put off."""
        self._needed.update(self._passed)
        if self._passed:
            warn_fallback(
                "gs.checkpoint found that the budget needs a wide layer to run in pieces, so this call runs your "
                "function a second time. Buffers and random state are put back first."
            )
        return bool(self._passed)

    def as_surveyed(self) -> "Heads | None":
        """For the calls of other sizes, which follow the survey's plan: the same products, in pieces no larger."""
        if not self._widths:
            return None
        twin = copy.copy(self)
        twin._needed, twin._passed = dict.fromkeys(self._widths, 0), {}
        twin._most_rows = max([head.rows for head in self._started])
        return twin

    def describe_in(self, report: Any) -> None:
        rows = max([head.rows for head in self._started], default=0)
        how = f"{rows} rows at a time" if rows else "only as it is read"
        places = dict.fromkeys(self._started.values())
        report.heads = [f"computes a result of {what}, and what follows from it, {how}" for what in places]
        report.changed += report.heads


def rehearsed(results: list[Tensor]) -> list[Tensor]:
    """The tensors at which backward will start. For a lazy one, those are what it comes from."""
    found = []
    for tensor in results:
        if type(tensor) is not Lazy or tensor.memory.node is None:
            found.append(tensor)
        elif tensor.requires_grad:
            given = [each for node in upstream(tensor.memory.node, set()) for each in node.inputs]
            found += [each.source.tensor for each in given if type(each) is PlainOperand and each.source.is_tracked]
    return found


def is_head(name: str, args: Any) -> bool:
    """Whether a checkpointed call is running, and would put off this torch function's product."""
    if name not in ("linear", "matmul") or len(args) < 2 or args[1].ndim != 2 or not _torch.count_dispatch_modes():
        return False
    depth, width = reversed(args[1].shape) if name == "linear" else args[1].shape
    found = [getattr(mode, "heads", None) for mode in _torch.mode_stacks()[1]]
    return any([heads is not None and heads.would_start(args[0], depth, width) for heads in found])
