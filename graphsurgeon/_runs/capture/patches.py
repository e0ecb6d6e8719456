"""The process-wide patches that show module calls to the recorder and the editors, and threads, seeds and streams.

They are in place only while some thread records or edits, and do nothing in the other threads.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import user_line
from graphsurgeon._base.patching import MonkeyPatches, compiler_paused
from graphsurgeon._base.tracing import escape_any_trace, local
from graphsurgeon._base.tree import Tree
from graphsurgeon._runs.capture.blind_spots import covering_blind_spots
from graphsurgeon._runs.capture.recorder import Recorder


@contextmanager
def seeing_module_calls() -> Iterator[None]:
    with _modules.installed(), covering_blind_spots():
        yield


@contextmanager
def recording_with(recorder: Recorder) -> Iterator[None]:
    outer = local.recorder
    # Optimized TorchScript would run fused kernels, which no mode sees.
    with seeing_module_calls(), _patches.installed(), compiler_paused(), torch.jit.optimized_execution(False):
        try:
            local.recorder = recorder
            yield
        finally:
            local.recorder = outer


def _install() -> None:
    call_module = getattr(nn.Module, _torch.MODULE_CALL)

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

    _modules.set(nn.Module, _torch.MODULE_CALL, module_call)
    if "torch._dynamo" in sys.modules:  # After `module.compile()`, calls would go around the patch above.
        _modules.set(nn.Module, _torch.COMPILED_CALL, property(lambda _: None, _keep_compiled))
    _modules.set(_torch.CheckpointFrame, "__init__", _resuming_edits(_torch.CheckpointFrame.__init__))


def _keep_compiled(module: nn.Module, call: Callable[..., Tree] | None) -> None:
    vars(module)[_torch.COMPILED_CALL] = call


def _install_for_recording() -> None:
    _patches.set(threading.Thread, "start", _noting_threads(threading.Thread.start))
    _patches.set(ThreadPoolExecutor, "submit", _noting_threads(ThreadPoolExecutor.submit))
    _patches.set(torch, "manual_seed", _noting_seeds(torch.manual_seed))
    for owner, name in _torch.device_controls():
        _patches.set(owner, name, _escaping(getattr(owner, name), name))


_modules, _patches = MonkeyPatches(_install), MonkeyPatches(_install_for_recording)


def _escaping(function: Callable[..., object], name: str) -> Callable[..., object]:
    def noted(*args: object, **kwargs: object) -> object:
        escape_any_trace(f"controls a device's streams or graphs with `{name}`, which passes by the dispatcher")
        return function(*args, **kwargs)

    return noted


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
