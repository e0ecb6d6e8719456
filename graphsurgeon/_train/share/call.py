"""One call under `share`: where sharing starts, what each torch function does, and what is left at the end."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.function_kinds import Need, kind_of
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._train.memory.heads.start import is_head
from graphsurgeon._train.share import kept
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.dispatch import Dispatcher
from graphsurgeon._train.share.kernel import before_write, leaves, mapped
from graphsurgeon._train.share.rows import Rows
from graphsurgeon._train.share.seeds import COPIES, Seeds
from graphsurgeon._train.share.shared import Cell, Shared, made_ordinary, standing_for
from graphsurgeon._train.share.shortcuts import Shortcuts


class SharedCall(TorchFunctionMode):
    """It is on while the user's code runs, and again while backward runs a checkpointed block of that."""

    def __init__(self, batch: Batch, seeds: Seeds) -> None:
        self.batch, self.seeds, self.dispatcher = batch, seeds, Dispatcher(batch)
        self.has_checkpoints = False
        self._shortcuts = Shortcuts(self.dispatcher)
        self._former: dict[int, tuple[Any, Cell]] = {}  # What tensors were before the call ended, by their ids.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, live = local.sharing, self.dispatcher.live
        self.dispatcher.live = weakref.WeakValueDictionary()
        try:
            local.sharing = self
            with self:
                yield
            with _torch.no_function_modes():  # After an error or in backward, that waits for a tensor's first use.
                if self.batch.tally.is_open:
                    self._finish([tensor for tensor in self.dispatcher.live.values() if type(tensor) is Shared])
        finally:
            local.sharing, self.dispatcher.live = outer, live

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        kwargs, (name, kind) = kwargs or {}, kind_of(func)
        if kind is Need.SHAPE:
            if not types or types[0] is not Shared:
                return func(*args, **kwargs)
            with wrappers.no_function_subclasses():
                return func(*args, **kwargs)
        if self._former and not self.batch.tally.is_open and kind is not Need.NEEDS_WHOLE:
            args, kwargs = tree_map_only(Tensor, self._as_before, (args, kwargs))
            types = [type(each) for each in tree_leaves((args, kwargs)) if type(each) is Shared] or types
        if kind is Need.COSTLY and self._is_head(name, args):
            args, kwargs = self.made_whole(name, "gs.checkpoint runs it in pieces", (args, kwargs))
            return func(*args, **kwargs)
        if Shared in types:
            if kind is Need.WRITES and type(args[0]) is not Shared and isinstance(args[0], Tensor):
                with _torch.no_function_modes():
                    before_write(self.batch, args[0])
            return self._on_shared(func, name, kind, args, kwargs, len(set(types)) > 1 + (Tensor in types))
        if (kind is Need.WRITES or name in _ESCAPES or "out" in kwargs or kwargs.get("inplace")) and args:
            with _torch.no_function_modes():
                for tensor in leaves((args[0], kwargs.get("out")), Tensor):
                    before_write(self.batch, tensor)
        may_start = kind is Need.LOOKUP or self.seeds.follows or (name in COPIES and self.seeds.has_started)
        if may_start and local.recorder is None and not _torch.in_custom_function():
            with _torch.no_function_modes():
                seeded = self.seeds.start(name, kind, args, kwargs)
            if seeded is not None:
                shared = self.dispatcher.held(Cell(seeded.rows, seeded.tensor.stride()))
                given = [shared if each is seeded.tensor else each for each in seeded.args or args]
                result = self._on_shared(func, name, kind, given, kwargs, False)
                if not any([type(t) is Shared and t.cell.memory is shared.cell.memory for t in leaves(result, Tensor)]):
                    return result
        if kind is Need.COSTLY:
            return self._counted(name, func, args, kwargs)
        result = func(*args, **kwargs)
        if self.seeds.follows and kind is not Need.LOOKUP:
            self.seeds.follow(args, result)
        return result

    def _counted(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
        """The commonest functions are counted by shape, since a dispatch mode costs more than a small layer does."""
        tally = self.batch.tally
        if name not in ("linear", "addmm", "scaled_dot_product_attention") or len(args) < 3 - (name == "linear"):
            with Audit() as audit:
                result = func(*args, **kwargs)
            for cost in audit.costs:
                tally.add(cost, None)
            return result
        result = func(*args, **kwargs)
        if result.is_nested:
            return result
        if name == "scaled_dot_product_attention":
            tally.add(2 * (args[0].numel() + result.numel()) * args[1].shape[-2], None)
        else:
            tally.add(2 * result.numel() * args[1].shape[-1], None)
        return result

    def _is_head(self, name: str, args: Any) -> bool:
        with _torch.no_function_modes():
            return is_head(name, args)

    def _on_shared(self, func: Any, name: str, kind: Need, args: Any, kwargs: Any, has_other_types: bool) -> Tree:
        with wrappers.no_function_subclasses():
            if kind is Need.ASKS_OF_ROWS and isinstance(value := args[0].cell.get(), (Rows, Tensor)):
                return func(value.data if isinstance(value, Rows) else value, *args[1:], **kwargs)
            if kind is Need.ASKS_OF_ROWS and name == "requires_grad":
                return value.requires_grad
            if kind is Need.NEEDS_GRADIENT and (result := self._on_gradient(func, name, args, kwargs)) is not None:
                return result
            is_whole = kind in (Need.NEEDS_WHOLE, Need.NEEDS_GRADIENT, Need.ASKS_OF_ROWS)
            if not (is_whole or has_other_types or _torch.in_custom_function() or _torch.in_func_transform()):
                shared = list(leaves(args, Shared))
                if not any([each.cell.memory.is_settled for each in shared]):
                    return self._shortcuts.call(name, func, args, kwargs)
                args = mapped(args, lambda each: ordinary(each) if each.cell.memory.is_settled else each, Shared)
                if any([type(each) is Shared for each in tree_leaves((args, kwargs))]):
                    return self.dispatcher.call(name, func, args, kwargs)
            else:
                args, kwargs = self.made_whole(name, _WHY.get(kind, "it needs an ordinary tensor"), (args, kwargs))
        return func(*args, **kwargs)

    def made_whole(self, name: str, reason: str, value: Tree) -> Tree:
        with _torch.no_function_modes():
            self.dispatcher.ends(name, reason, [t.cell.get() for t in tree_leaves(value) if type(t) is Shared])
            return tree_map_only(Shared, ordinary, value)

    def _on_gradient(self, func: Any, name: str, args: Any, kwargs: Any) -> Tree:
        """What the rows can do for the whole tensor, or else None."""
        tensor = args[0]
        rows = tensor.cell.get() if type(tensor) is Shared else None
        if not isinstance(rows, Rows):
            return None
        if name == "register_hook" and any(map(wrappers.only_orders_work, args[1:])):
            return func(rows.data, *args[1:])
        if name == "requires_grad_" and (*args[1:], *kwargs.values(), True)[0]:
            if rows.requires_grad:
                return tensor
            if not self.dispatcher.has_others(tensor):  # Most likely nobody will read its gradient.
                cell = tensor.cell
                cell.value, cell.parent = rows.with_data(rows.data.detach().requires_grad_()), None
                cell.memory.is_leaf = True
                return func(tensor)
        return None

    def _as_before(self, tensor: Tensor) -> Tensor:
        former = self._former.get(id(tensor))
        return tensor if former is None else self.dispatcher.held(Cell(former[1].value, former[1].strides))

    def _finish(self, tensors: list[Shared]) -> None:
        """What is still held becomes ordinary. Skipped positions are zero in it."""
        for tensor in tensors if self.has_checkpoints else ():
            if isinstance(rows := tensor.cell.get(), Rows):
                key, former = id(tensor), self._former
                forget = functools.partial(lambda table, key, _: table.pop(key, None), former, key)
                former[key] = (
                    weakref.ref(tensor, forget),
                    Cell(rows.with_data(rows.data.detach().requires_grad_(rows.requires_grad)), tensor.cell.strides),
                )
        memories = [tensor.cell.memory for tensor in tensors]
        for tensor, memory in zip(tensors, memories, strict=True):
            cell = tensor.cell
            if not memory.is_settled and memories.count(memory) == 1 and cell.parent is not None:
                cell.value, cell.parent = cell.get(), None
            if isinstance(rows := cell.root.value, Rows) and not memory.is_settled:
                cell.root.value = Rows(rows.data, rows.partition, rows.axes, rows.shape)
            ordinary(tensor)


_ESCAPES = {"data", "numpy", "array", "dlpack", "data_ptr", "untyped_storage", "storage", "set_", "resize_"}
_WHY = {Need.NEEDS_GRADIENT: "each copy needs a gradient of its own"}


def ordinary(tensor: Shared) -> Tensor:
    """End the sharing of a tensor and its views."""
    if type(tensor) is not Shared:  # It was given twice.
        return tensor
    with _torch.no_function_modes():
        memory, result = tensor.cell.memory, made_ordinary(tensor)
        if (memory.is_read or memory.is_leaf) and result.requires_grad:
            kept.BYPASSED.add(result)
        if memory.is_leaf and result.requires_grad:
            kept.FORMER_LEAVES.add(result)
        return result


def _outside_its_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
    """In another thread, or where PyTorch held on to a stand-in."""
    with wrappers.no_function_subclasses():
        if kind_of(func)[1] is Need.SHAPE:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Shared, ordinary, (args, kwargs))
    return func(*args, **kwargs)


