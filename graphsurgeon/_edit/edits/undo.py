"""Putting a model back as it was, after code of the user's has run on it."""

import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.backup import Backup
from graphsurgeon._base.errors import is_user_file
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.tape.names import names_in, variables
from graphsurgeon._runs.capture.record import Recording, record

_MAX_DEPTH = 5  # From a module, through its containers, hooks and objects.
_MAX_ITEMS = 10_000  # A larger container is put back itself, and what it holds is not looked into.
_CONTAINERS = (dict, list, set, deque)


class Writes(Audit):
    """Copies what is older than a block before that writes it."""

    def __init__(self) -> None:
        super().__init__()
        self._old, self._versions = Backup(), list[tuple[Tensor, int]]()

    def before_write(self, tensor: Tensor) -> None:
        if _torch.storage_id(tensor) not in self.born and _torch.has_plain_memory(tensor):
            with _torch.no_function_modes():
                self._old.save(tensor)
                self._versions.append((tensor, _torch.version(tensor)))

    before_statistics = before_write

    def undo(self) -> None:
        self._old.restore()
        for tensor, version in reversed(self._versions):
            _torch.set_version(tensor, version)

    @contextmanager
    def undone(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            self.undo()


class ModelSnapshot:
    """The modules, the Python state that they lead to, their tensors' flags and memory, and the random state."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._classes = {module: type(module) for module in modules}
        self._containers: list[tuple[Any, type, Any]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._flags: list[tuple[Tensor, bool]] = []
        self._writes = Writes()
        level: list[Any] = [vars(module) for module in self._classes]
        seen = set(map(id, self._classes))
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            for _ in range(_MAX_DEPTH):
                fresh = {id(value): value for value in level if type(value) not in tree.ATOMS and id(value) not in seen}
                seen.update(fresh)
                level = [part for value in fresh.values() for part in self._note(value)]
            self._random = RandomState()

    def _note(self, value: Any) -> list[Any]:
        """Save one value, and give those that it leads to."""
        if tree.is_a(value, _CONTAINERS):
            base = next(each for each in _CONTAINERS if tree.is_a(value, each))
            items = _items(value, base)
            self._containers.append((value, base, items))
            return items if len(items) <= _MAX_ITEMS else []
        if tree.is_a(value, Tensor):
            if not nn.parameter.is_lazy(value) and _torch.is_leaf(value):
                self._flags.append((value, value.requires_grad))
                if _torch.has_plain_memory(value):
                    self._tensors.append((value, _torch.alias(value), value.grad))
            return []
        if type(value) is tuple:
            return list(value[:_MAX_ITEMS])
        for cell in value.__closure__ or () if type(value) is types.FunctionType else ():
            with suppress(ValueError):  # A variable that has no value yet.
                self._cells.append((cell, cell.cell_contents))
        return [*(part for _, part in variables(value)), *([tree.own_attributes(value)] if _is_users(value) else ())]

    @interruptible
    def during(self, fn: Any, /, *args: Any, **kwargs: Any) -> Tree:
        """Call `fn`. Only what is written in place during such a call can be put back."""
        with self._writes:
            return fn(*args, **kwargs)

    def restore(self) -> None:
        for module, cls in self._classes.items():
            if type(module) is not cls:
                module.__class__ = cls
        for container, base, items in self._containers:
            if list(map(id, _items(container, base))) != list(map(id, items)):
                _refill(container, base, items)
        for cell, value in self._cells:
            cell.cell_contents = value
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            self._writes.undo()
            for tensor, data, grad in self._tensors:
                if not _torch.is_leaf(tensor):
                    continue
                if _layout(tensor) != _layout(data):
                    give_data(tensor, data)
                if tensor.grad is not grad:
                    tensor.grad = grad
            for tensor, requires_grad in self._flags:
                if tensor.requires_grad != requires_grad and _torch.is_leaf(tensor):
                    tensor.requires_grad_(requires_grad)
            self._random.restore()
        torch.clear_autocast_cache()  # It may hold the cast of a value that is gone.


class Trial(ModelSnapshot):
    """A block that calls `fn` only to find something out, on copies of the arguments. It leaves no mark."""

    def __init__(self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(names_in(fn, args, kwargs).modules.values())
        self._fn = fn
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = tree.map_tensors(_copy, (args, kwargs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def call(self, stand_in: Callable[..., Tree] | None = None) -> Tree:
        args, kwargs = self.arguments
        return self.during(self._fn if stand_in is None else stand_in, *args, **kwargs)

    def record(self, **options: Any) -> Recording:
        recording = record(self._fn, *self.arguments, **options)
        recording.roll_back(own_draws=True)  # The recorder has seen the writes.
        return recording


def _copy(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    with torch.enable_grad():
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copy if _torch.is_leaf(tensor) else copy.clone()


def _items(container: Any, base: Any) -> list[Any]:
    if base is not dict:
        return list(base.__iter__(container))
    return [each for key in list(container) for each in (key, dict.get(container, key))]


def _refill(container: Any, base: type, items: list[Any]) -> None:
    container.clear()
    if base is dict:
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if base is set else container.extend)(items)


def _is_users(value: object) -> bool:
    """Python's own objects, such as loggers and locks, belong to the whole process."""
    if type(value) is types.SimpleNamespace or tree.is_a(value, nn.Module):
        return True
    home = type(value).__module__
    file = getattr(sys.modules.get(home), "__file__", None)
    return not tree.is_a(value, type) and (home == "__main__" or (file is not None and is_user_file[file]))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return _torch.storage_id(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


@contextmanager
def undone_on_error(modules: Iterable[nn.Module]) -> Iterator[ModelSnapshot]:
    snapshot = ModelSnapshot(modules)
    try:
        yield snapshot
    except BaseException:
        snapshot.restore()
        raise


def give_data(tensor: Tensor, data: Tensor) -> None:
    """The tensor stays the same object, so that ties and optimizers keep it. Autograd forgets its old shape."""
    tensor.grad = None
    if tensor.requires_grad:  # Another dtype makes it drop the node that gathers its gradient.
        tensor.data = data.new_empty(0, dtype=torch.float16 if data.dtype is torch.float32 else torch.float32)
    tensor.data = data
    torch.clear_autocast_cache()  # It knows a weight by its identity.
