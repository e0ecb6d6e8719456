"""Noticing the writes that move no version counter: through `.data`, NumPy or DLPack, or by a fused optimizer.

A checksum of every tensor at every use would cost as much as a small call. But such a write needs the memory to have
*escaped* first, to an alias with a counter of its own or out of PyTorch. So while any memory is sealed, the ways out
are patched. A seal takes its checksum at the moment of escape, and compares only what has escaped.
"""

import contextlib
import enum
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch import memory
from graphsurgeon._base.checksums import Checksum, checksum, differing
from graphsurgeon._base.mappings import Mappings
from graphsurgeon._base.patching import MonkeyPatches

WRITTEN, STEPPED, MOVED = "written", "stepped by an optimizer", "given other data"
# A strided tensor, the bytes to seal in its storage, and how many tensors there are known to share its count of writes.
Span = tuple[Tensor, range, int]


class Route(enum.Enum):
    """How memory escapes."""

    ALIAS = enum.auto()  # To a tensor with its own count of writes. Kernels still do the writing.
    RAW = enum.auto()  # To code that runs no kernels.
    ASSIGNED = enum.auto()  # Its tensor is about to get other memory, by `.data = ...`.


class _Escape(NamedTuple):
    """A storage as it was when it escaped."""

    storage: Callable[[], UntypedStorage | None]
    span: range
    checksum: Checksum
    is_raw: bool  # Otherwise the escape is over once no alias is left.


class Seal:
    """Tells which of some tensors have been written since they were added, where no version counter shows it.

    It keeps no memory alive. Its owner holds the tensors, and compares their version counters too.
    """

    def __init__(self) -> None:
        # All of these go by storage id. Without tensors, the whole storage is sealed.
        self._spans: dict[int, range | None] = {}
        self._escapes: dict[int, _Escape] = {}
        self._marks: dict[int, str] = {}
        self._differing: set[int] = set()  # As `verify` last found.
        self.unverified: set[int] = set()  # Those that were handed out since then.
        self._assigned: dict[int, tuple[Tensor, UntypedStorage, object]] = {}  # By the tensor's id: where it was.
        self._handle = _Handle(self, _dead.append)
        self._handle.keys = self._spans
        with _lock:
            _sweep()
            if not _handles:
                _patches.hold(_ANY_THREAD, (Seal,))
            _handles[id(self._handle)] = self._handle

    def add(self, tensors: Iterable[Tensor]) -> "Seal":
        """Seal tensors that come from elsewhere, before making views of them: a view looks like any other alias."""
        with _torch.no_function_modes():
            return self.add_spans(_spans_in(tensors))

    def add_spans(self, spans: Iterable[Span]) -> "Seal":
        """Call it under `no_function_modes`."""
        mappings, escaped = Mappings(), {}
        with _lock:
            for tensor, span, count in spans:
                key = memory.key_of(storage := tensor.untyped_storage())
                if (route := _earlier_escape(tensor, storage, count, mappings)) is not None:
                    escaped[key] = storage, route
                self._cover(key, span)
            for key, (storage, route) in escaped.items():
                if key in self._escapes and self._escapes[key].span != self._spans[key]:
                    verify([(self, (key,))])
                    self._marks.update({key: WRITTEN} if key in self._differing else {})
                    self._escapes.pop(key, None)
                self._note_escape(key, storage, route is Route.RAW)
        return self

    def vouch_for(self, tensors: Iterable[Tensor]) -> "Seal":
        """Seal those that have not escaped, so that later seals need not suspect the views that are made meanwhile."""
        mappings = Mappings()
        with _lock, _torch.no_function_modes():
            for tensor, span, count in _spans_in(tensors):
                if _earlier_escape(tensor, storage := tensor.untyped_storage(), count, mappings) is None:
                    self._cover(memory.key_of(storage), span)
        return self

    def add_new(self, tensors: Iterable[Tensor]) -> "Seal":
        """Seal the storages of tensors that kernels have just made, so that none has escaped yet."""
        with _lock:
            for key in set(_torch.storage_ids(list(tensors))).difference(self._spans):
                self._cover(key, None)
        return self

    def suspect(self, tensor: Tensor) -> None:
        """Take it that a sealed tensor has escaped."""
        for storage in _storages_of(tensor):
            self._note_escape(memory.key_of(storage), storage, is_raw=True)

    def forget(self, storage: UntypedStorage) -> None:
        """Its owner knows of a write, and will add it again if it matters."""
        self._escapes.pop(key := memory.key_of(storage), None)
        self._marks.pop(key, None)

    def _cover(self, key: int, span: range | None) -> None:
        self._spans[key] = span if span is None or key not in self._spans else hull(self._spans[key], span)
        _sealed.setdefault(key, {})[id(self._handle)] = self._handle

    def _escape_of(self, key: int, storage: UntypedStorage) -> _Escape | None:
        escape = self._escapes.get(key)
        return escape if escape is not None and escape.storage() is storage else None  # Ids are used again.

    def _note_escape(self, key: int, storage: UntypedStorage, is_raw: bool) -> None:
        if (escape := self._escape_of(key, storage)) is None:
            span = range(storage.nbytes()) if (known := self._spans[key]) is None else known
            self._escapes[key] = _Escape(weakref.ref(storage), span, checksum(storage, span), is_raw)
        elif is_raw:
            self._escapes[key] = escape._replace(is_raw=True)
        self.unverified.add(key)

    @property
    def is_suspect(self) -> bool:
        """If not, nothing was written, and there is no need to `verify`."""
        return bool(self._escapes or self._marks or self._assigned)

    @property
    def is_broken(self) -> bool:
        """If not, `happened_to` gives None for every tensor."""
        return bool(self._differing or self._marks or self._assigned)

    def covers(self, tensor: Tensor) -> bool:
        return _torch.storage_id(tensor) in self._spans

    def has_escaped(self, key: int) -> bool:
        return key in self._escapes

    def happened_in(self, key: int) -> str | None:
        """What happened to the storage with this id, as of the latest `verify`."""
        return self._marks.get(key) or (WRITTEN if key in self._differing else None)

    def happened_to(self, tensor: Tensor) -> str | None:
        """What happened to the tensor, as of the latest `verify`."""
        if (old := self._assigned.get(id(tensor))) is not None and _place_of(tensor) != old[2]:
            return MOVED
        return next(filter(None, map(self.happened_in, map(memory.key_of, _storages_of(tensor)))), None)


