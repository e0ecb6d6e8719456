"""Noticing that a tensor which a run relied on is no longer what it was."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphsurgeon import _torch
from graphsurgeon._base.compare import difference, same_contents
from graphsurgeon._capture.record import Recording
from graphsurgeon._kernels.strides import exact_copy
from graphsurgeon._tape.names import join

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_lock = threading.Lock()
_listening = False
_Place = tuple[str, dict[str, Any], str, Any]  # A module's path, one of its tables, a key and its value.


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Fused optimizers write weights without a new `_version`."""
    if _watches:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        with _lock:
            for watch in _watches:
                watch.note_step(stepped)


class Watch:
    """Labelled tensors as they are now, and the places where modules keep them."""

    def __init__(self, tensors: dict[Any, Tensor], places: Sequence[_Place] = ()) -> None:
        global _listening
        self._labels, self._tensors = list(tensors), list(tensors.values())
        self._stamps = _stamps(self._tensors)
        self._places = places
        # Inference tensors count no writes, so only their contents tell.
        self._copies = [(label, t, exact_copy(t)) for label, t in tensors.items() if t.is_inference()]
        self._stepped: Any = None
        with _lock:
            _watches.add(self)
            if not _listening:
                _listening = True
                register_optimizer_step_post_hook(_after_step)

    def note_step(self, stepped: set[int]) -> None:
        if self._stepped is None:
            self._stepped = next((self._labels[i] for i, t in enumerate(self._tensors) if id(t) in stepped), None)

    def problem(self) -> tuple[Any, str] | None:
        """The label of a tensor that has changed, and what happened to it."""
        if self._stepped is not None:
            return self._stepped, "stepped by an optimizer"
        for what, now, then in zip(_EVENTS, _stamps(self._tensors), self._stamps, strict=True):
            if now != then:
                return next(label for label, a, b in zip(self._labels, now, then, strict=True) if a != b), what
        for owner, table, key, value in self._places:
            if table.get(key) is not value:
                return join(owner, key), "replaced"
        for label, tensor, copy in self._copies:
            if not same_contents(tensor, copy) if _torch.is_dense(tensor) else difference(tensor, copy, 0, 0):
                return label, "written"
        return None


_EVENTS = ("written", "given other data", "frozen or unfrozen")


def _stamps(tensors: list[Tensor]) -> tuple[list[Any], ...]:
    return _torch.versions(tensors), _torch.storage_ids(tensors), [tensor.requires_grad for tensor in tensors]


def watch_externals(recording: Recording) -> Watch:
    """Watch, by slot, the externals that a rerun would read, and by name the modules and weights that held them."""
    tape, externals = recording.tape, recording.state.externals
    tensors = {slot: tensor for slot, tensor in externals.items() if recording.values[slot] is tensor}
    used = {*map(id, externals.values()), *[id(node.module) for node in tape.nodes]}
    places = []
    for state in reversed(recording.state.modules):  # Children come before their parents.
        parameters, _, children = _torch.tables(state.module)
        for table in (parameters, children):
            for key, value in table.items():
                if id(value) in used and value is not None:
                    used.add(id(state.module))
                    places.append((tape.names.path(state.module), table, key, value))
        if id(state.module) in used:  # An edit of an op, by `gs.apply`, gives its module another `forward`.
            attributes = vars(state.module)
            places.append((tape.names.path(state.module), attributes, "forward", attributes.get("forward")))
    return Watch(tensors, places)
