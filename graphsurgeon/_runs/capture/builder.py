"""The tape while it grows: which slot each live tensor stands for, and what the kernels did to them."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.backends import attention_backends
from graphsurgeon._base.errors import GraphSurgeonError, Source, is_user_file, user_line
from graphsurgeon._base.modes import Modes, current_modes, is_checkpoints
from graphsurgeon._base.randomness import Draw
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.autograd.timeline import Scope, Timeline
from graphsurgeon._graphs.kernels.audit import Audit, Kernels
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.tape.names import ModuleNames, reachable
from graphsurgeon._graphs.tape.tape import BOUNDARY, Kind, Node, Place, Tape, meta_of
from graphsurgeon._runs.capture.saved_state import SavedState
from graphsurgeon._runs.capture.unseen import UnseenLog

_LITERALS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.empty.memory_format)
_LIMIT = "GRAPHSURGEON_MAX_OPS"


def _max_ops() -> int:
    text = os.environ.get(_LIMIT, "250000")
    if not text.isdecimal():
        raise GraphSurgeonError(f"The environment variable {_LIMIT} must be a whole number, and is {text!r}.")
    return int(text)


class Builder(Audit):
    """The tape of a call in progress, with the tensor in each slot and the effects of the kernels so far."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.is_undone = False  # If so it stops at its first escape, before that can do anything irreversible.
        self.stopped_by: str | None = None
        self.serves_reruns = True
        self.active = False
        self._ops_left = _max_ops()
        self.state = SavedState()
        self.values: list[Tensor] = []
        self.results: dict[int, Kernels] = {}
        self.slot_of: dict[int, int] = {}  # By the id of the object that the user's code holds.
        self.module: nn.Module | None = None
        self.scope: Scope | None = None  # That call of it.
        self.timeline = Timeline()
        self.source = user_line()  # The line that called `module`.
        self.depth = 0  # Above zero inside a node, where calls are no longer nodes.
        self.uses_threads = False
        self.older: set[int] = set()  # Written storages that are older than the call, unless they are private.
        self.statistics: set[int] = set()
        self.hidden_reads: dict[int, Node] = {}  # Externals that custom Functions used without receiving them.
        self.private = {_torch.storage_id(copy) for copy in stand_ins.values()}  # Storages that only this call has.
        self.current: Node | None = None
        self._stand_ins = stand_ins
        self._alive: list[Any] = []  # So that no other tensor gets their ids.
        self._detached: set[int] = set()
        self.borrowed: list[tuple[Tensor, Tensor]] = []  # Tensors on NumPy's memory, each with a copy.
        self._modes: dict[tuple[Any, ...], Modes] = {}
        self._regions: dict[Any, int] = {}
        self._ambient_hooks = _torch.saved_tensor_hooks()
        self.tape = Tape(ModuleNames(), self.modes(), attention_backends())
        self._unseen = UnseenLog(self.tape.unseen, self.slot_of)

    def modes(self, attention: bool = False, backends: tuple[Any, ...] | None = None) -> Modes:
        modes = self._modes.get(now := current_modes(attention, backends))
        if modes is None:
            modes = Modes(*now)
            # Checkpointing changes no result, and its hooks serve one call only. Outer hooks are the caller's.
            if modes.saved_hooks == self._ambient_hooks:
                modes = modes._replace(saved_hooks=None)
            elif is_checkpoints(modes.saved_hooks):
                region = self._regions.setdefault(modes.saved_hooks, len(self._regions))
                modes = modes._replace(saved_hooks=None, region=region)
            modes = self._modes[now] = self._modes.setdefault(modes, modes)
        return modes

    def escape(self, what: str, source: Source | None = None) -> None:
        """Note the first thing that the call does which the tape cannot repeat."""
        if self.tape.escape is None:
            layer = "" if self.module is None else self.tape.names.path(self.module)
            source = source or user_line()
            self.tape.escape = f"`{layer}` ({source}) {what}" if layer else f"{source} {what}"
        if self.is_undone:
            self.stopped_by = self.tape.escape
            raise Escaped(self.tape.escape)

    def note_error(self, node: Node) -> None:
        """An op raised. If the call goes on, its code caught the error, and that is a branch without a guard."""
        is_undone, self.is_undone = self.is_undone, False
        self.escape(f"catches an error from `{node.name}`")
        self.is_undone = is_undone

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run a block that is no part of the tape."""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def start(self, kind: Kind, name: str, attention: bool = False) -> Node:
        return Node(kind, name, self.modes(attention), self.module, self.scope, self.line(2))

    def line(self, skip: int) -> Source:
        """`user_line`, but it stops at the module call in progress, whose line is known."""
        frame: Any = sys._getframe(skip)
        while frame is not None:
            code = frame.f_code
            if code.co_name == "module_call" and self.module is not None:
                break
            if is_user_file[code.co_filename]:
                return tuple.__new__(Source, (code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return self.source

    def add(self, node: Node, outputs: Sequence[Tensor]) -> None:
        tape, values = self.tape, self.values
        node.index = index = len(tape.nodes)
        tape.nodes.append(node)
        if outputs:
            self._ops_left -= node.kind is not BOUNDARY
            if self._ops_left < 0:
                self._refuse()
            node.outputs = range(len(values), len(values) + len(outputs))
            for tensor in outputs:
                values.append(tensor)
                tape.producers.append(index)
                tape.metas.append(meta_of(tensor))
                tape.storages.append(_torch.storage_id(tensor))

    def _refuse(self) -> None:
        what = f"runs over {_max_ops():,} ops, the limit that the environment variable {_LIMIT} sets"
        self.escape(what)  # A rewritten module falls back.
        raise GraphSurgeonError(f"The call at {user_line()} {what}. Trace one step of its loop, or raise the limit.")

    def add_passing(self, node: Node) -> None:
        """Add a boundary whose outputs are its inputs."""
        tape, values = self.tape, self.values
        node.index = index = len(tape.nodes)
        tape.nodes.append(node)
        node.outputs = range(len(values), len(values) + len(node.inputs))
        for slot in node.inputs:
            values.append(values[slot])
            tape.producers.append(index)
            tape.metas.append(tape.metas[slot])
            tape.storages.append(tape.storages[slot])

    def add_renaming(self, place: Place, modes: Modes, template: Template, slot: int) -> int:
        """Add a boundary for one tensor, and return its new slot."""
        node = Node(BOUNDARY, place.role, modes, self.module, self.scope, self.source)
        node.place, node.result, node.inputs = place, template, (slot,)
        self.add_passing(node)
        return node.outputs[0]

    def replace(self, slot: int, tensor: Tensor) -> None:
        """Make `slot` hold a changed value."""
        self._alive.append(self.values[slot])
        self.values[slot], self.slot_of[id(tensor)] = tensor, slot
        self.tape.metas[slot], self.tape.storages[slot] = meta_of(tensor), _torch.storage_id(tensor)

    def slots(self, tensors: Sequence[Tensor]) -> list[int]:
        slot_of = self.slot_of
        return [slot_of[id(tensor)] if id(tensor) in slot_of else self._external(tensor) for tensor in tensors]

    def _external(self, met: Tensor) -> int:
        tensor = self._stand_ins.get(id(met), met)
        if id(tensor) not in self.slot_of:
            if isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer)):
                raise LazyTensor
            tape, storage = self.tape, _torch.storage_id(tensor)
            slot = self.slot_of[id(tensor)] = len(self.values)
            self.values.append(tensor)
            tape.producers.append(-1)
            tape.metas.append(meta_of(tensor))
            tape.storages.append(storage)
            self.state.add_external(slot, tensor, storage)
            if tape.unseen and id(met) not in tape.names.tensors:
                self._unseen.met(slot, storage)
            if (label := self.tape.names.tensors.get(id(met))) is not None:
                self.tape.labels[slot] = label
            elif storage in self.born or storage in self._detached:
                self.escape("uses a tensor made by no torch function, as by `Variable`, `Parameter` or `as_subclass`")
            elif self.uses_threads and storage not in self.private:
                self.escape("uses a tensor that another thread may have made")
            if type(tensor) is not nn.Parameter and _torch.has_own_dispatch(tensor):
                self.escape(f"uses a {type(tensor).__name__}, whose memory we cannot follow")
        slot = self.slot_of[id(met)] = self.slot_of[id(tensor)]
        return slot

    def is_held_by(self, thing: object) -> bool:
        """Whether it leads to a value that this call made."""
        slots = (self.slot_of.get(id(found)) for _, found in reachable([("", thing)]))
        return any(slot is not None and self.tape.producers[slot] >= 0 for slot in slots)

    def finish_node(self, node: Node) -> None:
        """Take the effects of the kernels that just ran."""
        if self.costs:
            node.costs, self.costs = self.costs, []
        if self.draws:
            node.draws, self.draws = self.draws, []
        if not (self.written or self.updated):
            return
        storages = self.tape.storages
        written, updated = (set(map(_torch.storage_id, tensors)) for tensors in (self.written, self.updated))
        self.written, self.updated = [], []
        node.writes = [slot for slot in node.inputs if storages[slot] in written or storages[slot] in updated]
        if node.name == "batch_norm":  # Any other node may go on to read what its kernel updated.
            node.hidden_writes = [slot for slot in node.writes if storages[slot] not in written]
        unexpected = (written | updated) - {storages[slot] for slot in node.inputs}
        if unexpected - self.born - self.private or (
            unexpected and node.kind is not Kind.OP and unexpected & {*storages}
        ):
            self.escape("writes to a tensor that is not among its arguments", node.source)

    def find_hidden_reads(self, node: Node, kernels: Kernels) -> None:
        """Look for tensors that a custom Function used without receiving them."""
        own = {id(tensor) for tensor in kernels.inputs}
        for kernel in kernels.kernels:
            for tensor in tree.flatten((kernel.args, kernel.kwargs))[1]:
                slot = self.slot_of.get(id(tensor))
                if id(tensor) in own:
                    continue
                if slot is not None and self.tape.producers[slot] >= 0:
                    self.escape(f"calls `{node.name}`, which uses a value that it does not take as an argument")
                elif slot is not None or _torch.storage_id(tensor) not in self.born:
                    self.hidden_reads[self.slots([tensor])[0]] = node
            own.update(map(id, tree.flatten(kernel.result)[1]))

    def before_write(self, tensor: Tensor) -> None:
        storage = _torch.storage_id(tensor)
        if storage not in self.born:
            if self.is_undone and set(self.state.has_history_on(storage)) - set(self.tape.arguments.inputs):
                self.escape("writes to state that has an autograd history, which cannot be undone")
            self.state.save_contents(storage, tensor)
            if self.tape.escape is None:  # Until then, all that the call made came from a kernel or is private.
                self.older.add(storage)
            if storage not in self.state.before.copies:
                self.escape("writes to a sparse, nested or quantized tensor that it did not make")

    def before_statistics(self, tensor: Tensor) -> None:
        self.statistics.add(_torch.storage_id(tensor))
        self.before_write(tensor)

    def after_draw(self, draw: Draw) -> None:
        self.state.random.states.setdefault(draw.generator, draw.before)
        self.state.draws.append(draw)

    def _with_effects(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Draw | None]:
        """Every kernel outside of a node comes through here."""
        result, draw = super()._with_effects(facts, args, kwargs)
        is_harmless = facts.op in _LITERALS or facts.op is torch.ops.aten.detach.default
        if not (self.active or is_harmless or (self.depth and self.tape.escape is None)):
            if not self._unseen.is_open(len(self.tape.nodes)):
                self._unseen.open(node := self.start(Kind.OP, "unrecorded"))
                node.index = len(self.tape.nodes)
            self._unseen.add(facts, args, kwargs, result)
        return result, draw

    def stray(self, facts: Facts, result: Tree) -> None:
        if facts.op in _LITERALS:  # `torch.from_numpy` and `torch.Tensor(...)` make constants.
            self.born.discard(_torch.storage_id(result))
            self.private.add(_torch.storage_id(result))
            with _torch.no_function_modes():
                self._alive.append(result.untyped_storage() if _torch.is_dense(result) else result)
            self.note_if_borrowed(result)
        elif self.depth:
            return
        elif facts.op is torch.ops.aten.detach.default:  # Autograd does this to save a custom Function's result.
            self._detached.add(_torch.storage_id(result))
            self._alive.append(result)
        else:
            self.escape(f"runs `{facts.op}` from code that we cannot see, such as TorchScript or a C++ extension")

    def note_if_borrowed(self, tensor: Tensor) -> None:
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            if _torch.is_dense(tensor) and not tensor.untyped_storage().resizable():
                self.borrowed.append((tensor, tensor.detach().clone()))


class Escaped(BaseException):
    """Ends a call that is to be undone. The user's `except Exception` must not catch it."""


class LazyTensor(Exception):
    """An uninitialized parameter or buffer, which has no shape to record."""
