"""Runs the ATen ops of one torch function on shared tensors.

Autograd is off on the way here and on again for the work on rows, so only that has a history, and it is PyTorch's own.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import Layers, is_cast
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.rules.pointwise import is_elementwise_op
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, decomposed, decomposes, written_by
from graphsurgeon._train.share import attention, routing, views  # noqa: F401
from graphsurgeon._train.share.apart import derived, pointwise
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.kernel import RULES, Deferred, Postponed, RowKernel, Value, leaves, mapped, whole
from graphsurgeon._train.share.layouts import laid_out, layouts_of_view, strides_of_new
from graphsurgeon._train.share.partitions import NeedsWhole
from graphsurgeon._train.share.rows import Rows
from graphsurgeon._train.share.scores import on_scores
from graphsurgeon._train.share.share_report import End
from graphsurgeon._train.share.shared import Cell, Shared, standing_for
from graphsurgeon._train.share.writes import write

FAILED = "it fails on rows"
_PLAIN = (Tensor, torch.nn.Parameter)


class Dispatcher(_torch.KernelMode):
    """It is on the stack only while a torch function with a shared argument runs."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.live: weakref.WeakValueDictionary[int, Shared] = weakref.WeakValueDictionary()
        self._layers = Layers.now()
        self._function = ""
        self._log: list[RowKernel] = []

    def call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], log: list[RowKernel] | None = None) -> Tree:
        """`log` gets the kernels that had shared operands, and any others but casts."""
        outer = self._layers, self._function, self._log
        self._layers, self._function, self._log = Layers.now(), name, [] if log is None else log
        caches_casts = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # It would take a stand-in for a weight, and keep its cast.
            with self._layers.without_autograd().entered(), self:
                return func(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            self._layers, self._function, self._log = outer

    def held(self, cell: Cell) -> Shared:
        tensor = Shared.of(cell)
        self.live[id(tensor)] = tensor
        return tensor

    def has_others(self, tensor: Shared) -> bool:
        """Whether anyone holds another tensor with the same memory."""
        memory = tensor.cell.memory
        return any([t is not tensor and type(t) is Shared and t.cell.memory is memory for t in self.live.values()])

    def ends(self, name: str, reason: str, values: list[Any]) -> None:
        """Integers, such as the experts that a router chose, cost nothing to have whole."""
        tally, shared = self.batch.tally, [value for value in values if not isinstance(value, Tensor)]
        if not (tally.is_open and shared):
            return
        end = End(name, user_line(), reason)
        if reason is not _NO_REPEATS and any([isinstance(value, Rows) and value.partition.skips for value in shared]):
            tally.read_padding = tally.read_padding or end
        for value in shared:
            if (value.dtype.is_floating_point or value.dtype.is_complex) and _repeats(value):
                tally.ends[end] += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        facts, kwargs, outer = FACTS.of(op), kwargs or {}, self._layers
        tensors = list(leaves((*args, *kwargs.values()), Tensor))
        try:
            with _torch.no_function_modes():
                if tensors and isinstance(op, _torch.OpOverload) and is_cast(op, tensors[0].device.type):
                    self._layers = outer.without_autocast()
                with self._layers.entered():
                    if not any([type(tensor) is Shared for tensor in tensors]):
                        kernel = RowKernel(self.batch, facts, args, kwargs)
                        self._log += [kernel] * (facts.name not in ("_to_copy", "to"))
                        return kernel.run_as_it_is()
                    result = self._shared(facts, args, kwargs, tensors)
                if result is not NotImplemented:
                    return result
                with self._layers.without_autograd().entered():
                    return decomposed(self, op, args, kwargs)
        finally:
            self._layers = outer

    def _shared(self, facts: Facts, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Tree:
        takes_apart = facts.composite and decomposes(facts, args)
        if takes_apart and facts.name not in _KEPT_TOGETHER:
            return NotImplemented
        if facts.reshapes and type(args[0]) is Shared:
            self._log.append(RowKernel(self.batch, facts, args, kwargs))
            return self._view_in_place(facts, args, kwargs, tensors)
        values = mapped(args, _value_of, Shared), {name: mapped(v, _value_of, Shared) for name, v in kwargs.items()}
        kernel = RowKernel(self.batch, facts, *values)
        kernel.given = tensors
        written = written_by(facts, args, kwargs) if facts.has_effects else []
        try:
            if all([isinstance(value, Tensor) for value in kernel.operands]):
                raise NeedsWhole
            if written:
                result = write(kernel, written, self._ruled, self.has_others)
            else:
                result = self._view(kernel, tensors[0]) if facts.view else self._new(kernel, tensors)
        except NeedsWhole as reason:
            if takes_apart and facts.name != "scaled_dot_product_attention":
                return NotImplemented
            kernel.ran_on, kernel.only_reshapes = None, False
            self.ends(self._function, str(reason), kernel.operands)
            result = self._whole(kernel, tensors, written)
        kernel.result = result
        self._log.append(kernel)
        if torch.is_grad_enabled() and not (facts.view or facts.shaped):
            for tensor, value in zip(tensors, kernel.operands, strict=True):
                if type(tensor) is Shared and value.requires_grad:
                    tensor.cell.memory.is_read = not any([tensor is each for each in written])
        return result

    def _whole(self, kernel: RowKernel, tensors: list[Tensor], written: list[Tensor]) -> Tree:
        """What the op writes, or gives a view of, stays whole."""
        for tensor in [*written, *tensors[: kernel.facts.view]]:
            if type(tensor) is Shared:
                tensor.cell.settled()
        wholes = [_copy_of(t.cell) if type(t) is Shared else t for t in tensors]
        args, kwargs = kernel.with_operands(wholes)
        result = RowKernel(self.batch, kernel.facts, args, kwargs).run_as_it_is()
        given = {id(value): tensor for value, tensor in zip(wholes, tensors, strict=True)} if written else {}
        return mapped(result, lambda each: given.get(id(each), each))

    def _ruled(self, kernel: RowKernel) -> Tree:
        """What the op's rule gives. If that fails, the op on whole tensors will give the error that users know."""
        operands, facts = list(kernel.operands), kernel.facts
        if facts.name in ("_conj", "_neg_view"):
            raise NeedsWhole("it changes signs lazily")
        if facts.name == "embedding" and kernel["scale_grad_by_freq"]:
            raise NeedsWhole("its gradient counts the copies")
        if facts.random and facts.name not in RULES:
            raise NeedsWhole("it is a custom op" if facts.custom else attention.DRAWS)
        if any([isinstance(t, Tensor) and (type(t) not in _PLAIN or not _torch.is_dense(t)) for t in operands]):
            raise NeedsWhole("it takes a tensor of another kind")
        rule = RULES.get(facts.name) or (pointwise if is_elementwise_op(facts.name) and not facts.view else derived)
        if any([isinstance(each, Postponed) for each in operands]):
            rule = on_scores
        try:
            result = rule(kernel)
        except (GraphSurgeonError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise NeedsWhole(f"{FAILED}: {error}") from None
        finally:
            kernel.operands = operands
        if result is NotImplemented:
            raise NeedsWhole
        for number, value in enumerate(leaves(result)):
            if isinstance(value, Postponed) or (isinstance(value, Rows) and value.partition.skips):
                value.deferred = Deferred(kernel, number, _under(self._layers, torch.is_grad_enabled()))
        return result

    def _new(self, kernel: RowKernel, tensors: list[Tensor]) -> Tree:
        def hold(value: Value) -> Tensor:
            if isinstance(value, Tensor):
                return value
            strides = strides_of_new(kernel, tensors, value)
            if isinstance(value, Rows) and value.partition.count == value.partition.size:
                self.ends(self._function, _NO_REPEATS, kernel.operands)
                return laid_out(value.expanded(strides), strides)
            if isinstance(value, Rows):
                value.data = no_view(value.data)
            return self.held(Cell(value, strides))

        return mapped(self._ruled(kernel), hold)

    def _view(self, kernel: RowKernel, base: Any) -> Tree:
        if len(kernel.operands) > 1:
            raise NeedsWhole("it takes several tensors")
        facts, cell, batch, layers = kernel.facts, base.cell, self.batch, self._layers
        rest, kwargs, has_grad = kernel.args[1:], kernel.kwargs, torch.is_grad_enabled()
        layouts = layouts_of_view(kernel, base)
        kernel.shapes = shapes = [shape for shape, _ in layouts]
        if len(shapes) == 1 and 0 in shapes[0] and isinstance(rows := cell.value, Rows) and "split" not in facts.name:
            return rows.data.narrow(0, 0, 0).reshape(shapes[0])
        if not shapes or not all(map(all, shapes)):
            raise NeedsWhole("it gives no elements")
        dispatcher = weakref.proxy(self)

        def remake(number: int, parent: Value) -> Value:
            again = RowKernel(batch, facts, (parent, *rest), kwargs)
            again.shapes = shapes
            with _torch.no_function_modes(), layers.entered(), torch.set_grad_enabled(has_grad):
                if not isinstance(parent, Tensor):
                    return list(leaves(dispatcher._ruled(again)))[number]
                is_reshape = facts.name in ("view", "_unsafe_view")
                return parent.reshape(shapes[0]) if is_reshape else list(leaves(again.run([parent])))[number]

        numbers = iter(range(len(shapes)))

        def hold(value: Value) -> Tensor:
            number = next(numbers)
            view = Cell(value, layouts[number][1], cell, functools.partial(remake, number))
            view.is_detached = cell.is_detached or not has_grad or facts.name.startswith(("detach", "unsafe_"))
            return self.held(view)

        return mapped(self._ruled(kernel), hold)

    def _view_in_place(self, facts: Facts, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Tensor:
        """Such as `squeeze_`. The tensor becomes the view that `squeeze` gives."""
        tensor = args[0]
        if facts.name == "as_strided" and _same_layout(tensor, *args[1:], **kwargs):
            tensor.cell.strides = tuple(args[2])
            view = torch.empty_strided(tensor.shape, args[2], device="meta")
        elif facts.name in ("squeeze", "unsqueeze", "t", "transpose", "as_strided"):
            overload = "int" if facts.name == "transpose" else facts.op.__name__.partition(".")[2]
            op = getattr(getattr(torch.ops.aten, facts.name), overload)
            view = self._shared(FACTS.of(op), args, kwargs, tensors)
            tensor.cell = (view if type(view) is Shared else standing_for(view)).cell
        else:
            raise GraphSurgeonError(
                f"gs.share cannot give a tensor other memory inside `{self._function}` ({user_line()}). Pass it a "
                "tensor that is not shared, or call the original module."
            )
        with _torch.no_dispatch_modes(), _torch.bare_kernels():
            tensor.as_strided_(view.shape, view.stride(), 0)
        return tensor


_NO_REPEATS = "its operands differ between the copies, or have a gradient for each"
_KEPT_TOGETHER = {"linear", "matmul", "scaled_dot_product_attention"}  # The composite ops that have rules.


def _same_layout(tensor: Tensor, shape: list[int], strides: list[int], storage_offset: int | None = None) -> bool:
    """The strides of dimensions of size one say only which memory format the tensor claims."""
    steps = zip(shape, strides, tensor.stride(), strict=False)
    return storage_offset is None and list(tensor.shape) == shape and all([n == 1 or a == b for n, a, b in steps])


def _copy_of(cell: Cell) -> Tensor:
    value = cell.get()
    made = whole(value, cell.strides)
    return laid_out(made, cell.strides) if getattr(value, "deferred", None) else made


def _repeats(value: Rows | Postponed) -> bool:
    return isinstance(value, Postponed) or value.partition.count < value.partition.size


def no_view(tensor: Tensor) -> Tensor:
    """Autograd refuses a write to a view that was made without it. An op's result is none."""
    return tensor if tensor.requires_grad or _torch.view_base(tensor) is None else tensor.detach()


def _value_of(tensor: Shared) -> Value:
    return tensor.cell.get()


def _under(layers: Layers, has_grad: bool) -> Callable[[Callable[[], Tree]], Tree]:
    def run(work: Callable[[], Tree]) -> Tree:
        with _torch.no_function_modes(), layers.entered(), torch.set_grad_enabled(has_grad):
            return work()

    return run
