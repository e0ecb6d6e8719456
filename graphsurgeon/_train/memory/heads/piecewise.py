"""Computes a small result of wide rows in pieces, as one autograd node."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import without_saved_hooks
from graphsurgeon._base.modes import without_autocast
from graphsurgeon._train.memory.heads.nodes import (
    Part,
    PlainOperand,
    RowNode,
    RowPart,
    computed,
    is_all_of,
    parted,
    shown,
    upstream,
)
from graphsurgeon._train.memory.heads.sources import unplanned

_FILL = 0.95  # Of what is free, the share that a piece may take.


@dataclass(eq=False)
class Head:
    """What all that comes from one wide product has in common."""

    budget: float
    saved: float  # The bytes that the call would save before it. Pieces leave room for them, up to half.
    most_rows: int  # Larger pieces would be no faster.
    small: int  # A result with no more elements than this is computed as soon as a torch function gives it.
    rows: int = 0  # In the latest piece.
    is_ahead: bool = False  # Whether some loss has computed its gradients in forward. They are as large as the weight.


@dataclass(eq=False)
class _Job:
    rows: RowPart
    step: int
    workspace: int
    is_summed: bool
    is_ahead: bool
    device: torch.device

    def pieces(self) -> Iterator[Any]:
        count = self.rows.index.size
        return iter(np.array_split(np.arange(count), -(-count // self.step)))


def precise_for(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize >= 4 else torch.float32


@contextlib.contextmanager
def _as_written() -> Iterator[None]:
    """The kernels have their casts already. Unless `create_graph` is on, what a piece saves does not outlive it."""
    with _torch.no_function_modes(), without_autocast(), contextlib.ExitStack() as stack:
        if not torch.is_grad_enabled():
            stack.enter_context(unplanned())
            stack.enter_context(without_saved_hooks())
        yield


class _Pass:
    """One loop over the pieces, which adds up their gradients."""

    def __init__(self, job: _Job, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self._job, self._is_recorded = job, torch.is_grad_enabled()
        self.totals = {i: torch.zeros_like(t, dtype=precise_for(t.dtype)) for i, t in enumerate(tensors) if wanted[i]}
        self._reached: set[int] = set()
        with _as_written():
            # One tensor may come from another, as with tied weights. A twin gets only what reaches it directly.
            self._twins = [
                tensor.view_as(tensor) if self._is_recorded and each else tensor.detach().requires_grad_(each)
                for tensor, each in zip(tensors, wanted, strict=True)
            ]

    @torch.enable_grad()
    def piece(self, chosen: Any) -> Tensor:
        data = computed(self._job.rows, chosen, self._twins, {}, self._run)
        return data.sum(dtype=precise_for(data.dtype)) if self._job.is_summed else data.reshape(len(chosen), -1)

    def _run(self, node: RowNode, operands: list[Tensor]) -> Tensor:
        if node.run_once is not None and not self._is_recorded:
            return node.run_once(operands)
        i = node.inputs[-1].source if node.is_product and not self._is_recorded else None
        if i not in self.totals or self.totals[i].dtype is not node.dtype:
            return node.run(operands)
        *others, weight = operands
        left = others[-1].detach()

        def add(grad: Tensor) -> None:
            self.totals[i].addmm_(left.t(), grad)
            self._reached.add(i)

        return _Tap.apply(node.run([*others, weight.detach()]), weight, add)

    def add_gradients(self, piece: Tensor, seed: Tensor | None) -> None:
        if piece.requires_grad:
            totals, twins = self.totals, [self._twins[i] for i in self.totals]
            found = torch.autograd.grad(piece, twins, seed, create_graph=self._is_recorded, allow_unused=True)
            for i, grad in zip(totals, found, strict=True):
                if grad is not None:
                    totals[i] = totals[i] + grad if self._is_recorded else totals[i].add_(grad)
                    self._reached.add(i)

    def gradients(self) -> dict[int, Tensor]:
        return {i: total for i, total in self.totals.items() if i in self._reached}


class _Tap(torch.autograd.Function):
    """A piece's share of a weight's gradient is as large as the weight, so `add` puts it straight into the total."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor, add: Callable[[Tensor], None]) -> Tensor:
        ctx.add = add
        return product

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.add(grad)
        return grad, None, None