def _unseen(op: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
    """Native code, such as TorchScript's, called an op. Autograd has run, and took the stand-ins for constants."""
    facts = FACTS.of(op)
    with _torch.no_function_modes(), wrappers.Layers.now().with_autograd().entered():
        tensors = list(leaves((*args, *kwargs.values()), Tensor))
        if local.sharing is not None:
            values = [tensor.cell.get() for tensor in tensors if type(tensor) is Shared]
            local.sharing.dispatcher.ends(facts.name, "native code calls it", values)
        given = {id(t.cell.settled()): t for t in tensors if type(t) is Shared}
        has_history = torch.is_grad_enabled() and any([t.cell.get().requires_grad for t in given.values()])
        if has_history and facts.writes and (type(args[0]) is not Shared or facts.writes[0][0]):
            raise GraphSurgeonError(
                f"gs.share cannot follow native code that writes with `{facts.name}` ({user_line()}). Call that "
                "outside the shared module, or inside a custom autograd Function."
            )
        for tensor in given.values():
            tensor.cell.memory.is_read |= has_history
        args, kwargs = tree_map_only(Shared, lambda tensor: tensor.cell.get(), (args, kwargs))
        return mapped(op(*args, **kwargs), lambda t: given[id(t)] if id(t) in given else hidden(t))


def hidden(tensor: Tensor) -> Tensor:
    """A stand-in that becomes the tensor at its first use, or when the call ends."""
    if not _torch.is_dense(tensor):
        return tensor
    shared = standing_for(tensor)
    if local.sharing is not None:
        local.sharing.dispatcher.live[id(shared)] = shared
    return shared


Shared.handle, Shared.handle_unseen = _outside_its_call, _unseen
