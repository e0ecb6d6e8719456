"""Process-wide patches that are in place only while some thread needs them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


class Patches:
    def __init__(self, install: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.undo = ExitStack()
        self._install, self._users = install, 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with self.lock:
                self._users += 1
                if self._users == 1:
                    self._install()
            yield
        finally:
            with self.lock:
                self._users -= 1
                if not self._users:
                    self.undo.close()

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, replacement)


def _pause_compiler() -> None:
    if "torch._dynamo" in sys.modules:
        _compiler.undo.enter_context(torch.compiler.set_stance("force_eager"))


_compiler = Patches(_pause_compiler)
# Dynamo gives up for good on a function that it first meets under a dispatch mode, so it must not meet any.
compiler_paused = _compiler.installed
