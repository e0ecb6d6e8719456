"""`check_writes`: catch every overwrite of a tensor that a backward pass will need."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.grad_nodes import packed_value, saved_flag
from graphsurgeon._base.equality import difference
from graphsurgeon._base.errors import GraphSurgeonError, Source, user_line
from graphsurgeon._base.patching import MonkeyPatches, compiler_paused
from graphsurgeon._base.seals import Route, listening
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.shims.saved import Saved, note_write
from graphsurgeon._graphs.kernels.facts import FACTS, written_by

_DETACH = torch.ops.aten.detach.default


class _Region:
    """A checkpointed block. Backward runs it again, so it needs every outside tensor that it read, saved or not."""

    def __init__(self) -> None:
        self.reads: dict[int, Saved] = {}
        self.own: set[int] = set()  # Storages that it made or wrote. It will do the same to those again.
        self.last_pass: int | None = None  # The backward pass for which it was last checked.

    def check(self) -> None:
        for saved in self.reads.values():
            saved.check()
        self.last_pass = _torch.running_pass()


class _ActiveChecks(threading.local):
    """The `check_writes` blocks and the checkpointed blocks that this thread is in."""

    def __init__(self) -> None:
        self.depth = 0
        self.regions: list[_Region] = []


_local = _ActiveChecks()


class _WriteWatcher(_torch.KernelMode):
    """Notes the line of each write, and what checkpointed blocks read."""

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        facts, kwargs = FACTS.of(op), kwargs or {}
        written = written_by(facts, args, kwargs)
        for tensor in written:
            note_write(tensor)
        result = facts.call(*args, **kwargs)
        for region in _local.regions:
            for storage in map(_torch.storage_id, written):
                region.own.add(storage)
                region.reads.pop(storage, None)
            for tensor in tree.flatten((args, kwargs))[1]:
                storage = _torch.storage_id(tensor)
                if storage not in region.own and storage not in region.reads and op is not _DETACH:
                    region.reads[storage] = _whole(tensor)
            if not facts.view:
                region.own.update(map(_torch.storage_id, tree.flatten(result)[1]))
        return result


def _whole(tensor: Tensor) -> Saved:
    base = _torch.view_base(tensor)
    return Saved(tensor if base is None else base, in_checkpoint=True)


class _Packed(NamedTuple):
    """What autograd holds in place of a saved tensor inside `check_writes`."""

    saved: Saved
    inner: Any  # What the user's own hooks made of it.


def _checking(hooks: tuple[Any, Any] | None, region: _Region | None = None) -> tuple[Any, Any]:
    """Saved-tensor hooks that check, around those of the user. Hooks turn off PyTorch's own check, so redo that too."""

    def pack(tensor: Tensor) -> _Packed:
        return _Packed(Saved(tensor), None if hooks is None else hooks[0](tensor))

    def unpack(packed: _Packed) -> Tensor:
        saved = packed.saved
        is_exempt = _is_scratch(packed)
        if not is_exempt:
            saved.check()
        if region is not None and region.last_pass != _torch.running_pass():
            region.check()
        tensor = saved.alias if hooks is None else hooks[1](packed.inner)
        if region is not None and not is_exempt and saved.copy is not None:
            _check_recomputed(_torch.sparse_values(tensor), saved.copy, saved.source)
        return tensor

    pack.checked = hooks  # type: ignore[attr-defined]
    return pack, unpack


def _check_recomputed(tensor: Tensor, copy: Tensor, source: Source) -> None:
    if (problem := difference(tensor, copy, None, None)) is not None:
        raise GraphSurgeonError(
            f"The checkpointed block at {source} computes another value in backward than it did before: {problem}. "
            "Either state that it reads was replaced, so update that after backward; or a layer in it updates its own "
            "state, as spectral norm does, so move that layer out of the block."
        )


