"""The state of a chunk of variants while a graph is computed for them."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from graphsurgeon._base.equality import other_bits
from graphsurgeon._graphs.elements.analysis import Masks
from graphsurgeon._graphs.elements.relations import Mask, any_over, compact
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._runs.rows.differences import Flat, Patch, Patches, RowSet, picked


class Variants(Patches):
    """A chunk of changed calls that are computed together: their patches, their masks, and those that failed.

    An element that is not both dirty and needed may hold its recorded value, or anything computed from such.
    """

    def __init__(self, count: int, needed: Masks, tables: dict[Any, Any]) -> None:
        super().__init__(count, tables)
        self.needed = needed
        self.dirty: Masks = {}
        self.failed: set[int] = set()  # The variants that need a rerun instead.
        self.flops = 0.0
        self._checks: list[tuple[Flat, torch.Tensor]] = []  # Variants, each with whether its row passed.
        self._wanted: dict[Any, tuple[Any, ...]] = {}

    def is_wanted(self, value: Value) -> bool:
        return value in self.dirty and value in self.needed

    def table(self, value: Value, dims: Collection[int]) -> Mask:
        """Which rows along `dims` are wanted, with size one where that does not vary."""
        others = [dim + 1 for dim in range(value.ndim) if dim not in dims]
        return any_over(self.dirty[value], others) & any_over(self.needed[value], others)

    def wanted(self, values: list[Value], dims: Iterable[int]) -> RowSet:
        """The rows that any of these values wants."""
        shape = values[0].shape
        dims = tuple(sorted(dim for dim in set(dims) if shape[dim] > 1))
        sizes = tuple(shape[dim] for dim in dims)
        masks = [masks[value] for value in values for masks in (self.dirty, self.needed)]
        key = dims, sizes, *map(id, masks)  # Chains of pointwise ops pass the same masks on.
        if key not in self._wanted:
            table = np.zeros((self.count, *sizes), bool)
            for value in values:
                found = self.table(value, dims)
                table |= found.reshape(self.count, *[found.shape[dim + 1] for dim in dims])
            self._wanted[key] = RowSet(dims, sizes, np.flatnonzero(table)), masks
        return self._wanted[key][0]

    def varying(self, value: Value) -> list[int]:
        return row_dims(value, self.dirty[value], self.needed[value])

    def put(self, value: Value, rows: RowSet, values: torch.Tensor) -> None:
        if len(rows.flat):
            self[value] = Patch(rows, values)

    def narrow(self, value: Value) -> None:
        """Keep as dirty only those rows of a computed value that do differ from the recorded ones."""
        patch = self.get(value)
        if patch is None:
            self.dirty.pop(value, None)
            return
        (rows, values), (which, places) = patch, patch.rows.places()
        differs = other_bits(values, self._recorded(value, rows)).cpu().numpy()
        if value.ndim > 1 and value.dtype.is_floating_point:
            differs = any_over(differs, [differs.ndim - 1])
        shape = [value.shape[dim] if dim in rows.dims else size for dim, size in enumerate(differs.shape[1:])]
        mask = np.zeros((self.count, *shape), bool)
        front = np.moveaxis(mask, [dim + 1 for dim in rows.dims], range(1, len(rows.dims) + 1))
        front[(which, *(places[dim] for dim in rows.dims))] = differs.squeeze(tuple(dim + 1 for dim in rows.dims))
        kept = np.flatnonzero(differs.any(tuple(range(1, differs.ndim))))
        del self[value]
        old = self.dirty.pop(value)
        if len(kept):
            self.dirty[value] = compact(mask & old)
            self.put(value, rows._replace(flat=rows.flat[kept]), picked(values, kept))

    def fail_unless_finite(self, value: Value) -> None:
        """Of the variants that change the value, those in which it is or was not finite need a rerun."""
        if value in self and (value.dtype.is_floating_point or value.dtype.is_complex):
            (rows, values), wide = self[value], torch.promote_types(value.dtype, torch.float32)
            if (value, "sum") not in self.tables:
                self.tables[value, "sum"] = value.tensor().sum(dtype=wide)
            sums = values.sum(list(range(1, values.ndim)), dtype=wide) if values.ndim > 1 else values
            self.fail_unless(rows.places()[0], (sums + self.tables[value, "sum"]).isfinite())

    def fail_unless(self, variants: Flat, flags: torch.Tensor) -> None:
        self._checks.append((variants, flags))

    def read_checks(self) -> None:
        """All at once, since each read stalls an accelerator."""
        if self._checks:
            numbers, flags = zip(*self._checks, strict=True)
            self.failed.update(np.concatenate(numbers)[~torch.cat(flags).cpu().numpy()].tolist())

    def spend(self, step: Step, elements: int) -> None:
        """Count the work for this many elements of the step's result."""
        self.flops += step.flops * elements / max(1, step.out.size)


def row_dims(value: Value, *masks: Mask) -> list[int]:
    """The dimensions along which masks vary. The last makes rows too short, unless they span an image's channels."""
    dims = [dim for dim in range(value.ndim) if any([mask.shape[dim + 1] > 1 for mask in masks])]
    spans_channels = value.ndim >= 3 and 1 not in dims and value.shape[1] > 1
    return dims if spans_channels else [dim for dim in dims if dim < value.ndim - 1]