def verify(seals: Iterable[tuple[Seal, Collection[int] | None]]) -> None:
    """Compare what has escaped with its checksums, in one read from each device.

    Each seal comes with the ids of the storages to compare, or with None for all.
    """
    checks = []
    for seal, only in seals:
        for key, escape in list(seal._escapes.items()):
            if (storage := escape.storage()) is None:
                seal._escapes.pop(key, None)
                seal._differing.discard(key)
            elif only is None or key in only:
                checks.append((seal, key, escape, storage))
                seal.unverified.discard(key)
    pairs = [(escape.checksum, checksum(storage, escape.span)) for _, _, escape, storage in checks]
    for (seal, key, escape, storage), differs in zip(checks, differing(pairs), strict=True):
        (seal._differing.add if differs else seal._differing.discard)(key)
        # With `add_new`, the one tensor that is left may be the alias itself.
        if not (differs or escape.is_raw) and seal._spans[key] is not None and memory.count_tensors_on(storage) == 1:
            seal._escapes.pop(key, None)


def _earlier_escape(tensor: Tensor, storage: UntypedStorage, count: int, mappings: Mappings) -> Route | None:
    if tensor.is_inference() or mappings.is_foreign(tensor, storage):  # Inference tensors count no writes at all.
        return Route.RAW
    key, is_known = memory.key_of(storage), False
    # A seal has seen each alias being made since it began, so if it has seen none, the others are views.
    for handle in reversed(_sealed.get(key, {}).values()):
        if (seal := handle()) is not None:
            if (escape := seal._escape_of(key, storage)) is not None:
                return Route.RAW if escape.is_raw else Route.ALIAS
            is_known = True
            if seal._spans[key] is not None:  # It has asked the earlier ones.
                break
    return None if is_known or memory.count_tensors_on(storage) <= count else Route.ALIAS


def _spans_in(tensors: Iterable[Tensor]) -> list[Span]:
    spans = []
    for tensor in tensors:
        if _torch.has_plain_memory(tensor):
            spans.append((tensor, span_of(tensor), 1))
        else:
            spans += [(part, span_of(part), 1 if part is tensor else 2) for part in memory.dense_parts(tensor)]
    return spans


def hull(old: range | None, new: range) -> range:
    return new if old is None or old == new else range(min(old.start, new.start), max(old.stop, new.stop))


