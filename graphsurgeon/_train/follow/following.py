"""One followed call: which ops are put off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base._torch.backends import backend_flags
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.modes import current_modes
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.follow import callers, draws, numbers
from graphsurgeon._train.follow.arrays import PICKS
from graphsurgeon._train.follow.custom_functions import Impure, settings_of
from graphsurgeon._train.follow.endings import ODD, Ending, Serve, Stretches, unwatched
from graphsurgeon._train.follow.forms import Form, Oracle, split
from graphsurgeon._train.follow.inner import passes_outside
from graphsurgeon._train.follow.jacobians import JACOBIANS
from graphsurgeon._train.follow.learning import COUNTS, READS, learn
from graphsurgeon._train.follow.mapped import put_off_mapped, with_values
from graphsurgeon._train.follow.paths import Alone, DeferredOp, Like, Path, Paths, Where, tensors_in
from graphsurgeon._train.follow.pending import STAND_INS, TRACKERS, HeldValue, Pending, release
from graphsurgeon._train.follow.stretch import ASKS_SHAPES, Odd
from graphsurgeon._train.follow.ways import Way, way_of

_MAX_LITERAL = 64
_SHAPE, _PLAIN, _OP, _GRAD = Way.SHAPE, Way.PLAIN, Way.OP, Way.GRAD
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Following(Stretches, TorchFunctionMode):
    """It puts off every op that can wait. A *stretch* is the ops since values were last needed."""

    def __init__(self, paths: Paths, serve: Serve, is_whole: bool = False) -> None:
        super().__init__(paths, serve, is_whole)
        self.is_on = True
        self.learned = 0  # The ops that it added to the tree.
        self._has_passed_back, self._count = False, 0
        self._calls: Counter[nn.Module] = Counter()
        self._patches = ExitStack()
        self._backends = backend_flags()

    @interruptible
    def during(self, fn: Callable[..., Tree], args: Any, kwargs: dict[str, Any]) -> Tree:
        outer = local.following
        with STAND_INS.handed_out(), TRACKERS.installed(), JACOBIANS.installed(), self._patches:
            try:
                local.following, local.recorder = self, None
                with self:
                    result = fn(*args, **kwargs)
                self.end(None, Ending(is_final=True, returned=result))
                if self.held:
                    template, leaves = tree.flatten(result)
                    result = tree.swap_leaves(
                        result, template, [t.value if type(t) is HeldValue else t for t in leaves], []
                    )
                return result
            except Exception:
                self.after_error()
                raise
            finally:
                local.following, local.recorder = outer, self._recorder
                self.stretch.drop_shadows()
                release(self.held)

    def after_error(self) -> None:
        """If one of the ops so far fails too, that came first."""
        self.end(None, Ending(needs_nodes=True))

    @property
    def is_listening(self) -> bool:
        """Whether the user's own code is running, rather than an op, a backward pass or a program."""
        is_free = local.following is self and local.recorder is None and local.sharing is None
        return is_free and self.is_on and self in _torch.mode_stacks()[0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        kwargs = kwargs or {}
        if self._has_passed_back and not self.stretch.ops and not torch.is_grad_enabled():  # An optimizer's work.
            return func(*args, **kwargs)
        name, way = way_of(func)
        if way is _SHAPE:
            return func(*args, **kwargs) if self._recorder is None else unwatched(func, args, kwargs)
        if not self.stretch.ops and (not self.is_on or (self._has_passed_back and _has_no_history(args))):
            return func(*args, **kwargs)
        if local.following is not self or local.recorder or local.sharing or wrappers.is_below_autograd():
            return func(*args, **kwargs)
        if _torch.in_func_transform():
            args, kwargs = with_values((args, kwargs)) if self.held else (args, kwargs)
            if (result := put_off_mapped(self._try, func, name, way, args, kwargs)) is not None:
                return result
        if way is _PLAIN or way is _OP:
            if name in PICKS and args and type(args[0]) is Tensor and self._picks_at_once(args[0]):
                return self._alone(func, name, args, kwargs, Alone("picks from a large array", gives_tensors=True))
            result = self._try(func, name, args, kwargs, way is _PLAIN, [])  # As `put_off`, with one call less.
            return self._alone(func, name, args, kwargs, result) if type(result) is Alone else result
        return self._special(func, name, way, args, kwargs)

    def _picks_at_once(self, source: Tensor) -> bool:
        return not self._is_whole and self.may_stop() and self.stretch.arrays.is_large(source)

    def _special(self, func: Any, name: str, way: Way, args: Any, kwargs: dict[str, Any]) -> Tree:
        stretch = self.stretch
        first: Any = args[0] if args else None
        is_made = type(first) is Pending
        if way is _GRAD:
            if not passes_outside(stretch, tensors_in(args[:1]), tensors_in(args[1:2])):
                return self.put_off(func, name, args, kwargs)
            self._end_at(name, "differentiates work from before the last value was needed", Ending(needs_nodes=True))
            self._need_histories()
        elif way is Way.BACKWARD:
            self.end(None, Ending(not kwargs.get("create_graph"), bool(kwargs.get("create_graph"))))
            self._ended, self._has_passed_back = [], not self._is_whole
        elif way is Way.FLAG:
            return self._flag(func, args, kwargs)
        elif way is Way.FIELD or way is Way.HOOK:
            if any([type(each) is Pending for each in args[1:]]):  # As in `weight.grad = value`.
                return self._alone(func, name, args, kwargs, Alone("needs a value"))
            if is_made and name == "is_leaf":
                return not first.requires_grad or first.slot in stretch.leaves
            if is_made and (first.requires_grad or name not in ("grad", "grad_fn")):
                self._end_at(name, "needs a history", Ending(needs_nodes=way is Way.FIELD, hooked=first.slot))
            elif way is Way.HOOK and stretch.slot_of(first) is not None:  # An earlier inner gradient must not run it.
                self._end_at(name, "needs a history", Ending())
            elif way is Way.HOOK and first.grad_fn is not None:
                self._need_histories()
        elif way is Way.RESHAPES and is_made and not wrappers.is_held(first):
            view = self.put_off(getattr(Tensor, name[:-1]), name[:-1], args, kwargs)
            if type(first) is Pending and type(view) is Pending and stretch.hand_over(first, view):
                return first
        elif (self._is_whole or stretch.random is not None) and way in (Way.DROPOUT, Way.NOISE):
            return self.put_off(func, name, args, kwargs)
        elif way is Way.DROPOUT:
            if (noise := draws.noise_of(func, args, kwargs)) is None:
                return self.put_off(func, name, args, kwargs)
            return self.put_off(Tensor.mul_ if kwargs.get("inplace") else Tensor.mul, name, (first, noise), {})
        elif (
            (name == "as_tensor" and isinstance(first, Tensor))
            or (is_made and name == "data" and func.__name__ == "__get__")
            or (name == "tensor" and _is_small(first) and not kwargs.get("requires_grad"))
        ):
            return self.put_off(_DATA if name == "data" else func, name, args, kwargs)
        elif is_made and (way is Way.NOISE or name.startswith("new")):
            return self._alone(func, name, (Like.of(first).blank(), *args[1:]), kwargs, Alone(READS, True))
        else:
            return self._alone(func, name, args, kwargs, Alone("needs a value", way in (Way.READS, Way.NOISE)))
        return func(*args, **kwargs)

    def _flag(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
        tensor, wanted = args[0], bool((*args[1:], *kwargs.values(), True)[0])
        if tensor.requires_grad == wanted:
            return func(*args, **kwargs) if type(tensor) is not Pending else tensor
        if type(tensor) is Pending:
            self.put_off(Tensor.requires_grad_, "requires_grad_", (tensor, wanted), {})
            if type(tensor) is Pending:
                self.stretch.leaves[tensor.slot] = self.stretch.at
            return tensor
        if wanted:
            self.stretch.detach_input(tensor)
        elif self.stretch.slot_of(tensor) is not None:
            self._end_at("requires_grad_", "switches off a gradient", Ending(needs_nodes=True))
        return func(*args, **kwargs)

    def put_off_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
        """None unless it waits. Autograd is about to give the placeholders a false history, and so their flags."""
        try:
            settings = settings_of(function)
        except Impure as reason:
            stretch, given = self.stretch, tensors_in(args)
            is_read = not stretch.storages.keys().isdisjoint(_torch.storage_ids(given))
            if is_read or stretch.has_effects or any([type(each) is Pending for each in given]):
                self._end_at(function.__name__, f"{reason}, so its Python code has to run", Ending())
            return None
        result = self._try(function.apply, function.__name__, args, kwargs, False, [v for _, v in settings])
        if type(result) is Alone:
            return None
        self._settings += settings
        for tensor in tensors_in([result]):
            tensor.requires_grad_(False)
        return result

    def note(self, func: Callable[..., Tree], *args: Any) -> None:
        """Put a function of ours among the ops, unless it could not wait there. It gives nothing new."""
        with self.unheard():
            self._try(func, func.__name__, args, {}, True, [])

    @staticmethod
    def unheard() -> AbstractContextManager[None]:
        return _torch.without_modes(_torch.mode_stacks()[1])

    def put_off(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tree:
        result = self._try(func, name, args, kwargs, False, [])
        return self._alone(func, name, args, kwargs, result) if type(result) is Alone else result

    def _try(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], is_plain: bool, met: list[Any]) -> Tree:
        """The op's placeholders, or why it has to run alone."""
        stretch, self._count = self.stretch, self._count + 1
        modes = current_modes("attention" in name, self._backends if is_plain else None)
        self._backends = modes[5]
        if modes[4] is not None or _torch.is_transformed() or _torch.count_dispatch_modes() != len(self._around[1]):
            if (alone := self._why_not_here(name, modes[4])) is not None:
                return alone
            modes = (*modes[:4], None, *modes[5:])
        if not is_plain and _torch.takes_default_device(func) and kwargs.get("device") is None:
            kwargs = kwargs if (device := _torch.default_device()) is None else {**kwargs, "device": device}
        count, spec = len(stretch.inputs), stretch.spec
        try:
            specs = tuple([a.slot if type(a) is Pending and a.stretch is stretch else spec(a, met) for a in args])
            named = tuple([(key, spec(each, met)) for key, each in kwargs.items()]) if kwargs else ()
            key = func, specs, named, modes, *met
            path = stretch.at.next.get(key)
            if type(path) is Path and not (path.op.may_fail or path.gives_out_leaf):
                return stretch.add(path, path.key, path.op)
            result = self._off_the_path(path, key, name, args, kwargs, count)
        except Odd:
            result = ODD
        except BaseException:
            stretch.forget_inputs(count)
            raise
        if type(result) is Alone:
            stretch.forget_inputs(count)
        return result

    def _why_not_here(self, name: str, hooks: Any) -> Alone | None:
        if _torch.in_custom_function():
            return Alone("is in a custom Function")
        if _torch.count_dispatch_modes() < len(self._around[1]):
            return ASKS_SHAPES  # A dispatch mode around the call is at work, which has real tensors.
        if _torch.is_transformed():
            why = "runs under `torch.func` or forward-mode AD"
        elif _torch.count_dispatch_modes() != len(self._around[1]):
            why = "runs under a dispatch mode"
        elif self.takes_hooks(hooks):
            return None
        else:
            why = "is checkpointed"
        self._end_at(name, why, Ending())
        return Alone(why)

    def takes_hooks(self, hooks: Any) -> bool:
        """Whether an op can wait that runs under these hooks on saved tensors."""
        return hooks == self._hooks

    def _off_the_path(self, path: Any, key: Any, name: str, args: Any, kwargs: dict[str, Any], count: int) -> Tree:
        stretch, results, op = self.stretch, None, None
        if path is None and self._paths.families:
            stretch.oracle = stretch.oracle or Oracle(self._paths.families, stretch.keys)
            path, op = stretch.oracle.next(key)
        if path is None:
            if kwargs.get("requires_grad") or any([not out.numel() for out in tensors_in([kwargs.get("out")])]):
                return Alone("makes a leaf, or resizes its result")
            if (changed := self._with_inputs(key[0], name, args, kwargs)) is not None:
                stretch.forget_inputs(count)
                return changed if type(changed) is Alone else self._try(key[0], name, changed[0], changed[1], False, [])
            path, results = self._learn(key)
        if type(path) is Alone:
            path, results = self.on_second_thought(path, key, name)
        if type(path) is Alone:
            return path
        if path.op.may_fail and self.may_stop() and callers.is_in_try(_DURING):
            path = Alone("may raise inside a `try`")
        elif path.gives_out_leaf:
            path = Alone("makes a leaf that outlives the step")
        else:
            return stretch.add(path, key, op or path.op, results)
        if results is not None and stretch.at.next[key].op.writes:  # type: ignore[union-attr]
            stretch.drop_shadows()
        return path

    def _with_inputs(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Arguments with inputs in place of a mask, or of numbers that have varied. Or the op is to run at once."""
        if name == "getitem" and _is_mask(args[0], args[1]) and self.may_stop():
            self._count -= 1
            return (args[0], self._alone(_positions, name, args[1:], {}, Alone(COUNTS, True))), kwargs
        values, can_take = (*args, *kwargs.values()), numbers.takes_tensors(name, args)
        is_lookup = name == "getitem" and type(args[1]) is int
        found = (
            numbers.numbers_in(values)
            if can_take or is_lookup or name == "tensor"
            else numbers.numbers_in(values, (float,))
        )
        if not numbers.have_varied(self._paths.numbers, (self._count, func), found):
            return None
        if can_take:
            self._count -= 1
            with _torch.without_modes():
                args, kwargs = numbers.as_inputs(name, args, kwargs)
            return None if numbers.numbers_in((*args, *kwargs.values())) == found else (args, kwargs)
        is_apart = not any([type(t) is Pending or t.requires_grad for t in tensors_in(values)])
        return Alone("takes a number that varies") if is_apart and not self._is_whole else None

    def on_second_thought(self, alone: Alone, key: Any, name: str) -> tuple[Path | Alone, Any]:
        return alone, None

    def where(self) -> Where:
        return callers.where(_DURING, self._calls)

    def _learn(self, key: Any) -> tuple[Path | Alone, list[Any]]:
        op, results = learn(self.stretch, key, self.where(), self._is_whole)
        self.learned += 1
        self._paths.size += 1
        if type(at := self.stretch.at) is Form:
            if type(op) is Alone:
                return at.alone.setdefault(split(key)[0], op), results
            self.stretch.at = self._paths.add(self.stretch.keys, self.stretch.ops)
        path = self.stretch.at.next[key] = Path(op, key) if type(op) is DeferredOp else op  # type: ignore[assignment]
        return path, results  # type: ignore[return-value]

    def hear_generators(self) -> None:
        """A draw has been put off."""
        self._patches.enter_context(draws.heard())


def _has_no_history(args: Any) -> bool:
    return not (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors_in(args)]))


def _is_small(data: Any) -> bool:
    items = data if type(data) in (list, tuple) else [data]
    return len(items) <= _MAX_LITERAL and all([type(item) in (int, float, bool) for item in items])


def _is_mask(tensor: Tensor, index: Any) -> bool:
    first = index[0] if type(index) is tuple and index else index
    if not (isinstance(first, Tensor) and first.dtype is torch.bool and first.ndim):
        return False
    return first.shape == tensor.shape[: first.ndim] and (first is index or len(tensors_in(index)) == 1)


def _positions(index: Any) -> tuple[Any, ...]:
    mask, *rest = index if type(index) is tuple else (index,)
    return (*mask.nonzero(as_tuple=True), *rest)


_DURING = Following.during.__wrapped__.__code__  # type: ignore[attr-defined]
