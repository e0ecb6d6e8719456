"""Process-wide patches that are in place only while some thread needs them."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

_every: list["MonkeyPatches"] = []
_NONE = object()
Blocks = tuple[object, ...]  # A token for each open block that needs the patches.


class MonkeyPatches:
    """Process-wide changes that `install` makes when a first block needs them, undone when the last one ends."""

    def __init__(self, install: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.undo: list[Callable[[], Any]] = []  # After an interrupt, one may be called twice.
        self.blocks: dict[int, Blocks] = {}  # By thread.
        self.spots: list[tuple[Any, str, Any]] = []  # What is patched now, each with its own value or `_NONE`.
        self._install, self._is_installed = install, False
        _every.append(self)

    @contextmanager
    def installed(self) -> Iterator[None]:
        thread, block = threading.get_ident(), object()
        try:
            self.hold(thread, (*self.blocks.get(thread, ()), block))
            yield
        finally:  # If its `__exit__` was cut short, this runs at any later time, and must spare the blocks of then.
            self.hold(thread, tuple([other for other in self.blocks.get(thread, ()) if other is not block]))

    def hold(self, thread: int, blocks: Blocks) -> None:
        """Calling it again finishes what an interrupt cut short."""
        with self.lock:
            self.blocks[thread] = blocks
            if not blocks:
                del self.blocks[thread]
            if self.blocks and self._is_installed:
                return
            self._is_installed = False
            while self.undo:
                self.undo[-1]()
                self.undo.pop()
            self.spots.clear()
            if self.blocks:
                self._install()
                self._is_installed = True

    def set(self, owner: object, name: str, replacement: object) -> None:
        own = vars(owner)
        self.undo.append(partial(setattr, owner, name, own[name]) if name in own else partial(_remove, owner, name))
        self.spots.append((owner, name, own.get(name, _NONE)))
        setattr(owner, name, replacement)


def _remove(owner: object, name: str) -> None:
    with suppress(AttributeError):
        delattr(owner, name)


def unpatched(owner: object, table: dict[str, Any]) -> dict[str, Any]:
    """`table`, which has the attributes of `owner`, as it is without our patches."""
    old = {name: value for patches in _every for other, name, value in patches.spots if other is owner}
    return {name: value for name, value in (table | old).items() if value is not _NONE} if old else table


def held_patches() -> list[Blocks]:
    thread = threading.get_ident()
    return [patches.blocks.get(thread, ()) for patches in _every]


def hold_patches(held: list[Blocks]) -> None:
    for patches, blocks in zip(_every, held, strict=False):
        patches.hold(threading.get_ident(), blocks)


def _pause_compiler() -> None:
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        _compiler.undo.append(partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None))


def _pause_collector() -> None:
    if gc.isenabled():
        _collector.undo.append(gc.enable)
        gc.disable()


_collector = MonkeyPatches(_pause_collector)
# A recording makes thousands of objects that all stay alive. Scanning them took a fifth of its time.
collector_paused = _collector.installed
_compiler = MonkeyPatches(_pause_compiler)
# Dynamo gives up for good on a function that it first meets under a dispatch mode, so it must not meet any.
compiler_paused = _compiler.installed
