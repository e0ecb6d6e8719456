"""Computes a small result of wide rows in pieces, as one autograd node."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._base.modes import without_autocast
from graphsurgeon._memory.heads.nodes import Given, Node, Part, Rows, computed, parted, upstream
from graphsurgeon._memory.heads.sources import unplanned
from graphsurgeon._torch.wrappers import without_saved_hooks

_GRADIENT_COPIES = 2  # Of a row, beside the values that autograd may save.


@dataclass(eq=False)
class Head:
    """What all that comes from one wide product has in common."""

    room: int  # The bytes that a piece may take.
    most_rows: int  # Larger pieces would be no faster.
    small: int  # A result with no more elements than this is computed as soon as a torch function gives it.
    rows: int = 0  # In the latest piece.
    is_ahead: bool = False  # Whether some loss has computed its gradients in forward. They are as large as the weight.


@dataclass(eq=False)
class _Job:
    rows: Rows
    step: int
    workspace: int
    is_summed: bool
    is_ahead: bool
    device: torch.device

    def pieces(self) -> Iterator[Any]:
        count = self.rows.index.size
        return iter(np.array_split(np.arange(count), -(-count // self.step)))

    def piece(self, chosen: Any, tensors: list[Tensor]) -> Tensor:
        data = computed(self.rows, chosen, tensors, {})
        return data.sum(dtype=_precise(data.dtype)) if self.is_summed else data.reshape(len(chosen), -1)


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@contextlib.contextmanager
def _as_written() -> Iterator[None]:
    """The kernels have their casts already, and what a piece saves does not outlive it."""
    with unplanned(), _torch.no_function_modes(), without_autocast(), without_saved_hooks():
        yield


def _totals(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> dict[int, Tensor]:
    return {i: torch.zeros_like(t, dtype=_precise(t.dtype)) for i, t in enumerate(tensors) if wanted[i]}


def _add_gradients(totals: dict[int, Tensor], result: Tensor, twins: list[Tensor], seed: Tensor | None) -> set[int]:
    """Gives the positions that it reaches."""
    if not result.requires_grad:
        return set()
    is_recorded = torch.is_grad_enabled()
    found = torch.autograd.grad(result, [twins[i] for i in totals], seed, create_graph=is_recorded, allow_unused=True)
    reached = {i: grad for i, grad in zip(totals, found, strict=True) if grad is not None}
    for i, grad in reached.items():
        totals[i] = totals[i] + grad if is_recorded else totals[i].add_(grad)
    return set(reached)


class InPieces(torch.autograd.Function):
    """Backward computes each piece again. The gradients of a sum need only scaling, so forward may compute them."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> Tensor:
        rows, wanted = job.rows, [job.is_ahead and each for each in ctx.needs_input_grad[1:]]
        shape, dtype = (*rows.index.shape, *rows.tail.shape), rows.node.dtype
        shape, dtype = ((), _precise(dtype)) if job.is_summed else (shape, dtype)
        result, totals = torch.zeros(shape, dtype=dtype, device=job.device), _totals(tensors, wanted)
        torch.empty(job.workspace, dtype=torch.uint8, device=job.device)  # The plan sees this in place of the pieces.
        reached: set[int] = set()
        with _as_written():
            twins = [tensor.detach().requires_grad_(each) for tensor, each in zip(tensors, wanted, strict=True)]
            for chosen in job.pieces():
                with torch.enable_grad():
                    piece = job.piece(chosen, twins)
                reached |= _add_gradients(totals, piece, twins, None)
                if job.is_summed:
                    result += piece
                else:
                    result.view(rows.index.size, -1)[chosen[0] : chosen[-1] + 1] = piece
        ctx.job, ctx.reached, ctx.is_rehearsed = job, sorted(reached), True
        ctx.save_for_backward(*tensors, *[totals[i] for i in ctx.reached])
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        job, wanted, saved = ctx.job, ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors, is_recorded = saved[: len(wanted)], torch.is_grad_enabled()
        if job.is_ahead and not is_recorded:
            totals = {i: total * seed for i, total in zip(ctx.reached, saved[len(wanted) :], strict=True)}
        else:
            with _as_written():
                totals, reached = _totals(tensors, wanted), set[int]()
                # One tensor may come from another, as with tied weights. A twin gets only what reaches it directly.
                twins = [
                    tensor.view_as(tensor) if is_recorded and each else tensor.detach().requires_grad_(each)
                    for tensor, each in zip(tensors, wanted, strict=True)
                ]
                seeds = seed if job.is_summed else seed.reshape(job.rows.index.size, -1)
                for chosen in job.pieces():
                    with torch.enable_grad():
                        piece = job.piece(chosen, twins)
                    own = seeds if job.is_summed else seeds[chosen[0] : chosen[-1] + 1]
                    reached |= _add_gradients(totals, piece, twins, own)
                totals = {i: totals[i] for i in reached}
        return None, *[totals[i].to(tensor.dtype) if i in totals else None for i, tensor in enumerate(tensors)]


def in_pieces(rows: Rows, head: Head, is_summed: bool) -> Tensor:
    rows, sources = parted(rows)
    tensors = [source.read() if source.is_tracked else source.read().detach() for source in sources]
    nodes = list(upstream(rows.node, set()))
    sizes = [node.width * node.dtype.itemsize for node in nodes]
    given = [each for node in nodes for each in node.inputs if type(each) is Given]
    sizes += [tensors[each.source].nbytes // math.prod(each.lead) for each in given if each.lead]
    row_bytes = sum(sizes) + _GRADIENT_COPIES * max(sizes)
    head.rows = step = max(1, min(head.room // row_bytes, head.most_rows, rows.index.size))
    has_gradients = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    # In float16 the gradients would underflow without the loss's scale.
    is_ahead = is_summed and has_gradients and not head.is_ahead and all([n.dtype is not torch.float16 for n in nodes])
    head.is_ahead |= is_ahead
    workspace = step * row_bytes + is_ahead * sum([tensor.nbytes for tensor in tensors if tensor.requires_grad])
    return InPieces.apply(_Job(rows, step, workspace, is_summed, is_ahead, tensors[0].device), *tensors)


def value_of(operand: Any, head: Head, known: dict[Node, Tensor]) -> Tensor:
    """Of a small operand, with a history that goes straight to its sources."""
    if type(operand) is Given:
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
    return data if place is None or (data.shape == place.shape and place.is_all_of(data.numel())) else place.shown(data)
