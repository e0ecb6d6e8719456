"""Noticing that a tensor which a run relied on is no longer what it was."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphsurgeon import _torch
from graphsurgeon._capture.record import Recording
from graphsurgeon._graph.names import join
from graphsurgeon._reuse.compare import difference

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_lock = threading.Lock()
_listening = False


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimizers write weights without a new `_version`."""
    if _watches:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        with _lock:
            for watch in _watches:
                watch.note_step(stepped)


class Watch:
    """Labelled tensors as they are now, and the places where modules keep them."""

    def __init__(self, tensors: Iterable[tuple[Any, Tensor]], places: Iterable[tuple[str, dict[str, Any], str]] = ()) -> None:
        global _listening
        self._tensors = [(label, tensor, _stamp(tensor)) for label, tensor in tensors]
        self._places = [(label, table, key, table.get(key)) for label, table, key in places]
        # Inference tensors count no writes, but a write ends their sharing with a lazy copy.
        self._copies = [(label, t, _torch.lazy_clone(t)) for label, t, _ in self._tensors if t.is_inference()]
        self._stepped: Any = None
        with _lock:
            _watches.add(self)
            if not _listening:
                _listening = True
                register_optimizer_step_post_hook(_after_step)

    def note_step(self, stepped: set[int]) -> None:
        if self._stepped is None:
            self._stepped = next((label for label, tensor, _ in self._tensors if id(tensor) in stepped), None)

    def problem(self) -> tuple[Any, str] | None:
        """The label of a tensor that has changed, and what happened to it."""
        if self._stepped is not None:
            return self._stepped, "stepped by an optimizer"
        for label, tensor, stamp in self._tensors:
            if (now := _stamp(tensor)) != stamp:
                return label, next(what for what, a, b in zip(_EVENTS, now, stamp, strict=True) if a != b)
        for label, table, key, value in self._places:
            if table.get(key) is not value:
                return label, "replaced"
        for label, tensor, copy in self._copies:
            if not _torch.is_copy_on_write(tensor) and difference(tensor, copy, 0, 0):
                return label, "written"
        return None


_EVENTS = ("written", "given other data", "frozen or unfrozen")


def _stamp(tensor: Tensor) -> tuple[int, int, bool]:
    return _torch.version(tensor), _torch.storage_id(tensor), tensor.requires_grad


def watch_externals(recording: Recording) -> Watch:
    """Watch, by slot, the externals that a rerun would read, and by name the modules and weights that held them."""
    tape, origins = recording.tape, recording.state.origins
    tensors = [(slot, origin.tensor) for slot, origin in origins.items() if recording.values[slot] is origin.tensor]
    used = {id(origin.tensor) for origin in origins.values()}
    used.update(id(node.module) for node in tape.nodes)
    places = []
    for state in reversed(recording.state.modules):  # Children come before their parents.
        parameters, _, children = _torch.tables(state.module)
        for table in (parameters, children):
            for key, value in table.items():
                if id(value) in used and value is not None:
                    used.add(id(state.module))
                    places.append((join(tape.names.path(state.module), key), table, key))
    return Watch(tensors, places)