def span_of(tensor: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    size, start = tensor.itemsize, tensor.storage_offset()
    if tensor.is_contiguous():  # As every empty one is.
        return range(start * size, start * size + tensor.nbytes)
    last = sum([(count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return range(start * size, (start + last + 1) * size)


def storage_keys(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the storages with their elements."""
    plain = list(tensors)
    others = [tensor for tensor in plain if not _torch.has_plain_memory(tensor)]
    return {*_torch.storage_ids(plain), *[memory.key_of(s) for tensor in others for s in _storages_of(tensor)]}


def _storages_of(value: object) -> list[UntypedStorage]:
    if isinstance(value, UntypedStorage):
        return [value]
    if not isinstance(value, Tensor):
        return [memory.untyped(value)] if isinstance(value, torch.TypedStorage) else []
    with _torch.no_function_modes():
        return [part.untyped_storage() for part in memory.dense_parts(value)]


def _place_of(tensor: Tensor) -> object:
    with _torch.no_function_modes():
        parts = memory.dense_parts(tensor)
        return [(_torch.storage_id(t), t.storage_offset(), t.size(), t.stride(), t.dtype, t.is_conj()) for t in parts]


class _Handle(weakref.ref[Seal]):
    """Outlives its seal, to take it out of the tables. No Python runs when a seal dies, which may be at any moment."""

    keys: Collection[int]


_lock = threading.RLock()
_handles: dict[int, _Handle] = {}
_sealed: dict[int, dict[int, _Handle]] = {}  # By storage id, and then by the handle's id.
_dead: list[Any] = []
_ANY_THREAD = 0


def _sweep() -> None:
    while _dead:
        handle = _dead.pop()
        for key in handle.keys:
            handles = _sealed.get(key, {})
            handles.pop(id(handle), None)
            if not handles:
                _sealed.pop(key, None)
        _handles.pop(id(handle), None)


def _seals_on(storages: Iterable[UntypedStorage]) -> list[tuple[Seal, int, UntypedStorage]]:
    """The patches come off at their first use after the last seal has gone."""
    with _lock:
        _sweep()
        if not _handles:
            _patches.hold(_ANY_THREAD, ())
        keys = {memory.key_of(storage): storage for storage in storages}
        found = [(handle(), key, keys[key]) for key in keys for handle in _sealed.get(key, {}).values()]
        return [(seal, key, storage) for seal, key, storage in found if seal is not None]


Listener = Callable[[Route, Any], None]  # It gets a tensor or a storage.


class _Listeners(threading.local):
    """Who hears of this thread's escapes, sealed or not."""

    every: tuple[Listener, ...] = ()


_listeners = _Listeners()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` just before any memory escapes in this thread."""
    outer = _listeners.every
    try:
        _listeners.every = (*outer, listener)
        with _patches.installed():
            yield
    finally:
        _listeners.every = outer


def _escaping(route: Route, value: Any) -> None:
    for listener in _listeners.every:
        listener(route, value)
    if len(_handles) > len(_dead) and (known := memory.only_key_of(value)) is not None and known not in _sealed:
        return
    for seal, key, storage in _seals_on(_storages_of(value)):
        if route is Route.ASSIGNED:  # Holding the storage keeps its id from being used again.
            seal._assigned.setdefault(id(value), (value, storage, _place_of(value)))
        seal._note_escape(key, storage, route is Route.RAW)


def _stepped(tensors: Iterable[Tensor]) -> None:
    for seal, key, _ in _seals_on([storage for tensor in tensors for storage in _storages_of(tensor)]):
        if seal._spans[key] is not None:  # Ids of new storages may have been used again, by some weight.
            seal._marks[key] = STEPPED


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Some optimizers step in native code of their own."""
    if len(_handles) > len(_dead):
        _stepped(p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)


def _before(function: Callable[..., Any], note: Callable[[tuple[Any, ...]], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            note((*args, *kwargs.values()))
        return function(*args, **kwargs)

    noted.__module__ = "torch"  # Modes are handed this in place of PyTorch's function.
    return noted


def _letting_out(route: Route, position: int, function: Callable[..., Any]) -> Callable[..., Any]:
    def note(args: tuple[Any, ...]) -> None:
        for given in args[position : position + 1]:
            for value in tree.flatten(given)[1] if isinstance(given, (list, tuple)) else (given,):
                _escaping(route, value)

    return _before(function, note)


def data(tensor: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        _escaping(Route.ALIAS, tensor)
    return memory.DATA.__get__(tensor)


def _set_data(tensor: Tensor, new: Tensor) -> None:
    if new is not tensor and not torch.compiler.is_compiling():  # `model.to` assigns each weight to itself.
        _escaping(Route.ASSIGNED, tensor)
        _escaping(Route.ALIAS, new)
    memory.DATA.__set__(tensor, new)


_REPLACEMENTS = [
    (Tensor, "data", property(data, _set_data)),
    (Tensor, "set_", _letting_out(Route.ALIAS, 1, Tensor.set_)),
    *[(o, name, _letting_out(Route.RAW, 0, getattr(o, name))) for o, name in memory.RAW_ACCESS],
    *[(o, name, _letting_out(Route.ALIAS, 0, getattr(o, name))) for o, name in memory.UNCOUNTED],
    *[(o, name, _letting_out(Route.ALIAS, 1, getattr(o, name))) for o, name in memory.COLLECTIVES],
    *[(o, name, _before(getattr(o, name), lambda args: _stepped(args[0]))) for o, name in memory.FUSED_STEPS],
]
_hook_optimizers = functools.cache(lambda: register_optimizer_step_post_hook(_after_step))


def _install() -> None:
    _hook_optimizers()  # For good: a step may be going through the table of hooks.
    for replacement in _REPLACEMENTS:
        _patches.set(*replacement)


_patches = MonkeyPatches(_install)
