"""For one call: swaps the tensors that autograd saves for recipes, as a plan says.

Any plan gives eager's bits. What may not be dropped is decided here, as the kernels run, and never by the plan.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import DATA, key_of
from graphsurgeon._base.backup import Backup
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import compiler_paused
from graphsurgeon._base.seals import Route, hull, listening, span_of
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, tensors_at, written_by
from graphsurgeon._runs.capture.geometry import geometry_of
from graphsurgeon._train.memory.calls import KernelCall, can_call_again, cloned, fresh_among
from graphsurgeon._train.memory.course import DROP_ALL, LANDMARKS, Decisions, Guide
from graphsurgeon._train.memory.heads.lazy import Lazy
from graphsurgeon._train.memory.heads.start import Heads
from graphsurgeon._train.memory.overwrites import WriteGuard
from graphsurgeon._train.memory.recipes import HOLD, KEEP, Contents, Recipe, gone, hold, remake
from graphsurgeon._train.memory.takeover import taking_over

_COPIED_BYTES = 2**16  # Recipes copy a weight up to this size. A larger one has to stay unwritten.


class SavedTensor:
    """A saved tensor. Without `contents`, `watch` is the tensor; with them it only shares its count of writes."""

    __slots__ = ("__weakref__", "contents", "layout", "version", "watch")

    def __init__(self, watch: Tensor, contents: Contents | None = None, layout: Any = None) -> None:
        self.watch, self.version, self.contents, self.layout = watch, _torch.version(watch), contents, layout


class Stash(_torch.KernelMode):
    """Sees the kernels of the call, and serves its backward passes."""

    heads: Heads | None = None
    at_backward: Callable[[], None] | None = None  # It is called once, at the first use of a saved tensor.
    _saved_bytes: Any = None  # A survey counts them.

    def __init__(self, guide: Guide) -> None:
        super().__init__()
        self.guide, self.kernels = guide, 0
        self.before = Backup()  # What a refused call has to put back.
        self._weights: list[SavedTensor] = []  # Those that only recipes read.
        self._droppers: list[Callable[[], SavedTensor | None]] = []
        self.uncovered: str | None = None  # What saves tensors behind our back.
        # These four go by the id of a storage.
        self._dropped: dict[int, tuple[Contents, Callable[[], Any]]] = {}
        self._kept: weakref.WeakValueDictionary[int, Contents] = weakref.WeakValueDictionary()
        self._saved: dict[int, Callable[[], SavedTensor | None]] = {}
        self._exposed: dict[int, Callable[[], Any]] = {}
        self._unread: weakref.WeakKeyDictionary[Contents, int] = weakref.WeakKeyDictionary()
        self._is_open, self._is_busy = True, False
        self._aliased: set[int] = set()  # The storages whose `.data` the call took.
        # The slots whose `watch` is a view or our own alias.
        self._aliases: list[Callable[[], SavedTensor | None]] = []
        self._guard = WriteGuard()

    @interruptible
    def during(self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        with (
            compiler_paused(),
            taking_over(self.pack),
            listening(self._escaping),
            torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack),
            self,
        ):
            return fn(*args, **kwargs)

    def __torch_dispatch__(
        self,
        op: _torch.OpOverload,
        types: Sequence[type[Tensor]],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Tree:
        facts = FACTS.get(id(op)) or FACTS.of(op)
        kwargs = kwargs or {}
        if ((facts.view or facts.reshapes) and not facts.opaque) or self._is_busy:
            return facts.call(*args, **kwargs)
        if types and any(map(_torch.has_own_dispatch_type, types)):
            return NotImplemented  # The subclass runs plain kernels, which come here.
        if (
            facts.costly
            and self.heads
            and (lazy := self.heads.start(facts, args, kwargs, self._saved_bytes)) is not None
        ):
            return lazy
        guide = self.guide
        index = guide.find(id(op), id(op) in LANDMARKS)
        states = guide.decisions[index]
        self.kernels += 1
        if states is None and not (facts.writes or facts.statistics):
            result = facts.call(*args, **kwargs)
        else:
            result = self._run(facts, index, args, kwargs)
        guide.note(index, result)
        return result

    def _run(self, facts: Facts, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        states = self.guide.decisions[index]
        written = (
            [t for t in written_by(facts, args, kwargs) if _torch.has_plain_memory(t)] if facts.has_effects else []
        )
        tensors: list[Tensor] = []
        recipe = None
        if written and self.guide.decisions is DROP_ALL:
            self._back_up(written)
        # A custom Function may hand memory to code that no mode sees.
        if states is not None and can_call_again(facts, args) and not _torch.in_custom_function():
            call = KernelCall(facts, args, kwargs, tensors)
            recipe = self._recipe(call, index, tensors, tensors_at(facts.writes, args, kwargs) if facts.writes else [])
        followers = [(t.untyped_storage(), self._overwrite(t.untyped_storage())) for t in written]
        result = facts.call(*args, **kwargs)
        if recipe is not None and states is not None:
            recipe.call.note_result(result)
            self._drop_results(recipe, tensors, result, states)
        for storage, slots in followers:
            self._move(slots, storage)
            if facts.opaque:  # It may go on writing, as a collective does.
                self._exposed[id(storage)] = weakref.ref(storage)
        return result

    def _is_foreign(self, storage: UntypedStorage) -> bool:
        """Whether it may have been there before the call."""
        return id(storage) not in self._dropped and not _torch.in_custom_function()

    def _back_up(self, written: list[Tensor]) -> None:
        for tensor in written:
            if self._is_foreign(tensor.untyped_storage()):
                self.before.save(tensor)

    def _recipe(self, call: KernelCall, index: int, tensors: list[Tensor], written: list[Tensor]) -> Recipe | None:
        inputs = []
        for position, tensor in enumerate(tensors):
            if not _torch.has_plain_memory(tensor) or tensor.is_inference():
                return None
            storage = tensor.untyped_storage()
            is_written = bool(written) and any([tensor is each for each in written])
            contents = self._dropped_in(storage, tensor, is_written)
            if contents is None and (is_written or self._may_change_unseen(storage, tensor)):
                return None
            if contents is None and not storage.resizable():  # NumPy may write to it even before the call ends.
                self._guard.add([(tensor, span_of(tensor), 0)])
            if contents is None and type(tensor) is nn.Parameter and tensor.nbytes > _COPIED_BYTES:
                self._watch_weight(storage, tensor)
            inputs.append(read := contents or self._kept_in(storage))
            read.span = hull(read.span, span_of(tensor))
            if is_written and all(inputs[other] is not contents for other in call.writes):
                call.writes.append(position)
        for contents in inputs:
            contents.is_read = True
        return Recipe(call, inputs, self.kernels, index)

    def _watch_weight(self, storage: UntypedStorage, weight: Tensor) -> None:
        """As if autograd had saved it, which it does not where autocast casts it."""
        self._weights.append(slot := SavedTensor(weight))
        self._saved[id(storage)] = weakref.ref(slot)

    def _dropped_in(self, storage: UntypedStorage, tensor: Tensor, is_written: bool = False) -> Contents | None:
        if (entry := self._dropped.get(id(storage))) is None:
            return None
        contents = entry[0]
        if _torch.version(tensor) > contents.version:  # As after `mark_dirty`.
            self.expose(storage)
            return None
        if contents.is_blank and not is_written:
            self.keep(contents, storage)
            return None
        return contents

    def _may_change_unseen(self, storage: UntypedStorage, tensor: Tensor) -> bool:
        if self._exposed and self._exposed.get(id(storage), gone)() is storage:
            return True
        # NumPy's memory cannot be resized. Nor can weights that are mapped from a file.
        return not (storage.resizable() or isinstance(tensor, nn.Parameter) or self._saved.get(id(storage), gone)())

    def _kept_in(self, storage: UntypedStorage) -> Contents:
        if (contents := self._kept.get(id(storage))) is None:
            contents = self._kept[id(storage)] = Contents(storage)
        return contents

    def _drop_results(self, recipe: Recipe, tensors: list[Tensor], result: Tree, states: tuple[int, ...]) -> None:
        call, storages = recipe.call, [tensor.untyped_storage() for tensor in tensors]
        fresh = fresh_among(result, storages)
        call.fresh = list(fresh)
        for i, storage in enumerate([*(storages[position] for position in call.writes), *fresh.values()]):
            if (state := states[min(i, len(states) - 1)]) == KEEP:
                recipe.outputs.append(gone)
                continue
            contents = Contents(storage, state, recipe)
            contents.is_blank = not (tensors or call.facts.random)
            if i < len(call.writes):
                position = call.writes[i]
                contents.version = max(recipe.inputs[position].version, _torch.version(tensors[position]) + 1)
            recipe.outputs.append(weakref.ref(contents))
            self._note_dropped(storage, contents)

    def _note_dropped(self, storage: UntypedStorage, contents: Contents) -> None:
        key, table = id(storage), self._dropped
        table[key] = contents, weakref.ref(storage, lambda _: table.pop(key, None))

    def keep(self, contents: Contents, storage: UntypedStorage) -> None:
        contents.data, contents.recipe, contents.state = storage, None, KEEP
        self._dropped.pop(id(storage), None)
        self._kept[id(storage)] = contents

    def _overwrite(self, storage: UntypedStorage) -> list[SavedTensor]:
        """Recipes keep the old contents. Gives the saved tensors, which show the new ones, as they do in eager."""
        self._guard.forget(storage)
        entry = self._dropped.pop(id(storage), None)
        old = self._kept.pop(id(storage), None) if entry is None else entry[0]
        if old is None:
            return []
        slots, old.slots = old.live_slots(), []
        old.data = storage.clone() if old.recipe is None and old.is_read else None
        old.seen, old.is_dirty = gone, True
        return slots

    def _move(self, slots: list[SavedTensor], storage: UntypedStorage) -> None:
        for slot in slots:
            entry = self._dropped.get(id(storage))
            slot.contents = self._kept_in(storage) if entry is None else entry[0]
            slot.contents.slots.append(weakref.ref(slot))

    def _escaping(self, route: Route, value: object) -> None:
        """Memory is handed to an alias, or to code that runs no kernels: NumPy, Triton, or sharding that frees it."""
        if isinstance(value, Tensor) and _torch.has_plain_memory(value):
            with _torch.no_function_modes():
                value = value.untyped_storage()
        if isinstance(value, UntypedStorage):
            self.expose(value) if route is Route.RAW else self._aliased.add(id(value))

    def expose(self, storage: UntypedStorage) -> None:
        """From now on this memory may change with no kernel, so no recipe reads it."""
        with self._busy():
            self._move(self._overwrite(storage), storage)
        self._exposed[id(storage)] = weakref.ref(storage)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            with _torch.bare_kernels():
                yield
        finally:
            self._is_busy = was_busy

    def pack(self, tensor: Tensor) -> SavedTensor:
        if type(tensor) is Lazy:
            with _torch.no_function_modes():
                return SavedTensor(tensor.detach())
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            if not _torch.has_plain_memory(tensor):
                return SavedTensor(tensor.detach())
            storage = tensor.untyped_storage()
            if (contents := self._dropped_in(storage, tensor)) is None:
                slot = SavedTensor(tensor if tensor.is_leaf else tensor.detach())
                self._saved[id(storage)] = ref = weakref.ref(slot)
                if slot.watch is not tensor or _torch.view_base(tensor) is not None:
                    self._aliases.append(ref)
                return slot
            watch = tensor.detach()
            DATA.__set__(watch, _nothing(tensor.dtype, tensor.device))
            slot = SavedTensor(watch, contents, geometry_of(tensor))
        contents.slots.append(ref := weakref.ref(slot))
        self._droppers.append(ref)
        return slot

    def unpack(self, slot: SavedTensor) -> Tensor:
        if self.at_backward is not None:
            self.at_backward()
            self.at_backward = None
        if _torch.version(slot.watch) != slot.version:  # Hooks turn autograd's own check off.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"tensor of shape {list(slot.watch.shape if slot.layout is None else slot.layout.shape)} is at version "
                f"{_torch.version(slot.watch)}; expected version {slot.version} instead."
            )
        if (contents := slot.contents) is None:
            return slot.watch
        if (storage := contents.at_hand()) is None:
            with self._busy():
                (storage,) = remake([contents], self._holder())
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            tensor = slot.layout.on(storage)
        if self._is_open and contents.recipe is not None:  # An inner gradient's kernels get recipes too.
            _torch.set_version(tensor, 0)
            self._note_dropped(storage, contents)
        elif self._unread and contents in self._unread:
            self._unread[contents] -= 1
            if not self._unread[contents]:
                del self._unread[contents]
                contents.data = None
        return tensor

    def _holder(self) -> Callable[[Contents, Any], None] | None:
        if self._is_open:
            return None
        return self._hold_until_read if _torch.backward_keeps_graph() else hold

    def _hold_until_read(self, contents: Contents, storage: UntypedStorage) -> None:
        """Under `retain_graph`, no saved tensor dies to say that they are no longer needed."""
        if contents.state == HOLD and (count := len(contents.live_slots())):
            contents.data, self._unread[contents] = storage, count

    def settle(self, decisions: Decisions) -> None:
        """Go on as if the call had run under this plan: make what it keeps."""
        self._is_open = False
        slots = [slot for ref in self._droppers if (slot := ref()) is not None]
        stack, needed = [slot.contents for slot in slots if slot.contents is not None], set()
        while stack:
            contents = stack.pop()
            if (recipe := contents.recipe) is not None and contents not in needed:
                needed.add(contents)
                states, place = decisions[recipe.index] or (KEEP,), [ref() for ref in recipe.outputs].index(contents)
                contents.state = states[min(place, len(states) - 1)]
                stack += recipe.inputs if contents.state != KEEP else ()
        kept = [contents for contents in needed if contents.state == KEEP]
        needed.clear()
        contents = recipe = None  # type: ignore[assignment]
        with self._busy():
            for contents, storage in zip(kept, remake(kept, None), strict=True):
                self.keep(contents, storage)

    def close(self) -> None:
        """What outlives the call may be written before backward, where no mode sees it."""
        self._is_open = False
        for contents, ref in list(self._dropped.values()):
            if (storage := ref()) is not None and contents.live_slots():
                self.keep(contents, storage)
            else:
                contents.seen = gone
        if self._kept:
            with self._busy():
                self._guard_kept()
        for table in (self._dropped, self._kept, self._saved, self._exposed, self._aliases, self._aliased):
            table.clear()
        self.before, self._weights, self._droppers = Backup(), [], []

    def _guard_kept(self) -> None:
        """Recipes get a copy of what no saved tensor shows. The rest must be found unwritten."""
        watches = {id(slot.watch): slot.watch for ref in self._aliases if (slot := ref()) is not None}
        ours, spans = Counter(_torch.storage_ids(list(watches.values()))), []
        for key, contents in list(self._kept.items()):
            storage = contents.data
            slot = self._saved.get(key, gone)() or next(iter(contents.live_slots()), None)
            if slot is None:
                contents.data = cloned(storage) if _torch.is_shared(storage) else storage
            elif contents.span is not None:
                contents.check = self._guard.checker(slot.watch, storage)
                # Contents that were dropped and then kept after all have an empty `watch`.
                tensor = slot.watch if slot.contents is None else slot.layout.on(storage)
                # Besides ours, one tensor is the user's own. Any more may have a count of writes of their own.
                count = ours[key_of(storage)] + (tensor is not slot.watch) + (key not in self._aliased)
                spans.append((tensor, contents.span, 0 if key in self._exposed else count))
        self._guard.add(spans)


@functools.cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)
