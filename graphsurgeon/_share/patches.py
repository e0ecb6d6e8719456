"""What no mode shows: custom Functions, checkpoints, and the check by which attention layers choose a fused path."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import MonkeyPatches, compiler_paused
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._share.call import Call, hidden
from graphsurgeon._share.kernel import Pending, mapped, whole
from graphsurgeon._share.rows import Rows
from graphsurgeon._share.shared import Cell, Shared
from graphsurgeon._torch import wrappers

_wrapped: set[type] = set()


@interruptible
def during(call: Call, fn: Callable[..., Tree], args: Any, kwargs: dict[str, Any]) -> Tree:
    with _patches.installed(), compiler_paused(), call.running():
        return fn(*args, **kwargs)


def _install() -> None:
    has_torch_function, start = torch.overrides.has_torch_function, _torch.BackwardCFunction.__init__

    def has_other_torch_function(tensors: Iterable[object]) -> bool:
        # A layer leaves its fused path for shared rows alone. An encoder never does: its padded positions would differ.
        caller = sys._getframe(1)
        while caller.f_back is not None and caller.f_globals["__name__"].startswith("graphsurgeon."):
            caller = caller.f_back
        if local.sharing is None or not caller.f_globals["__name__"].startswith("torch.nn.modules."):
            return has_torch_function(tensors)
        if caller.f_code is nn.TransformerEncoder.forward.__code__:
            tensors = [each for each in tensors if type(each) is not Shared]
        with _torch.without_function_mode(local.sharing):
            return has_torch_function(tensors)

    def function_starts(ctx: Any, *args: Any) -> None:
        _function_starts(ctx)
        start(ctx, *args)

    _patches.set(torch.overrides, "has_torch_function", has_other_torch_function)
    _patches.set(_torch.BackwardCFunction, "__init__", function_starts)
    _patches.set(*wrappers.TRACKER_HOOK, _on_rows(getattr(*wrappers.TRACKER_HOOK)))
    _patches.set(*wrappers.checkpoint_patch(_on_the_same_rows))
    _patches.undo.append(_wrapped.clear)


_patches = MonkeyPatches(_install)


def _on_rows(register: Callable[..., Any]) -> Callable[..., Any]:
    def on_rows(tensors: Iterable[Tensor], hook: Callable[..., None]) -> Any:
        values = [each.cell.get() if type(each) is Shared else each for each in tensors]
        return register([v.data if isinstance(v, Rows) else v for v in values if not isinstance(v, Pending)], hook)

    return on_rows


def _function_starts(ctx: Any) -> None:
    """`apply` has made its context, under the caller's grad mode, and is about to look up `forward`."""
    if (call := local.sharing) is None:
        return
    function, call.had_grad = _torch.function_of(ctx), torch.is_grad_enabled()
    with _patches.lock:
        if function not in _wrapped and not _torch.is_checkpoints_own(function):
            _wrapped.add(function)
            _patches.set(function, "forward", staticmethod(_applied_again(function, function.forward)))


def _applied_again(function: Any, forward: Callable[..., Tree]) -> Callable[..., Tree]:
    """By now `apply` has taken the stand-ins for constants. So it is applied again, inside, to real tensors.

    The results go out in stand-ins, on which the outer `apply` can set what history it likes.
    """

    @functools.wraps(forward)
    def again(*args: Any, **kwargs: Any) -> Tree:
        call = local.sharing
        if call is None or not any([type(each) is Shared for each in (*args, *kwargs.values())]):
            return forward(*args, **kwargs)
        is_context = bool(args) and isinstance(args[0], _torch.BackwardCFunction)
        applied = _torch.function_of(args[0]) if is_context else function
        with torch.set_grad_enabled(call.had_grad), _torch.forward_ad_enabled(True):
            if wrappers.only_orders_work(applied):
                return _passed_through(call, applied, args[is_context:])
            args, kwargs = call.made_whole(applied.__name__, _why(applied), (args[is_context:], kwargs))
            result = applied.apply(*args, **kwargs)
            with _torch.no_function_modes():
                return mapped(result, hidden, Tensor) if isinstance(result, (Tensor, tuple)) else result

    return again


def _why(function: Any) -> str:
    if function is torch.utils.checkpoint.CheckpointFunction:
        return "a reentrant checkpoint gets whole tensors; pass `use_reentrant=False`"
    return "a custom Function gets whole tensors"


def _passed_through(call: Call, function: Any, args: Any) -> Tree:
    """For a Function that returns its tensors as they are."""
    with _torch.no_function_modes():
        cells = [each.cell if type(each) is Shared else None for each in args]
        values = [each if cell is None else cell.get() for each, cell in zip(args, cells, strict=True)]
        results = iter(
            function.apply(
                *(v.data if isinstance(v, Rows) else whole(v) if c else v for v, c in zip(values, cells, strict=True))
            )
        )
        return tuple(
            call.dispatcher.held(Cell(value.with_data(next(results)), cell.strides))
            if cell and isinstance(value, Rows)
            else hidden(next(results))
            for value, cell in zip(values, cells, strict=True)
            if cell or isinstance(value, Tensor)
        )


def _on_the_same_rows(block: wrappers.Block, args: tuple[Any, ...]) -> tuple[wrappers.Block, tuple[Any, ...]]:
    """The checkpoint keeps only the distinct rows of its inputs, and the block runs again as part of the same call."""
    if (call := local.sharing) is None:
        return block, args
    call.has_checkpoints, state, kept, forms = True, (call.seeds.has_started, call.seeds.follows), list(args), {}
    with _torch.no_function_modes():
        raw = [i for i, each in enumerate(args) if call.seeds.is_raw(each)]
        for i, each in enumerate(args):
            value = each.cell.get() if type(each) is Shared else None
            if isinstance(value, Rows):
                kept[i], forms[i] = value.data, (value.with_data(None), each.cell.strides)
            elif isinstance(value, Tensor):
                kept[i] = value

    def run(*given: Any, **kwargs: Any) -> None:
        inputs, (call.seeds.has_started, call.seeds.follows) = list(given), state
        with _torch.no_function_modes():
            for i in raw:
                call.seeds.add(given[i])
            for i, (form, strides) in forms.items():
                inputs[i] = call.dispatcher.held(Cell(form.with_data(given[i]), strides))
        block(*inputs, **kwargs)

    return lambda *given, **kwargs: during(call, run, given, kwargs), tuple(kept)