class InPieces(torch.autograd.Function):
    """Backward computes each piece again. The gradients of a sum need only scaling, so forward may compute them."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> Tensor:
        rows, loop = job.rows, _Pass(job, tensors, [job.is_ahead and each for each in ctx.needs_input_grad[1:]])
        shape, dtype = (*rows.index.shape, *rows.tail.shape), rows.node.dtype
        shape, dtype = ((), precise_for(dtype)) if job.is_summed else (shape, dtype)
        result = torch.zeros(shape, dtype=dtype, device=job.device)
        torch.empty(job.workspace, dtype=torch.uint8, device=job.device)  # The plan sees this in place of the pieces.
        with _as_written():
            for chosen in job.pieces():
                loop.add_gradients(piece := loop.piece(chosen), None)
                if job.is_summed:
                    result += piece
                else:
                    result.view(rows.index.size, -1)[chosen[0] : chosen[-1] + 1] = piece
                del piece  # It may be a view of wide rows.
        ahead = loop.gradients()
        ctx.job, ctx.reached, ctx.is_rehearsed = job, list(ahead), True
        ctx.save_for_backward(*tensors, *ahead.values())
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        job, wanted, saved = ctx.job, ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors = saved[: len(wanted)]
        if job.is_ahead and not torch.is_grad_enabled():
            totals = {i: total * seed for i, total in zip(ctx.reached, saved[len(wanted) :], strict=True)}
        else:
            loop = _Pass(job, tensors, wanted)
            with _as_written():
                seeds = seed if job.is_summed else seed.reshape(job.rows.index.size, -1)
                for chosen in job.pieces():
                    own = seeds if job.is_summed else seeds[chosen[0] : chosen[-1] + 1]
                    loop.add_gradients(loop.piece(chosen), own)
            totals = loop.gradients()
        return None, *[totals[i].to(tensor.dtype) if i in totals else None for i, tensor in enumerate(tensors)]


def _row_bytes(nodes: list[RowNode], tensors: list[Tensor]) -> int:
    """Forward holds every value of a piece, and backward those that were saved, with two gradients."""
    sizes = {node: node.width * node.dtype.itemsize for node in nodes}
    saved = {each.node for node in nodes if node.saves_inputs for each in node.inputs if type(each) is RowPart}
    saved |= {node for node in nodes if not node.is_product}
    given = [each for node in nodes for each in node.inputs if type(each) is PlainOperand and each.lead]
    gathered, widest = sum([tensors[each.source].nbytes // math.prod(each.lead) for each in given]), max(sizes.values())
    tails = [(each.tail, each.node.width) for node in nodes for each in node.inputs if type(each) is RowPart]
    is_sliced = not all([is_all_of(tail, width) for tail, width in tails])
    temporaries = 2 * widest * (is_sliced or any([node.saves_inputs and not node.is_product for node in nodes]))
    return gathered + temporaries + widest + max(sum(sizes.values()), sum(map(sizes.__getitem__, saved)) + widest)


def in_pieces(rows: RowPart, head: Head, is_summed: bool) -> Tensor:
    rows, sources = parted(rows)
    tensors = [source.read() if source.is_tracked else source.read().detach() for source in sources]
    nodes, count = list(upstream(rows.node, set())), rows.index.size
    row_bytes = _row_bytes(nodes, tensors)
    wanted = {i: t for i, t in enumerate(tensors) if t.requires_grad and torch.is_grad_enabled()}
    direct = {node.inputs[-1].source for node in nodes if node.is_product and node.dtype is precise_for(node.dtype)}
    totals = sum([t.numel() * precise_for(t.dtype).itemsize for t in wanted.values()])
    shares = sum([2 * t.nbytes for i, t in wanted.items() if i not in direct])  # Of a piece in those totals.
    # In float16 the gradients would underflow without the loss's scale.
    is_ahead = is_summed and bool(wanted) and not head.is_ahead and all([n.dtype is not torch.float16 for n in nodes])
    others = 0 if is_ahead else 1 + head.is_ahead  # The totals of other results may wait beside these.
    head.is_ahead |= is_ahead
    free = max(head.budget - (1 + others) * totals - shares, head.budget / 8)
    room = int(_FILL * (free - min(head.saved, free / 2)))
    step = max(1, min(room // row_bytes, head.most_rows, count))
    head.rows = step = -(-count // -(-count // step))  # As many pieces, of equal size.
    job = _Job(rows, step, step * row_bytes + is_ahead * shares, is_summed, is_ahead, tensors[0].device)
    return InPieces.apply(job, *tensors)


def value_of(operand: Any, head: Head, known: dict[RowNode, Tensor]) -> Tensor:
    """Of a small operand, with a history that goes straight to its sources."""
    if type(operand) is PlainOperand:
        tensor = operand.source.read()
        return tensor if operand.source.is_tracked else tensor.detach()
    rows, place = (operand.rows, operand.place) if type(operand) is Part else (operand, None)
    node = rows.node
    if not node.count:
        if node not in known:
            known[node] = node.run([value_of(each, head, known) for each in node.inputs])
        data = known[node] if rows.is_tracked else known[node].detach()
    else:
        with torch.set_grad_enabled(rows.is_tracked and torch.is_grad_enabled()):
            data = in_pieces(rows, head, type(operand) is Part and place is None)
    if place is None or (data.shape == place.shape and is_all_of(place, data.numel())):
        return data
    return shown(place, data)
