"""For a rerun in which tokens take other routes: look up the rows of each product that the recorded call has had.

Shapes then differ from the recording's, so rows are matched by their bits, and not by their places.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, written_by
from graphsurgeon._graphs.kernels.graph import KernelGraph, Step

aten = torch.ops.aten
_ROWS_AT = {aten.mm.default: 0, aten.addmm.default: 1}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(rows: Tensor) -> Tensor:
    return rows.contiguous().view(_INTEGERS[rows.element_size()])


def _hashes(bits: Tensor) -> Tensor:
    return (bits * (torch.arange(1, bits.shape[1] + 1, device=bits.device) * 0x9E3779B97F4A7C1 | 1)).sum(1)


def _key(weights: list[Tensor]) -> tuple[Any, ...]:
    return tuple((weight.data_ptr(), weight.shape, weight.stride(), weight.dtype) for weight in weights)


class KnownRows(_torch.KernelMode):
    """Computes only the new rows of a product with weights that nothing writes to. `saved` counts the FLOPs."""

    def __init__(self, graph: KernelGraph) -> None:
        self.saved = 0
        self._steps: dict[Any, list[Step]] = defaultdict(list)
        self._tables: dict[Any, tuple[Tensor, Tensor, Tensor, Tensor]] = {}
        self._storages: set[int] = set()  # Of the weights.
        for step in graph.steps:
            at = None if step.facts is None or step.kwargs else _ROWS_AT.get(step.facts.op)
            if at is None or not step.flops or any(value.strides is None or value.is_lazy for value in step.inputs):
                continue
            weights = [value for i, value in enumerate(step.args) if i != at]
            is_fixed = all(value.memory.root.step is None and not value.memory.writes for value in weights)
            is_plain = step.out.dtype.is_floating_point and step.out.dtype.itemsize in _INTEGERS
            if is_fixed and is_plain and (not at or weights[0].ndim == 1):
                self._steps[_key(tensors := [value.tensor() for value in weights])].append(step)
                self._storages.update(map(_torch.storage_id, tensors))

    def _table(self, key: Any, at: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The sorted hashes of the recorded rows, the place of each, the rows' bits, and their results."""
        if key not in self._tables:
            bits = _bits(torch.cat([step.args[at].tensor() for step in self._steps[key]]))
            hashes, order = _hashes(bits).sort()
            self._tables[key] = hashes, order, bits, torch.cat([step.out.tensor() for step in self._steps[key]])
        return self._tables[key]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Tree:
        at, facts = _ROWS_AT.get(op), FACTS.of(op)
        written = written_by(facts, args, kwargs or {}) if facts.writes else ()
        if not self._storages.isdisjoint(map(_torch.storage_id, written)):  # A branch that the recording lacks may.
            self._steps.clear()
        if at is None or kwargs or not all(map(_torch.has_plain_memory, args)):
            return op(*args, **kwargs or {})
        with _torch.no_function_modes():
            rows, matrix, key = args[at], args[-1], _key([*args[:at], args[-1]])
            if key not in self._steps or rows.dtype != matrix.dtype or rows.shape[1:] != matrix.shape[:1]:
                return op(*args)
            (hashes, order, known, results), bits = self._table(key, at), _bits(rows)
            places = order[torch.searchsorted(hashes, _hashes(bits)).clamp_max(len(order) - 1)]
            new = (known[places] != bits).any(1).nonzero()[:, 0]
            self.saved += 2 * (len(rows) - len(new)) * matrix.numel()
            return results[places].index_copy_(0, new, op(*args[:at], rows[new], matrix))
