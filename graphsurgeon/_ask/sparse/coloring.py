"""Colour a pattern: group the rows, or the columns, that one product with the Jacobian can find together."""

import itertools
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._ask.sparse.reach import Csr, Indices
from graphsurgeon._graphs.elements.relations import Mask

Mode = Literal["reverse", "forward", "symmetric"]
_FEW = 8  # So few passes are cheap, whatever they save.


class Coloring(NamedTuple):
    """Which rows or columns share a product, and where in the products each entry is then found."""

    mode: Mode
    size: int  # The number of colours.
    colors: Tensor  # Of each row, or in forward mode of each column.
    places: Tensor  # Of each entry, among the flattened products.


def greedy(matrix: Csr) -> Indices:
    """Colours for the rows, which differ for any two that share a column. It looks at each entry twice."""
    taken = [0] * matrix.shape[1]  # For each column, a bit for each colour that has an entry there.
    colors = []
    for start, stop in itertools.pairwise(matrix.indptr.tolist()):
        columns, forbidden = matrix.indices[start:stop].tolist(), 0
        for column in columns:
            forbidden |= taken[column]
        bit = ~forbidden & (forbidden + 1)
        for column in columns:
            taken[column] |= bit
        colors.append(bit.bit_length() - 1)
    return np.array(colors, np.int64)


class Colorings:
    """The ways to compute one pattern's entries. Each is worked out when it is first needed."""

    def __init__(self, matrix: Csr, is_hessian: bool) -> None:
        self._matrix, self._is_hessian = matrix, is_hessian
        self.shape: tuple[int, int] = matrix.shape
        self._in_row, self._in_column = np.diff(matrix.indptr), np.bincount(matrix.indices, minlength=self.shape[1])
        self._rows, self._columns = np.repeat(np.arange(self.shape[0]), self._in_row), matrix.indices.astype(np.int64)
        self.indices = torch.from_numpy(np.stack([self._rows, self._columns]))

    def gains(self, count: int) -> bool:
        """Whether so many colours are worth having, beside a pass for each row or column."""
        return count <= max(_FEW, 0.75 * min(self.shape))

    def _coloring(self, mode: Mode, colors: Indices, mirrored: Mask | bool) -> Coloring:
        """The entries that are `mirrored` are read from their column's product, and the others from their row's."""
        rows, columns = self._rows, self._columns
        width = self.shape[mode != "forward"]
        places = colors[np.where(mirrored, columns, rows)] * width + np.where(mirrored, rows, columns)
        return Coloring(mode, int(colors.max(initial=0)) + 1, torch.from_numpy(colors), torch.from_numpy(places))

    def _one_way(self, mode: Mode, matrix: Csr, least: int) -> Coloring:
        colors = greedy(matrix) if least <= max(_FEW, 0.75 * matrix.shape[0]) else np.arange(matrix.shape[0])
        return self._coloring(mode, colors, mode == "forward")

    @cached_property
    def reverse(self) -> Coloring:
        return self._one_way("reverse", self._matrix, self._in_column.max(initial=0))

    @cached_property
    def _forward(self) -> Coloring:
        return self._one_way("forward", self._matrix.T.tocsr(), self._in_row.max(initial=0))

    def _symmetric(self) -> Coloring | None:
        """The fullest rows get a colour each. That gives their columns too, which then keep no other rows apart."""
        order = np.argsort(-self._in_row, kind="stable")
        count = int(np.argmin(np.arange(len(order)) + self._in_row[order]))
        if not count or (self._matrix != self._matrix.T).nnz:
            return None
        is_hub = np.zeros(len(order), bool)
        is_hub[order[:count]] = True
        colors = np.empty(len(order), np.int64)
        colors[is_hub], colors[~is_hub] = np.arange(count), count + greedy(self._matrix[~is_hub][:, ~is_hub])
        return self._coloring("symmetric", colors, is_hub[self._columns] & ~is_hub[self._rows])

    @cached_property
    def best(self) -> Coloring:
        """The one with the fewest colours. The fullest row and column bound those from below, which saves trying."""
        least_reverse, least_forward = self._in_column.max(initial=1), self._in_row.max(initial=1)
        other = self._symmetric() if self._is_hessian else None
        if other is None and (least_forward < least_reverse or least_forward < self.reverse.size):
            other = self._forward
        if other is not None and (other.size < least_reverse or other.size < self.reverse.size):
            return other
        return self.reverse
