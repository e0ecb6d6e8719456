"""Inner products between the gradients of different samples, for one matrix whose gradients are `Outer` pieces."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from graphsurgeon._ask.gradients.pieces import CHUNK_ELEMENTS, Outer, Piece, Routed, row_products, widened

_NORM_ERROR = 2e-5  # The most that cancellation may add, relative to a squared norm.


def matrices(pieces: Sequence[Piece]) -> list[list[Outer]] | None:
    """The pieces of each matrix in a parameter, which is one or a stack. None if they are not all products."""
    if outers := [piece for piece in pieces if isinstance(piece, Outer)]:
        return [outers] if len(outers) == len(pieces) else None
    stacks = [piece.parts for piece in pieces if isinstance(piece, Routed)]
    return [list(each) for each in zip(*stacks, strict=True)] if stacks and len(stacks) == len(pieces) else None


def add_products(total: Tensor, ours: list[Outer], theirs: list[Outer]) -> None:
    """Add each pair of samples' inner product to `total`, by the way that takes fewer steps."""
    height, width = ours[0].size or ours[0].left.shape[2], ours[0].right.shape[2]
    rows = [sum(piece.right.shape[:2].numel() for piece in side) for side in (ours, theirs)]
    is_lookup = all(piece.size is not None for piece in (*ours, *theirs))
    by_rows = rows[0] * rows[1] * (width + (1 if is_lookup else height))
    by_gradients = height * width * (total.numel() + (0 if is_lookup else sum(rows)))
    if by_rows < by_gradients and not _cancels(ours) and (theirs is ours or not _cancels(theirs)):
        for a, b in itertools.product(ours, theirs):
            _add_by_rows(total, a, b)
        return
    step = max(1, CHUNK_ELEMENTS // max(1, max(total.shape) * width))
    for band in (range(height)[start : start + step] for start in range(0, height, step)):
        built = _band(ours, band, total)
        total.addmm_(built, (built if theirs is ours else _band(theirs, band, total)).T)


def _band(pieces: list[Outer], band: range, like: Tensor) -> Tensor:
    """Some rows of the matrix's gradient, for all samples."""
    first, *rest = (piece.band(band).samples(slice(None)).flatten(1).to(like) for piece in pieces)
    return sum(rest, first)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + max(1, size)) for start in range(0, count, max(1, size))]


def squares_by_rows(pieces: Sequence[Outer], rows: slice) -> Tensor:
    """These samples' squared norms, from the inner products of their rows; and the sums of those terms' sizes."""
    products = (row_products(a, b, rows) for a, b in itertools.product(pieces, pieces))
    return torch.stack([torch.stack([terms.sum((1, 2)), terms.abs().sum((1, 2))]) for terms in products]).sum(0)


def is_rounding(squares: Tensor, sizes: Tensor) -> Tensor:
    """Where a sample's rows nearly cancel, as in a Siamese loss, their products are mostly rounding."""
    return sizes * torch.finfo(sizes.dtype).eps > _NORM_ERROR * squares


def _cancels(pieces: list[Outer]) -> bool:
    length = sum(piece.right.shape[1] for piece in pieces)
    chunks = _slices(len(pieces[0].right), CHUNK_ELEMENTS // max(1, length**2))
    return any(is_rounding(*squares_by_rows(pieces, rows)).any() for rows in chunks)


def _add_by_rows(total: Tensor, a: Outer, b: Outer) -> None:
    lengths, side = (a.right.shape[1], b.right.shape[1]), int(CHUNK_ELEMENTS**0.5)
    blocks = (_slices(count, side // max(1, length)) for count, length in zip(total.shape, lengths, strict=True))
    for rows, columns in itertools.product(*blocks):
        block = total[rows, columns]
        terms = row_products(_as_one_sample(a, rows, total), _as_one_sample(b, columns, total), slice(None))
        block += terms.reshape(len(block), lengths[0], block.shape[1], lengths[1]).sum((1, 3))


def _as_one_sample(piece: Outer, rows: slice, like: Tensor) -> Outer:
    left, right = (widened(side[rows]).flatten(0, 1)[None] for side in (piece.left, piece.right))
    return Outer(left.to(like if piece.size is None else like.device), right.to(like), piece.size)
