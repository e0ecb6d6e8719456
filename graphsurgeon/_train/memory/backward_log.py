"""Completes a survey's log: the workspaces of its kernels, and a backward pass on zeros.

It calls the autograd nodes itself. So no hook fires, no gradient is stored, and none of the user's code runs: a custom
Function's backward is weighed when it runs for real, by `scratch.py`.
"""

import bisect
import contextlib
import heapq
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import (
    count_outputs,
    function_of,
    held_values,
    output_dtype,
    output_shape,
    saved_slots,
    sequence_number,
)
from graphsurgeon._base.modes import without_autocast
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._train.memory.bits import packed, unpack_into
from graphsurgeon._train.memory.calls import flat
from graphsurgeon._train.memory.log import DONE, FIXED, GRADIENTS, RELEASE, USE, Term, large_counts
from graphsurgeon._train.memory.stash import SavedTensor
from graphsurgeon._train.memory.survey import Sample, Survey
from graphsurgeon._train.memory.timing import counted_seconds, measured_seconds
from graphsurgeon._train.memory.weighing import allocated_size, copied, is_host, peak_of, zeros


def log_backward(survey: Survey, arguments: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """Gives the leaves that get gradients."""
    real = survey.finish(results, extras_among(results))
    backward = _BackwardOnZeros(survey, {_settled(tensor).grad_fn for tensor in arguments})

    def work() -> None:
        with _torch.without_modes(), without_autocast():
            _weigh_kernels(survey)
            backward.run(results)

    try:
        if survey.has_accelerator:  # The current stream, and the plans that cuDNN has chosen, belong to this thread.
            work()
        else:  # The CPU is weighed by a profiler, and this thread may have one already.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(work).result()
    finally:
        survey.lent = None
        survey.forget_stand_ins(real)
    return backward.leaves


def extras_among(results: list[Tensor]) -> list[Tensor]:
    """What comes beside a loss, as logits do."""
    plain = [tensor for tensor in results if _torch.has_plain_memory(tensor)]
    has_loss = any([tensor.numel() == 1 and tensor.requires_grad for tensor in plain])
    return [tensor for tensor in plain if tensor.numel() > 1] if has_loss else []


def _settled(tensor: Tensor) -> Tensor:
    """Reading `grad_fn` of a view whose base was written renews that node, which would reorder backward's sums."""
    base = _torch.view_base(tensor)
    return base if base is not None and _torch.version(tensor) else tensor


def _weigh_kernels(survey: Survey) -> None:
    for kernel in survey.log.kernels:
        kernel.seconds = counted_seconds(kernel)
    for key, sample in survey.samples.items():
        peak, seconds = _on_zeros(key, sample)
        for kernel in sample.kernels:
            made = sum(survey.log.sizes[number] for number in kernel.outputs[len(kernel.writes) :])
            kernel.workspace, kernel.seconds = max(0, peak - made), seconds or kernel.seconds


def _on_zeros(key: Hashable, sample: Sample) -> tuple[int, float]:
    """The peak and the seconds of a kernel, or zeros."""
    call, inputs = sample.call, sample.inputs
    args, kwargs = call.arguments(
        [zeros(size, d) if values is None else copied(values, d) for size, d, values in inputs]
    )
    has_pivots = any(isinstance(v, Tensor) and v.dtype is torch.int32 and is_host(v.device) for v in args)
    draws = call.draw is not None and not call.facts.costly
    if not inputs or has_pivots or draws or call.facts.name.startswith("_assert"):
        return 0, 0.0

    def work() -> None:
        if call.facts.random and call.draw is None:
            unpack_into(args[0], packed(args[0]))
        else:
            call.facts.call(*args, **kwargs)

    peak, seconds, device = 0, 0.0, min([device for _, device, _ in inputs], key=is_host)
    with contextlib.suppress(RuntimeError, IndexError), _torch.bare_kernels(), call.as_recorded():  # It refuses zeros.
        peak = peak_of(work, device)
        seconds = measured_seconds(key, sample.kernels[0], work, device)
    return peak, seconds


class _BackwardOnZeros:
    """Visits the nodes in the engine's order."""

    def __init__(self, survey: Survey, borders: set[Any]) -> None:
        self._survey, self._borders = survey, borders
        self._grads: dict[Any, dict[int, Tensor]] = {}  # By node, what it has been given so far.
        self._holders: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()  # By the count of elements.
        self._counts: dict[int, int] = {}  # By storage.
        self.leaves: list[Tensor] = []

    @torch.no_grad()
    def run(self, results: list[Tensor]) -> None:
        tracked = [tensor for tensor in results if _settled(tensor).grad_fn is not None and _torch.is_dense(tensor)]
        for tensor in map(_settled, [tensor for tensor in tracked if tensor.numel() == 1] or tracked):
            grad = torch.zeros_like(tensor)
            self._bytes[grad.numel()] += grad.nbytes  # The caller of backward holds it to the end.
            self._holders[_torch.storage_id(grad)] += 1
            self._give(tensor.grad_fn, tensor.output_nr, grad)
            self._grads.setdefault(None, {})[len(self._holders)] = grad
        behind = nodes_behind(self._grads, lambda node: node not in self._borders)
        waiting = Counter([child for node in behind for child, _ in self._edges(node)])
        ready = [(-sequence_number(n), id(n), n) for n in self._grads if n is not None and not waiting[n]]
        heapq.heapify(ready)
        while ready:
            node = heapq.heappop(ready)[2]
            self._visit(node)
            for child, _ in self._edges(node):
                waiting[child] -= 1
                if child is not None and not waiting[child]:
                    heapq.heappush(ready, (-sequence_number(child), id(child), child))

    def _edges(self, node: _torch.AutogradNode) -> Any:
        return () if node is None or node in self._borders else node.next_functions

    def _count(self, grad: Tensor, change: int) -> None:
        key = _torch.storage_id(grad)
        if not (self._holders[key] and self._holders[key] + change) and _torch.has_plain_memory(grad):
            if change > 0:
                self._counts[key] = grad.untyped_storage().nbytes() // grad.itemsize
            self._bytes[self._counts[key]] += change * allocated_size(grad.untyped_storage())
        self._holders[key] += change

    def _terms(self) -> list[Term]:
        return [(size, (count,)) for count, size in self._bytes.items() if size]

    def _moment(self, terms: list[Term], kernel: int) -> None:
        log = self._survey.log
        log.events.append((GRADIENTS, len(log.gradients), kernel))
        log.gradients.append(terms)

    def _give(self, node: _torch.AutogradNode, number: int, grad: Tensor) -> int:
        """Gives the bytes that adding it to an earlier gradient takes for a moment."""
        given = self._grads.setdefault(node, {})
        old = given.get(number)
        given[number] = new = grad if old is None else old + grad
        self._count(new, 1)
        if old is None:
            return 0
        in_place = self._holders[_torch.storage_id(old)] == 1 and _torch.view_base(old) is None and old.is_contiguous()
        self._count(old, -1)
        return 0 if in_place or not _torch.is_dense(new) else new.nbytes

    def _visit(self, node: _torch.AutogradNode) -> None:
        given, survey = self._grads.pop(node, {}), self._survey
        if not given or node in self._borders:
            self._grads[node] = given
            return
        if (leaf := getattr(node, "variable", None)) is not None:
            self.leaves.append(leaf)
            self._count(given[0], -1)
            size, count = leaf.nbytes if _torch.is_dense(leaf) else 0, leaf.numel()
            term = size, (FIXED if isinstance(leaf, nn.Parameter) else count,)
            survey.log.leaves.append((len(survey.log.gradients), term))
            return
        kernel = min(bisect.bisect(survey.sequence, sequence_number(node)), len(survey.sequence) - 1)
        is_costly = kernel >= 0 and survey.log.kernels[kernel].flops > 0
        found: list[Any] = []
        device = next(iter(given.values())).device
        if is_costly and not is_host(device):  # At a thread's first call cuDNN tries out plans, and cuBLAS sets up.
            survey.lent = []
            self._call(node, given, False)
        survey.lent = lent = list[tuple[int, int]]()
        peak = peak_of(lambda: found.extend(self._call(node, given, is_costly)), device)
        events = survey.log.events
        events += [(USE, slot) for slot, _ in lent]
        counts = [grad.numel() for grad in (*given.values(), *found) if grad is not None and not grad.is_nested]
        extra = taken = max(0, peak - sum(size for _, size in lent))
        terms = self._terms()
        for grad in found:
            if grad is not None and _torch.has_plain_memory(grad) and not self._holders[_torch.storage_id(grad)]:
                terms.append((size := min(extra, allocated_size(grad.untyped_storage())), (grad.numel(),)))
                extra -= size
        if survey.unweighed and survey.unweighed[-1][0] is node:
            survey.log.functions[len(survey.log.gradients)] = function_of(node).__name__, taken - extra
        if getattr(node, "is_rehearsed", False):  # A head's backward takes what a piece of its forward did.
            counts = [max([each.elements for each in survey.log.kernels if each.in_function], default=FIXED)]
        # A product's workspace goes by blocks, so it need not shrink with its tensors.
        self._moment([*terms, (extra, large_counts(counts) + (FIXED,) * is_costly)], kernel)
        events += [(DONE,), *((RELEASE, slot) for slot, _ in lent)]
        edges = [(*edge, grad) for edge, grad in zip(node.next_functions, found, strict=False) if grad is not None]
        for *_, grad in edges:
            self._count(grad, 1)
        for grad in given.values():
            self._count(grad, -1)
        terms, sums = self._terms(), [(size, (edge[2].numel(),)) for edge in edges if (size := self._give(*edge))]
        self._moment(terms + sorted(sums)[-1:], kernel)
        for *_, grad in edges:
            self._count(grad, -1)

    def _call(self, node: _torch.AutogradNode, given: dict[int, Tensor], is_costly: bool) -> list[Tensor | None]:
        """FLOPs are counted only where there are some: under a mode, formulas take paths with other temporaries."""
        audit = Audit()
        device, grads, saved = next(iter(given.values())).device, None, list[Tensor]()
        with contextlib.suppress(RuntimeError, IndexError):  # It refuses zeros, or belongs to an earlier call.
            if not self._has_other_hooks(node):
                if getattr(node, "is_rehearsed", False):  # Our own, whose `job` has no edge.
                    grads = node.apply(given[0])[1:]
                elif isinstance(node, _torch.BackwardCFunction):
                    saved += node.saved_tensors
                    self._survey.unweighed.append((node, len(self._survey.log.gradients)))
                else:
                    with audit if is_costly else contextlib.nullcontext():
                        grads = flat(node(*map(given.get, range(count_outputs(node)))))
                    self._survey.log.backward_flops += count_flops(audit.costs)
        return [
            None
            if child is None
            else _fitted(None if grads is None else grads[i], grads is None, child, number, device)
            for i, (child, number) in enumerate(node.next_functions)
        ]

    def _has_other_hooks(self, node: _torch.AutogradNode) -> bool:
        """Unpacking might run a checkpointed block again."""
        if self._survey.uncovered is None:
            return False
        held = [value for name in saved_slots(node) for value in held_values(node, name)]
        return "CopySlices" in node.name() or not all(
            isinstance(value, (SavedTensor, Tensor, type(None))) for value in held
        )


def _fitted(
    grad: Tensor | None, is_unknown: bool, node: _torch.AutogradNode, number: int, device: torch.device
) -> Tensor | None:
    """As the engine fits a gradient to the tensor that it is for."""
    with contextlib.suppress(RuntimeError):  # That tensor is nested or not differentiable.
        shape, dtype = output_shape(node, number), output_dtype(node, number)
        if is_unknown:
            return torch.zeros(shape, dtype=dtype, device=device)
        return grad if grad is None else (grad if grad.shape == shape else grad.sum_to_size(shape)).to(dtype)
    return None
