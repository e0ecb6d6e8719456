"""The first call of a kind. It is a real call that drops all it can, so it needs no more memory than inference does."""

import random
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import user_line
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import cost_of, count_flops
from graphsurgeon._graphs.kernels.facts import Facts, written_by
from graphsurgeon._train.memory.calls import KernelCall, can_call_again, flat, fresh_among
from graphsurgeon._train.memory.course import Guide, elements_of
from graphsurgeon._train.memory.log import (
    DONE,
    EXIT,
    FIXED,
    FREE,
    RELEASE,
    RUN,
    SAVE,
    USE,
    Log,
    LoggedKernel,
    large_counts,
)
from graphsurgeon._train.memory.recipes import Contents, Recipe, gone, remake
from graphsurgeon._train.memory.stash import SavedTensor, Stash
from graphsurgeon._train.memory.weighing import allocated_size, copied, is_host, zeros

# Of the budget: what inner gradients may hold, so that they do not start from the inputs each time.
_CACHED_SHARE = 0.5
_HOST = torch.device("cpu")


class Sample(NamedTuple):
    """Kernels that differ only in their elements, and what it takes to run one of them again."""

    call: KernelCall
    inputs: list[tuple[int, torch.device, UntypedStorage | None]]  # Each one's size, and values unless zeros serve.
    kernels: list[LoggedKernel]


