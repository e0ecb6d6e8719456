"""The process-wide patches that show the recorder what no mode can see.

They are in place only while some thread records or edits, and do nothing in the other threads.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import user_line
from graphsurgeon._base.patching import MonkeyPatches, compiler_paused
from graphsurgeon._base.tracing import escape_any_trace, local
from graphsurgeon._base.tree import Tree
from graphsurgeon._runs.capture.contexts import function_starts
from graphsurgeon._runs.capture.recorder import Recorder

_wrapped_functions: set[type] = set()


@contextmanager
def recording_with(recorder: Recorder) -> Iterator[None]:
    outer = local.recorder
    # Optimized TorchScript would run fused kernels, which no mode sees.
    with _modules.installed(), _patches.installed(), compiler_paused(), torch.jit.optimized_execution(False):
        try:
            local.recorder = recorder
            yield
        finally:
            local.recorder = outer


def _install() -> None:
    call_module = getattr(nn.Module, _torch.MODULE_CALL)
    has_torch_function = torch.overrides.has_torch_function

    def module_call(module: nn.Module, /, *args: Tree, **kwargs: Tree) -> Tree:
        recorder = local.recorder
        call = call_module
        for editor in reversed(local.editors):
            call = functools.partial(editor.module_call, call)
        if recorder is None:
            result = call(module, *args, **kwargs)
        else:
            result = recorder.boundaries.module_call(call, module, args, kwargs)
        for editor in reversed(local.editors):
            editor.returned(module, result)
        return result

    def has_other_torch_function(tensors: Iterable[object]) -> bool:
        # Attention layers leave their fast path under any function mode, and its padded positions differ.
        recorder, is_layer = local.recorder, sys._getframe(1).f_globals["__name__"].startswith("torch.nn.modules.")
        if is_layer and any([editor.needs_children for editor in local.editors]):
            return True
        if recorder is None or not is_layer:
            return has_torch_function(tensors)
        with _torch.without_function_mode(recorder):
            return has_torch_function(tensors)

    _modules.set(nn.Module, _torch.MODULE_CALL, module_call)
    if "torch._dynamo" in sys.modules:  # After `module.compile()`, calls would go around the patch above.
        _modules.set(nn.Module, _torch.COMPILED_CALL, property(lambda _: None, _keep_compiled))
    _modules.set(torch.overrides, "has_torch_function", has_other_torch_function)
    _modules.set(_torch.CheckpointFrame, "__init__", _resuming_edits(_torch.CheckpointFrame.__init__))


def _keep_compiled(module: nn.Module, call: Callable[..., Tree] | None) -> None:
    vars(module)[_torch.COMPILED_CALL] = call


def _install_for_recording() -> None:
    _patches.set(function_starts(), "hear", _function_starts)
    _patches.set(threading.Thread, "start", _noting_threads(threading.Thread.start))
    _patches.set(ThreadPoolExecutor, "submit", _noting_threads(ThreadPoolExecutor.submit))
    _patches.set(torch, "manual_seed", _noting_seeds(torch.manual_seed))
    for owner, name in _torch.device_controls():
        _patches.set(owner, name, _escaping(getattr(owner, name), name))
    _patches.undo.append(_wrapped_functions.clear)


_modules, _patches = MonkeyPatches(_install), MonkeyPatches(_install_for_recording)
seeing_module_calls = _modules.installed


def _escaping(function: Callable[..., object], name: str) -> Callable[..., object]:
    def noted(*args: object, **kwargs: object) -> object:
        escape_any_trace(f"controls a device's streams or graphs with `{name}`, which passes by the dispatcher")
        return function(*args, **kwargs)

    return noted


def _function_starts(ctx: _torch.AutogradNode) -> None:
    """`Function.apply` makes its context first, while the caller's grad mode still shows, and then looks up `forward`.

    `apply` itself cannot be patched: users keep it under other names, and from torch 2.14 it is native.
    """
    recorder = local.recorder
    if recorder is None or recorder.builder.depth:
        return
    function = _torch.function_of(ctx)
    if _torch.is_checkpoints_own(function):
        return
    with _patches.lock:
        if function not in _wrapped_functions:
            _wrapped_functions.add(function)
            _patches.set(function, "forward", staticmethod(_recorded(function.forward)))
    recorder.function_starts(ctx)


def _recorded(forward: Callable[..., Tree]) -> Callable[..., Tree]:
    @functools.wraps(forward)
    def recorded(*args: Tree, **kwargs: Tree) -> Tree:
        recorder = local.recorder
        if recorder is None or recorder.starting is None:
            return forward(*args, **kwargs)
        return recorder.function_call(forward, args, kwargs)

    return recorded


def _resuming_edits(start: Callable[..., None]) -> Callable[..., None]:
    """Backward runs a checkpointed block again, and has to find the edits that were in force."""

    def resumed(frame: _torch.CheckpointFrame, recompute: Callable[..., Tree], *args: object, **kwargs: object) -> None:
        for editor in reversed(local.editors):
            recompute = editor.resumed(recompute, is_outermost=editor is local.editors[0])
        start(frame, recompute, *args, **kwargs)

    return resumed


def _noting_seeds(manual_seed: Callable[[int], object]) -> Callable[[int], object]:
    @functools.wraps(manual_seed)
    def noted(seed: int) -> object:
        if local.recorder is not None:
            local.recorder.builder.tape.seeded_at = user_line()
        return manual_seed(seed)

    return noted


def _noting_threads(start: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(start)
    def noted(*args: object, **kwargs: object) -> object:
        if local.recorder is not None:
            local.recorder.builder.uses_threads = True
        return start(*args, **kwargs)

    return noted
