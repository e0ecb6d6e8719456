"""One followed call: which ops are put off, and when they have to run."""

from __future__ import annotations

import math
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphsurgeon import _torch
from graphsurgeon._base.functions import Kind, kind_of
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._errors import GraphSurgeonError, is_user_code, user_line
from graphsurgeon._follow.arrays import Arrays
from graphsurgeon._follow.learning import READS, Trial, described
from graphsurgeon._follow.paths import Like, Op, Path, Spec, play
from graphsurgeon._follow.pending import STAND_INS, Held, Pending, release, resolve
from graphsurgeon._torch.batching import outside_vmap
from graphsurgeon._torch.wrappers import without_saved_hooks

# It takes a path's end, ops and inputs, and the slots that are held. It gives their tensors, or None to run eagerly.
Serve = Callable[[Path, list[Op], list[Tensor], tuple[int, ...]], Sequence[Tensor] | None]

_CONSTANTS = {int, bool, str, complex, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"}
_QUIET_WRITERS = {"batch_norm", "instance_norm", "embedding", "embedding_bag"}  # No name or keyword says so.
_PUT_OFF = (Kind.OPS, Kind.COSTLY, Kind.LOOKUP, Kind.WRITES)
_BACKWARDS = (Tensor.backward, torch.autograd.backward)


class _Odd(Exception):
    """An argument that no spec can stand for."""


class Following(TorchFunctionMode):
    """It puts off each op that has or starts a history, for as long as an earlier call made the same ones.

    Off a known path the ops run at once, and extend the tree. A *stretch* is the ops since values were last needed.
    """

    def __init__(self, root: Path, serve: Serve) -> None:
        self._root, self._serve = root, serve
        self.held: list[Held] = []
        self.learned = 0  # The paths that it added to the tree.
        self.breaks: list[str] = []  # Why stretches had to run as they were.
        self._ended: list[Path] = []  # The stretches whose histories are still there.
        self._has_passed_back = False
        self._watchers = _torch.mode_stacks()[1]  # A dispatch mode that the call enters has to see its ops in time.
        self._start()

    def _start(self) -> None:
        self._at, self._has_run = self._root, False
        self._ops: list[Op] = []
        self._inputs: list[Tensor] = []
        self._versions: list[int] = []
        self._storages: dict[int, int] = {}  # Of the inputs, each with the first slot that has it.
        self._slots: dict[int, int] = {}  # By id. That of a result may since have gone to another tensor.
        self._results: list[weakref.ref[Tensor]] = []
        self._arrays = Arrays()
        self._has_older_history = False

    @interruptible
    def during(self, fn: Callable[..., Tree], args: Any, kwargs: dict[str, Any]) -> Tree:
        outer = local.following
        with STAND_INS.handed_out():
            try:
                local.following = self
                with self:
                    result = fn(*args, **kwargs)
                self.run(None, is_end=True)
                return result
            except Exception:
                self.run(None, is_end=False)  # If one of these fails, that came first.
                raise
            finally:
                local.following = outer
                release(self.held)

    def _slot_of(self, tensor: Tensor) -> int | None:
        slot = self._slots.get(id(tensor))
        return slot if slot is None or slot < 0 or self._results[slot]() is tensor else None

    def _is_made(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (slot := self._slot_of(value)) is not None and slot >= 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        if self._has_passed_back and not self._ops and not torch.is_grad_enabled():  # An optimizer's work.
            return func(*args, **kwargs or {})
        kwargs, (name, kind) = kwargs or {}, kind_of(func)
        if local.recorder is not None or local.sharing is not None:
            return func(*args, **kwargs)
        if kind is Kind.SHAPE or (kind is Kind.ASKS_OF_ROWS and name == "requires_grad"):
            return func(*args, **kwargs)
        tensors = _tensors_in((*args, *kwargs.values()))
        has_made = bool(self._results) and any(map(self._is_made, tensors))
        if func is torch.autograd.grad or (func is Tensor.requires_grad_ and has_made):
            return self._put_off(func, name, args, kwargs)
        if kind in _PUT_OFF:
            writes = kind is Kind.WRITES or "out" in kwargs or bool(kwargs.get("inplace"))
            if has_made or (not writes and any([tensor.requires_grad for tensor in tensors])):
                return self._put_off(func, name, args, kwargs)
            touches = writes or name in _QUIET_WRITERS or _torch.is_custom_op(func)
        else:
            touches = name != "grad" and kind is not Kind.ASKS_OF_ROWS
        if func in _BACKWARDS:
            self.run(None, is_end=not kwargs.get("create_graph"))
            self._ended, self._has_passed_back = [], True
        elif has_made or (touches and self._ops and not self._storages.keys().isdisjoint(_torch.storage_ids(tensors))):
            if func is not Tensor.requires_grad_ or not (args[0].requires_grad and (*args, *kwargs.values(), True)[1]):
                self._stop_at(name, kind is not Kind.NEEDS_GRADIENT and name != "grad_fn", "needs a value")
        elif kind is Kind.NEEDS_GRADIENT and touches and any([tensor.grad_fn for tensor in tensors]):
            self._need_histories()
        return func(*args, **kwargs)

    def _need_histories(self) -> None:
        for path in self._ended:
            path.needs_history = True

    def _stop_at(self, name: str, is_end: bool, why: str) -> None:
        self.run(f"`{name}` ({user_line()}) {why}" if self._ops else None, is_end)

    def _spec(self, value: Any, met: list[Any]) -> Spec:
        """`met` gets what is to be known of each new input."""
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, value
        if kind is float:
            return float, value, math.copysign(1, value)
        if kind is tuple or kind is list:
            return kind, *[self._spec(item, met) for item in value]
        if kind is Pending or kind is Tensor or kind is nn.Parameter:
            slot = self._slot_of(value)
            if kind is not Pending and not self._has_run and not self._arrays.still_hold(value):
                raise _Odd
            return self._new_input(value, met) if slot is None else slot
        if kind is slice:
            return slice, *[self._spec(item, met) for item in (value.start, value.stop, value.step)]
        if kind is torch.Size or isinstance(value, np.number):
            return kind, value
        raise _Odd

    def _new_input(self, tensor: Tensor, met: list[Any]) -> int:
        """A tensor from anywhere else is an input, so no weight or array can be stale."""
        if type(tensor) is Pending or not _torch.has_plain_memory(tensor):
            raise _Odd
        slot = self._slots[id(tensor)] = -1 - len(self._inputs)
        self._inputs.append(tensor)
        self._versions.append(_torch.version(tensor))
        first = self._storages.setdefault(_torch.storage_id(tensor), slot)
        is_leaf = _torch.is_leaf(tensor)
        self._has_older_history |= not is_leaf
        met += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, is_leaf, first
        return slot

    def _put_off(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tree:
        modes = current_modes("attention" in name)
        if func is torch.autograd.grad and not self._stays_inside(args):
            self._stop_at("autograd.grad", False, "differentiates work from before the last value was needed")
            self._need_histories()
            return func(*args, **kwargs)
        if modes[4] is not None or _torch.in_func_transform() or _torch.in_forward_ad() or _torch.in_custom_function():
            self._stop_at(name, False, "is checkpointed, in a custom Function, or under `torch.func`")
            return func(*args, **kwargs)
        if _torch.count_dispatch_modes() != len(self._watchers):
            self._stop_at(name, False, "runs under a dispatch mode")
            return func(*args, **kwargs)
        if name in _ARITHMETIC and len(args) == 2 and type(args[1]) in (float, int) and not kwargs:
            args = args[0], self._number(func, *args)
        met: list[Any] = []
        try:
            specs = tuple([self._spec(each, met) for each in args])
            named = tuple([(key, self._spec(each, met)) for key, each in kwargs.items()]) if kwargs else ()
        except _Odd:
            self._stop_at(name, False, "takes an unusual argument, or an array that has just been written")
            return func(*args, **kwargs)
        key = func, specs, named, modes, *met
        path = self._at.next.get(key)
        if path is None:
            return self._learn(key, name, args, kwargs)
        if (op := path.op) is None or (op.may_fail and _is_in_try()):
            self._stop_at(name, path.reason == READS, path.reason or "may raise inside a `try`")
            return func(*args, **kwargs)
        self._at = path
        self._ops.append(op)
        if self._has_run:
            return self._noted(op, func(*args, **kwargs))
        if func is Tensor.requires_grad_:
            return func(*args, **kwargs)
        items = [Pending.of(item, self) if type(item) is Like else self._in(item) for item in op.items]
        return self._noted(op, items[0] if op.container is None else op.container(items))

    def _stays_inside(self, args: Any) -> bool:
        """Whether an inner gradient passes only through this stretch, and runs no hook."""
        outputs, inputs = _tensors_in(args[:1]), _tensors_in(args[1:2])
        if self._has_older_history or not all(map(self._is_made, outputs)):
            return False
        return not any([not self._is_made(t) and (t.grad_fn or _torch.has_gradient_hooks(t)) for t in inputs])

    def _number(self, func: Any, tensor: Tensor, number: float) -> Any:
        """A number that differs between calls becomes an input. In half precision that would round it too early."""
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float32, torch.float64):
            return number
        if self._at.numbers.setdefault(func, number) == number:
            return number
        self._at.numbers[func] = None
        return torch.tensor(number, dtype=tensor.dtype, device="cpu")

    def _in(self, slot: Any) -> Tensor | None:
        return None if slot is None else self._inputs[-1 - slot] if slot < 0 else self._results[slot]()

    def _noted(self, op: Op, result: Tree) -> Tree:
        for item, tensor in zip(op.items, [result] if op.container is None else result, strict=True):
            if type(item) is Like:
                self._slots[id(tensor)] = len(self._results)
                self._results.append(weakref.ref(tensor))
        return result

    def _learn(self, key: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tree:
        """The stretch goes on, with real tensors."""
        if not self._has_run:
            self._play()
        trial = Trial(self._storages)
        result = trial.run(key[0], args, kwargs)
        given = {id(t): slot for t in _tensors_in((*args, *kwargs.values())) if (slot := self._slot_of(t)) is not None}
        self.learned += 1
        if trial.reason is not None or (made := described(result, given)) is None:
            path = self._at.next[key] = Path(reason=trial.reason or "gives something other than tensors")
            self._stop_at(name, path.reason == READS, str(path.reason))
            return result
        op = Op(key[0], key[1], key[2], Modes(*key[3]), user_line(), *made, trial.may_fail)
        self._at.next[key] = self._at = Path(op)
        self._ops.append(op)
        return self._noted(op, result)

    def run(self, reason: str | None, is_end: bool) -> None:
        """Give values to all that is held. Only at an `is_end` may their histories be one compiled node."""
        at = self._at
        try:
            if self._ops:
                self._ended.append(at)
                self.breaks += [reason] * (reason is not None and (not is_end or at.needs_history))  # type: ignore[list-item]
            if self._ops and not self._has_run:
                self._finish(is_end and not at.needs_history)
        finally:
            self._start()

    def _finish(self, may_compile: bool) -> None:
        held = {slot: tensor for slot, ref in enumerate(self._results) if (tensor := ref()) is not None}
        found = None
        if may_compile and held and not self._arrays.written():
            self._check_inputs()
            found = self._serve(self._at, self._ops, self._inputs, tuple(held))
        if found is None:
            self._play()
            return
        for tensor, value in zip(held.values(), found, strict=True):
            resolve(tensor, value)  # type: ignore[arg-type]

    def _play(self) -> None:
        """Each placeholder becomes its result at once, so that the later ops' histories lead to it."""
        results, self._has_run = self._results, True

        def kept(slot: int, value: Tensor) -> Tensor:
            return value if (tensor := results[slot]()) is None else resolve(tensor, value)  # type: ignore[arg-type]

        if self._ops:
            with (
                _torch.without_modes(self._watchers),
                _torch.no_function_modes(),
                without_saved_hooks(),
                outside_vmap(),
                self._arrays.as_they_were(),
            ):
                self._check_inputs()
                play(self._ops, {-1 - i: tensor for i, tensor in enumerate(self._inputs)}, kept)

    def _check_inputs(self) -> None:
        if _torch.versions(self._inputs) != self._versions:
            raise GraphSurgeonError(
                f"gs.compile put off the ops from {self._ops[0].source} on, and an input of theirs was written "
                f"by native code before {user_line()}. Write to a copy, or after the step."
            )


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += _tensors_in(value)
    return found


def _is_in_try() -> bool:
    """Whether any of the user's functions under the followed call might catch an error. A `with` counts too."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _DURING:
        if frame.f_code.co_exceptiontable and is_user_code(frame.f_code):
            return True
        frame = frame.f_back
    return False


_DURING = Following.during.__wrapped__.__code__  # type: ignore[attr-defined]