class Survey(Stash):
    """A stash that writes a log."""

    def __init__(self, paths: dict[Any, str], budget_for: Callable[[int], float]) -> None:
        super().__init__(Guide.blank())
        self.log, self._paths, self._budget_for = Log(), paths, budget_for
        self.unweighed: list[tuple[Any, int]] = []  # Nodes that run the user's code, each with its moment of backward.
        self.samples: dict[Any, Sample] = {}
        self.has_accelerator = False
        self.sequence: list[int] = []  # For each kernel, the number of the next autograd node.
        self.lent: list[tuple[int, int]] | None = None  # In a rehearsal: each slot read, and the bytes made for it.
        self._numbers: dict[int, tuple[int, Callable[[], Any]]] = {}
        self._contents: dict[int, Callable[[], Contents | None]] = {}
        self._slots: weakref.WeakKeyDictionary[SavedTensor, tuple[int, Any]] = weakref.WeakKeyDictionary()
        self._slots_of: dict[int, list[int]] = defaultdict(list)
        self._integers: dict[int, UntypedStorage] = {}  # On the host, by their number: those that were dropped.
        self._cache: list[Contents] = []
        self._chance, self._node, self._latest = random.Random(0), 0, None
        self._live = self._saved_bytes = self._cached = 0

    def _number(self, storage: UntypedStorage) -> int | None:
        if (entry := self._dropped.get(id(storage))) is not None:
            return entry[0].number
        return self._numbers.get(id(storage), (None,))[0]

    def _end_node(self) -> None:
        node = id(_torch.running_node())
        if self._node and node != self._node:
            self._node = 0
            self.log.events.append((DONE,))

    def _drop_results(self, recipe: Recipe, tensors: list[Tensor], result: Tree, states: tuple[int, ...]) -> None:
        super()._drop_results(recipe, tensors, result, states)
        self._latest = recipe  # type: ignore[assignment]

    def _is_foreign(self, storage: UntypedStorage) -> bool:
        return self._number(storage) is None

    def _run(self, facts: Facts, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        self._end_node()
        self._notice_other_hooks()
        tensors: list[Tensor] = []
        call = KernelCall(facts, args, kwargs, tensors) if can_call_again(facts, args) else None
        every = [t for t in tree.flatten((args, kwargs))[1] if _torch.has_plain_memory(t)]
        storages = [t.untyped_storage() for t in (every if call is None else tensors) if _torch.has_plain_memory(t)]
        numbers = [self._number(storage) for storage in storages]
        written = {
            id(s := t.untyped_storage()): s for t in written_by(facts, args, kwargs) if _torch.has_plain_memory(t)
        }
        sample = self._sample(call, tensors) if call is not None and len(storages) == len(tensors) else None
        self.has_accelerator = self.has_accelerator or not all([is_host(tensor.device) for tensor in every])
        result = super()._run(facts, len(self.log.kernels), args, kwargs)
        recipe, self._latest = self._latest, None
        own = [(storage, number) for storage, number in zip(storages, numbers, strict=True) if number is not None]
        writes = list({id(s): i for i, (s, _) in reversed(list(enumerate(own))) if id(s) in written}.values())[::-1]
        fresh = fresh_among(result, [t.untyped_storage() for t in every])
        inputs = [number for _, number in own]
        kernel = LoggedKernel(
            id(facts.op), facts.name, self._module(), user_line(), inputs, [], writes, recipe is not None
        )
        kernel.moved = 0 if facts.free else sum(t.nbytes for t in (*tensors, *flat(result)) if _is_plain(t))
        kernel.flops = count_flops([cost_of(facts.op, args, kwargs, result)]) if facts.costly else 0
        counts = [tensor.numel() for tensor in (*every, *flat(result)) if _is_plain(tensor)]
        kernel.counts, kernel.elements, kernel.section = large_counts(counts), elements_of(result), self.guide.section
        kernel.in_function = _torch.in_custom_function()
        self.log.weights.update([tensor.numel() for tensor in every if isinstance(tensor, nn.Parameter)])
        if call is not None and sample is not None:
            kernel.own_bytes = call.own_bytes
            for tensor, storage, number in zip(tensors, storages, numbers, strict=True):
                if number is None and not self._saved.get(id(storage), gone)():
                    is_weight = isinstance(tensor, nn.Parameter)
                    kernel.copies[id(storage)] = allocated_size(storage), (FIXED,) if is_weight else (tensor.numel(),)
            self.samples.setdefault(*sample).kernels.append(kernel)
        self._log_kernel(kernel, [*(own[i][0] for i in writes), *fresh.values()])
        made = [flat(result)[position].numel() for position in fresh]
        self.log.counts.update(zip(kernel.outputs[len(writes) :], made, strict=True))
        return result

    def _sample(self, call: KernelCall, tensors: list[Tensor]) -> tuple[Any, Sample]:
        """With its key. It takes the values of integers before the kernel can write to them."""
        shapes = repr([value.shape if isinstance(value, Tensor) else value for value in call.args])
        key = id(call.facts), shapes, *[tensor.device for tensor in tensors]
        if key in self.samples:
            return key, self.samples[key]
        checks = not call.facts.pointwise and not all([is_host(t.device) for t in tensors])
        inputs = [
            ((s := t.untyped_storage()).nbytes(), t.device, copied(s, _HOST) if checks and _is_integer(t) else None)
            for t in tensors
        ]
        return key, Sample(call, inputs, [])

    def _notice_other_hooks(self) -> None:
        if (hooks := _torch.saved_tensor_hooks()) is not None and hooks[0] != self.pack:
            self.uncovered = "saved-tensor hooks of its own"

    def _module(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != _torch.MODULE_CALL:
            frame = frame.f_back
        return "" if frame is None else self._paths.get(frame.f_locals.get("self"), "")

    def _log_kernel(self, kernel: LoggedKernel, storages: list[UntypedStorage]) -> None:
        log = self.log
        log.events.append((RUN, len(log.kernels)))
        log.kernels.append(kernel)
        self.sequence.append(_torch.next_sequence_number())
        for i, storage in enumerate(storages):
            kernel.outputs.append(number := len(log.sizes))
            log.sizes.append(allocated_size(storage))
            self._numbers[id(storage)] = number, weakref.ref(storage, self._freeing(id(storage)))
            if (entry := self._dropped.get(id(storage))) is not None:
                entry[0].number, self._contents[number] = number, weakref.ref(entry[0])
            else:
                log.pinned.add(number)
            if i < len(kernel.writes):
                self._slots_of[number] = self._slots_of.pop(kernel.inputs[kernel.writes[i]], [])
                log.events += [(SAVE, slot, number) for slot in self._slots_of[number]]
            else:
                self._live += log.sizes[number]

    def _freeing(self, key: int) -> Callable[[Any], None]:
        def free(_: object) -> None:
            number = self._numbers.pop(key)[0]
            self._live -= self.log.sizes[number]
            self.log.events.append((FREE, number))

        return free

    def keep(self, contents: Contents, storage: UntypedStorage) -> None:
        if self._is_open:
            self.log.pinned.add(contents.number)
        super().keep(contents, storage)

    def expose(self, storage: UntypedStorage) -> None:
        if (number := self._number(storage)) is not None:
            self.log.pinned.add(number)
        super().expose(storage)

    def pack(self, tensor: Tensor) -> SavedTensor:
        slot, events = super().pack(tensor), self.log.events
        if isinstance(base := _torch.view_base(tensor), nn.Parameter):
            self.log.weights.add(base.numel())
        if _torch.has_plain_memory(tensor) and (number := self._number(tensor.untyped_storage())) is not None:
            name = len(events)
            self._slots[slot] = name, weakref.ref(slot, lambda _: events.append((RELEASE, name)))
            self._saved_bytes += 0 if self._slots_of[number] else self.log.sizes[number]
            self._slots_of[number].append(name)
            events.append((SAVE, name, number))
            if slot.contents is not None and _is_integer(tensor) and not is_host(tensor.device):
                with self._busy():
                    self._integers[number] = copied(tensor.untyped_storage(), _HOST)
        return slot

    def unpack(self, slot: SavedTensor) -> Tensor:
        if self.lent is not None:
            return self._stand_in(slot)
        if self._is_open and slot in self._slots:
            self._end_node()
            self._node = id(_torch.running_node())
            self.log.events.append((USE, self._slots[slot][0]))
        return super().unpack(slot)

    def _stand_in(self, slot: SavedTensor) -> Tensor:
        """Zeros serve, except as pivots, as a kernel's own workspace, or as integers that an accelerator may check."""
        assert self.lent is not None
        contents, tensor = slot.contents, slot.watch
        is_made = contents is not None and contents.at_hand() is None
        if contents is not None:
            if is_made and contents.number in self._integers:
                storage = copied(self._integers[contents.number], tensor.device)
            elif is_made and (not _is_integer(tensor) or (tensor.itemsize == 8 and is_host(tensor.device))):
                storage = zeros(self.log.sizes[contents.number], tensor.device)
            else:
                with self._busy():
                    (storage,) = remake([contents], None)
            contents.seen = weakref.ref(storage) if is_made else contents.seen
            tensor = slot.layout.on(storage)
        if slot in self._slots:
            self.lent.append((self._slots[slot][0], tensor.untyped_storage().nbytes() if is_made else 0))
        return tensor

    def forget_stand_ins(self, real: set[int]) -> None:
        for number, ref in self._contents.items():
            if number not in real and (contents := ref()) is not None:
                contents.seen = gone

    def _holder(self) -> Callable[[Contents, Any], None] | None:
        return self._cache_within_budget if self._is_open else super()._holder()

    def _cache_within_budget(self, contents: Contents, storage: UntypedStorage) -> None:
        """Evicting at random leaves starting points all along the call."""
        if contents.slots:
            contents.data = storage
            self._cache.append(contents)
            self._cached += self.log.sizes[contents.number]
        self._shrink_cache(_CACHED_SHARE * self._budget_for(self._saved_bytes) - self._live)

    def _shrink_cache(self, room: float) -> None:
        while self._cache and self._cached > room:
            contents = self._cache.pop(self._chance.randrange(len(self._cache)))
            self._cached -= self.log.sizes[contents.number]
            if contents.recipe is not None:
                contents.data = None

    def finish(self, results: list[Tensor], extras: list[Tensor]) -> set[int]:
        """End the log of the forward call. Gives the contents that outlive it."""
        self._shrink_cache(-1)
        self._end_node()
        self._is_open, log = False, self.log
        returned = {self._number(t.untyped_storage()) for t in results if _torch.has_plain_memory(t)}
        unsaved = [tensor for tensor in extras if not self._slots_of.get(self._number(tensor.untyped_storage()) or -1)]
        log.extras = list({self._number(tensor.untyped_storage()) or -1 for tensor in unsaved} - {-1})
        alive = {number for number, _ in self._numbers.values()}
        self._numbers.clear()
        held = (alive & log.pinned) - returned  # By us, so that nothing told when the user's code let go.
        last, index = dict[int, int](), 0
        for event in log.events:  # A custom Function saves what it made only after its last kernel.
            if event[0] == RUN:
                kernel = log.kernels[index := event[1]]
                last.update({n: index for n in (*kernel.inputs, *kernel.outputs) if n in held})
            elif event[0] == SAVE and event[2] in held:
                last[event[2]] = index
        frees = defaultdict(list)
        for number, index in last.items():
            frees[RUN, index + 1].append((FREE, number))
        ends = [*frees[RUN, len(log.kernels)], (EXIT,), *((FREE, number) for number in log.extras)]
        log.events = [each for event in list(log.events) for each in (*frees.get(event, ()), event)] + ends
        return alive

    def close(self) -> None:
        for table in (self._slots, self._slots_of, self._contents, self._integers, self.samples, self.unweighed):
            table.clear()
        super().close()


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and _torch.has_plain_memory(value)
