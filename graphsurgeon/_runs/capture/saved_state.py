"""The state that a call saw: enough to undo the call, or to make it again."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.backup import Backup
from graphsurgeon._base.randomness import Draw, RandomState, take_back
from graphsurgeon._runs.capture.geometry import Geometry, geometry_of


class ModuleState:
    """One module's attributes, weights, buffers and children, by reference."""

    __slots__ = ("attributes", "buffers", "children", "module", "parameters")

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.attributes = vars(module).copy()
        parameters, buffers, children = tables_of(module)
        self.parameters, self.buffers, self.children = parameters.copy(), buffers.copy(), children.copy()

    def restore(self) -> None:
        """Put back buffers, tensor attributes and the training flag.

        Where a tensor was replaced, the other attributes go back too: a cache and its length belong together.
        """
        attributes, buffers = vars(self.module), tables_of(self.module)[1]
        if _tensors_differ(attributes, self.attributes) or _tensors_differ(buffers, self.buffers):
            for now, then in ((attributes, self.attributes), (buffers, self.buffers)):
                now.update(then)
                for name in now.keys() - then.keys():
                    del now[name]
        if "training" in attributes:  # A TorchScript module keeps its own.
            attributes["training"] = self.attributes["training"]


def _tensors_differ(a: dict[str, Any], b: dict[str, Any]) -> bool:
    values = ((a.get(name), b.get(name)) for name in a.keys() | b.keys())
    return any(x is not y and (isinstance(x, Tensor) or isinstance(y, Tensor)) for x, y in values)


class Unwritten(NamedTuple):
    """An external tensor before the call wrote to it."""

    tensor: Tensor
    storage: int
    geometry: Geometry
    requires_grad: bool
    version: int


class SavedState:
    """The modules, generators and outside tensors as a call found them, to undo the call or make it again."""

    def __init__(self) -> None:
        self.random = RandomState()
        self.draws: list[Draw] = []
        self.modules: list[ModuleState] = []
        self.externals: dict[int, Tensor] = {}  # By slot, like the next two.
        self.histories: dict[int, Tensor] = {}  # For non-leaves: a clone with the history that a write would replace.
        self.origins: dict[int, Unwritten] = {}
        self._slots_on: dict[int, list[int]] = {}
        self.before = Backup()  # The storages that the call touched.

    def add_modules(self, modules: Iterable[nn.Module]) -> None:
        self.modules += map(ModuleState, modules)

    def add_external(self, slot: int, tensor: Tensor, storage: int) -> None:
        self.externals[slot] = tensor
        self._slots_on.setdefault(storage, []).append(slot)
        if not _torch.is_leaf(tensor):
            with _torch.no_dispatch_modes(), torch.enable_grad():
                self.histories[slot] = tensor.clone()
        if storage in self.before.copies:
            self._note_origin(slot, storage)

    def has_history_on(self, storage: int) -> list[int]:
        return [slot for slot in self._slots_on.get(storage, ()) if slot in self.histories]

    def _note_origin(self, slot: int, storage: int) -> None:
        tensor = self.externals[slot]
        self.origins[slot] = Unwritten(
            tensor, storage, geometry_of(tensor), tensor.requires_grad, _torch.version(tensor)
        )

    def save_contents(self, storage: int, tensor: Tensor) -> None:
        if storage not in self.before.copies and _torch.is_dense(tensor):
            with _torch.no_dispatch_modes():
                self.before.save(tensor)
            for slot in self._slots_on.get(storage, ()):
                self._note_origin(slot, storage)

    def copies(self, slots: Iterable[int]) -> dict[int, Tensor]:
        """Private stand-ins for written externals as they were, sharing memory where those did."""
        storages: dict[int, torch.UntypedStorage] = {}
        made = {}
        for slot in slots:
            origin = self.origins[slot]
            if origin.storage not in storages:
                storages[origin.storage] = self.before.copies[origin.storage].clone()
            with torch.inference_mode(origin.tensor.is_inference()), torch.enable_grad():
                made[slot] = copy = origin.geometry.on(storages[origin.storage])
                if origin.requires_grad:
                    made[slot] = self.histories.get(slot, origin.tensor).clone()  # Gradients reach the original.
                    made[slot].data = copy
        return made

    def roll_back(self, storages: frozenset[int], own_draws: bool = False) -> None:
        """Undo what the call did to modules, to generators and to `storages`. `own_draws` spares other threads'."""
        self.before.restore(storages)
        for origin in self.origins.values():
            if origin.storage in storages:
                _torch.set_version(origin.tensor, origin.version)
                if (
                    not origin.requires_grad
                    and not _torch.is_leaf(origin.tensor)
                    and _torch.view_base(origin.tensor) is None
                ):
                    origin.tensor.detach_()  # The write gave it a history.
                if _torch.is_leaf(origin.tensor) and origin.tensor.requires_grad != origin.requires_grad:
                    origin.tensor.requires_grad_(origin.requires_grad)
        for module in self.modules:
            module.restore()
        if own_draws and threading.active_count() > 1:
            take_back(self.draws)
        else:
            self.random.restore()

    @contextmanager
    def revisited(self, more: dict[int, Tensor]) -> Iterator[dict[int, Tensor]]:
        """For one block, give modules and generators the state that the call saw, with copies for buffers.

        Yields the copy that stands in for each buffer and each tensor that the call wrote, by the original's id.
        """
        stand_ins = {id(self.origins[slot].tensor): copy for slot, copy in self.copies(self.origins).items()}
        stand_ins.update(more)
        present = [ModuleState(state.module) for state in self.modules]
        try:
            for state in self.modules:
                state.restore()
                buffers = tables_of(state.module)[1]
                for name, buffer in buffers.items():
                    if buffer is not None:
                        if id(buffer) not in stand_ins:
                            stand_ins[id(buffer)] = self._copy_of_unused(buffer)
                        buffers[name] = stand_ins[id(buffer)]
            with self.random.replayed():
                yield stand_ins
        finally:
            for state in present:
                state.restore()

    def _copy_of_unused(self, buffer: Tensor) -> Tensor:
        """No node met this buffer, but code that escapes the recorder may have written it."""
        saved = self.before.copies.get(_torch.storage_id(buffer))
        return buffer.clone() if saved is None else geometry_of(buffer).on(saved.clone())