def _is_scratch(packed: _Packed) -> bool:
    """Whether the running node saved this tensor although its gradient does not depend on later writes to it."""
    node = _torch.running_node()
    name = "" if node is None else node.name()
    if "BatchNorm" in name and saved_flag(node, "training", "train", default="WithUpdate" in name):
        slots: tuple[str, ...] = ("running_mean", "running_var")
    else:
        slots = _WORKSPACES.get(name, ())
    return any(packed_value(node, slot) is packed for slot in slots)


_WORKSPACES = {  # The kernel itself, or its backward, writes to these after they are saved.
    "MkldnnRnnLayerBackward0": ("result3",),
    "CudnnRnnBackward0": ("result3",),
    "RreluWithNoiseBackward0": ("noise",),
    "RreluWithNoiseBackward1": ("noise",),
}


def _install() -> None:
    """Only the innermost saved-tensor hooks run, so ours have to wrap those that `checkpoint` and others push."""
    enter, leave, forward = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__, CheckpointFunction.forward

    def enter_checked(hooks: Any) -> None:
        kind = _torch.kind_of_saved_hooks(hooks.pack_hook)
        if not _local.depth or hasattr(hooks.pack_hook, "checked") or kind == "internal":
            return enter(hooks)
        region = _Region() if kind == "checkpoint" else None
        if region is not None:
            hooks.checked_region = region
            _local.regions.append(region)
        return enter(saved_tensors_hooks(*_checking((hooks.pack_hook, hooks.unpack_hook), region)))

    def leave_checked(hooks: saved_tensors_hooks, *error: object) -> None:
        if (region := vars(hooks).pop("checked_region", None)) is not None:
            _local.regions.remove(region)
        leave(hooks, *error)

    def forward_checked(ctx: _torch.AutogradNode, *args: Tree) -> Tree:
        if not _local.depth or not any(ctx.needs_input_grad):
            return forward(ctx, *args)
        _local.regions.append(region := _Region())
        try:
            result = forward(ctx, *args)
        finally:
            _local.regions.remove(region)
        ctx.run_function = _checked_again(region, ctx.run_function, result)
        return result

    _patches.set(saved_tensors_hooks, "__enter__", enter_checked)
    _patches.set(saved_tensors_hooks, "__exit__", leave_checked)
    _patches.set(CheckpointFunction, "forward", staticmethod(forward_checked))


def _note_assignment(route: Route, tensor: Tensor) -> None:
    if route is Route.ASSIGNED:  # It runs no kernel.
        note_write(tensor)


def _checked_again(region: _Region, function: Callable[..., Tree], first: Tree) -> Callable[..., Tree]:
    """A reentrant checkpoint saves nothing inside its block, so compare the block's results instead."""
    source, copies = user_line(), [tensor.detach().clone() for tensor in tree.flatten(first)[1]]

    def checked(*args: Tree) -> Tree:
        region.check()
        result = function(*args)
        for tensor, copy in zip(tree.flatten(result)[1], copies, strict=False):
            _check_recomputed(tensor, copy, source)
        return result

    return checked


_patches = MonkeyPatches(_install)


@contextmanager
def check_writes() -> Iterator[None]:
    """Make backward raise if a tensor that was saved inside this block has been overwritten, by any means.

    The error names the tensor, the line that saved it and, if the write was a PyTorch call inside the block, that line.
    Backward itself may run after the block. Each saved tensor is copied, so this is a tool for debugging.

    Example:
        >>> x, scale = torch.ones(1, requires_grad=True), torch.tensor(3.0)
        >>> with gs.check_writes():
        ...     y = x * scale
        ...     _ = scale.data.mul_(10)
        >>> y.backward()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        graphsurgeon.GraphSurgeonError: `scale` was saved for backward at ..., and was then overwritten at ...
    """
    with ExitStack() as stack:
        if not _local.depth:
            stack.enter_context(_patches.installed())
            stack.enter_context(listening(_note_assignment))
            stack.enter_context(compiler_paused())
            stack.enter_context(saved_tensors_hooks(*_checking(_torch.saved_tensor_hooks())))
            stack.enter_context(_WriteWatcher())
        _local.depth += 1
        try:
            yield
        finally:
            _local.depth -= 1
