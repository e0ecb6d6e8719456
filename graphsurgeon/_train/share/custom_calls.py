"""What no mode shows: custom Functions, checkpoints, and the hooks of FLOP counters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._runs.capture.stand_ins import StandIns
from graphsurgeon._train.share.call import SharedCall, hidden, ordinary
from graphsurgeon._train.share.kernel import Postponed, mapped, whole
from graphsurgeon._train.share.rows import Rows
from graphsurgeon._train.share.shared import Cell, Shared


@interruptible
def during(call: SharedCall, fn: Callable[..., Tree], args: Any, kwargs: dict[str, Any]) -> Tree:
    with _patches.installed(), _stand_ins.handed_out(), call.running():
        return fn(*args, **kwargs)


def _install() -> None:
    _patches.set(*wrappers.TRACKER_HOOK, _on_rows(getattr(*wrappers.TRACKER_HOOK)))
    _patches.set(*wrappers.checkpoint_patch(_on_the_same_rows))


_patches = MonkeyPatches(_install)


def _on_rows(register: Callable[..., Any]) -> Callable[..., Any]:
    def on_rows(tensors: Iterable[Tensor], hook: Callable[..., None]) -> Any:
        values = [each.cell.get() if type(each) is Shared else each for each in tensors]
        return register([v.data if isinstance(v, Rows) else v for v in values if not isinstance(v, Postponed)], hook)

    return on_rows


def _applied(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    if (call := local.sharing) is None:
        args, kwargs = tree_map_only(Shared, ordinary, (args, kwargs))
    elif wrappers.only_orders_work(function):
        return _passed_through(call, function, args)
    else:
        args, kwargs = call.made_whole(function.__name__, _why(function), (args, kwargs))
    result = function.apply(*args, **kwargs)
    with _torch.no_function_modes():
        return mapped(result, hidden, Tensor) if isinstance(result, (Tensor, tuple)) else result


def _for_torchscript(value: Tree) -> Tree:
    return local.sharing.made_whole("TorchScript", "it needs ordinary tensors", value)


_stand_ins = StandIns(Shared, lambda: local.sharing, _applied, _for_torchscript)


def _why(function: Any) -> str:
    if function is torch.utils.checkpoint.CheckpointFunction:
        return "a reentrant checkpoint gets whole tensors; pass `use_reentrant=False`"
    return "a custom Function gets whole tensors"


def _passed_through(call: SharedCall, function: Any, args: Any) -> Tree:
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
