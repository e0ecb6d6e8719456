"""When the ops that were put off have to run, and how an op runs that cannot wait."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.batching import outside_vmap
from graphsurgeon._base._torch.transforms import allowing_saved_hooks
from graphsurgeon._base._torch.wrappers import without_saved_hooks
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.follow import draws, families
from graphsurgeon._train.follow.custom_functions import Settings, have_changed
from graphsurgeon._train.follow.learning import DRAWS, WRITES
from graphsurgeon._train.follow.paths import Alone, Like, Path, Paths, Where, tensors_in
from graphsurgeon._train.follow.pending import HeldValue, Pending
from graphsurgeon._train.follow.stretch import ASKS_SHAPES, Stretch

_MAX_PEEKS = 256  # Ops of one stretch that may run twice, so that a value can be read without ending it.
ODD = Alone("takes an unusual argument, or an array that has just been written")


class Ending(NamedTuple):
    """What the code after a stretch does with its results."""

    is_final: bool = False  # If so, at most a backward pass follows.
    needs_nodes: bool = False  # Whether it looks into their histories.
    hooked: int | None = None  # The slot whose gradient it wants to see.
    returned: Tree = None


# It gives the tensors of the slots that are held, or None if the ops are to run as they are.
Serve = Callable[[Stretch, tuple[int, ...], Ending], list[Tensor] | None]


class Stretches:
    """Those of one call, of which the latest is open."""

    excuse = "an op before it has failed"  # Why a placeholder may never get a value.

    def __init__(self, paths: Paths, serve: Serve, is_whole: bool = False) -> None:
        """Where it `is_whole`, the graph has to show random draws too, and so they wait."""
        self._paths, self._serve, self._is_whole = paths, serve, is_whole
        self.stretch, self.left_alone = Stretch(paths.root, self), paths.left_alone
        self.held: list[HeldValue] = []
        self.breaks: list[str] = []  # Why stretches ended early.
        self.unseen: list[str] = []  # The ops on tensors that ran at once, and the values that were read.
        self.hidden: list[str] = []  # Those of them that gave or wrote tensors, which no graph shows.
        self._ended: list[Path] = []  # The stretches whose histories are still there.
        self._read: set[int] = set()  # The storages of their inputs.
        self._settings: Settings = []
        self._around, self._hooks, self._recorder = _torch.mode_stacks(), _torch.saved_tensor_hooks(), local.recorder

    def _need_histories(self) -> None:
        for path in self._ended:
            path.needs_history = True

    def may_write_later(self, tensor: Tensor, where: Where) -> bool:
        """Native code could read it meanwhile, unless it is the state of the module that is running."""
        owners = [module for module, _ in where.calls[-1:]]
        state = [value for module in owners for value in (*vars(module).values(), *module.buffers(recurse=False))]
        return not self.may_stop() or any([value is tensor for value in state])

    def may_stop(self) -> bool:
        return True

    def _alone(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], alone: Alone) -> Tree:
        """Run an op now. The stretch goes on if what the op reads is cheap to make, and has no history to lose."""
        if alone is ASKS_SHAPES:
            return unwatched(func, args, kwargs)
        stretch = self.stretch
        tensors = [t.value if type(t) is HeldValue else t for t in tensors_in((*args, *kwargs.values()))]
        made = {t.slot: t for t in tensors if type(t) is Pending and t.stretch is stretch}
        shown = _torch.storage_ids([t for t in tensors if type(t) is not Pending])
        is_in_the_way = not (stretch.written if alone.only_reads else stretch.storages.keys()).isdisjoint(shown)
        is_in_the_way |= stretch.random is not None and (alone.reason == DRAWS or not alone.only_reads)
        if tensors and alone.reason != "is in a custom Function":
            self.unseen.append(f"`{name}` ({user_line()}) {alone.reason}")
            self.hidden += self.unseen[-1:] if alone.gives_tensors or alone is ODD else ()
        if is_in_the_way and alone.reason == "is in a custom Function" and stretch.written.isdisjoint(shown):
            is_in_the_way = stretch.random is not None or name.endswith("_")
        if made and not is_in_the_way and (values := self.peek(made, alone.only_reads)) is not None:
            args, kwargs = tree_map_only(Pending, lambda t: values.get(t.slot, t), (args, kwargs))
        elif made or is_in_the_way:
            self._end_at(name, alone.reason, Ending())
        if alone.reason == WRITES and (tensors[0].requires_grad or not self._read.isdisjoint(shown[:1])):
            self._need_histories()  # One node for many ops could not follow the write, or be made again after it.
        return func(*args, **kwargs)

    def peek(self, made: dict[int, Any], only_reads: bool) -> dict[int, Tensor] | None:
        """Values for these placeholders, by slot. Unless the op `only_reads`, they become those values for good."""
        if self._is_whole and self.may_stop():  # The code is to read what the graph gives.
            return None
        stretch = self.stretch
        ops, shapes = stretch.ancestors(made)
        is_cheap = stretch.peeks + len(ops) <= _MAX_PEEKS and not any([op.is_costly for op in ops])
        tracked = [op for op in ops if any([type(item) is Like and item.requires_grad for item in op.items])]
        is_cheap &= self._is_whole or len(tracked) <= max(2, len(stretch.ops) // 2)  # Else they are the step itself.
        if any([op.has_effects for op in ops]) or not (is_cheap or stretch.at.needs_history):
            return None
        roots = stretch.roots()
        if not stretch.written.isdisjoint(
            _torch.storage_ids([stretch.inputs[-1 - s] for o in ops for s in o.reads if s < 0])
        ):
            return None
        if not only_reads:
            own = {roots[slot] for slot in made if roots[slot] >= 0}
            others = [slot for slot in stretch.held() if roots[slot] in own and slot not in made]
            if others or any([t.requires_grad or roots[s] < 0 for s, t in made.items()]):
                return None
        stretch.peeks += len(ops)
        with self.outside(), stretch.arrays.as_they_were():
            values = stretch.values_of(made, ops, shapes)
            if only_reads:
                return dict(zip(made, values, strict=True))
            stretch.give(made, values)
        return {}

    def make_leaf(self, tensor: Any) -> None:
        """It is about to become a weight."""
        self.stretch.leaves.pop(tensor.slot, None)
        self.end(f"{user_line()} makes a parameter", Ending(needs_nodes=True))

    def need_values(self, reason: str) -> None:
        self.end(reason, Ending())

    def _end_at(self, name: str, why: str, ending: Ending) -> None:
        if self.stretch.ops:
            self.end(f"`{name}` ({user_line()}) {why}", ending)

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Ops that were put off run under the modes and hooks around the call, and none from inside it."""
        stacks, tracing = _torch.mode_stacks(), (local.recorder, local.editors, local.following)
        with ExitStack() as stack:
            if (hooks := _torch.saved_tensor_hooks()) is not None and hooks != self._hooks:
                stack.enter_context(without_saved_hooks(self._hooks))
            if _torch.in_func_transform():
                stack.enter_context(outside_vmap())
                stack.enter_context(allowing_saved_hooks())
            stack.enter_context(_torch.with_function_modes())
            stack.enter_context(_torch.forward_ad_enabled(not torch.is_inference_mode_enabled()))
            try:
                _torch.set_mode_stacks(self._around)
                local.recorder, local.editors, local.following = self._recorder, (), self
                yield
            finally:
                if local.following is self:  # Else an interrupt cut this short, and it has been made up for.
                    _torch.set_mode_stacks(stacks)
                    local.recorder, local.editors, local.following = tracing

    def end(self, reason: str | None, ending: Ending) -> None:
        """Give values to all that is held."""
        stretch = self.stretch
        if not stretch.ops:
            return
        self.stretch, settings, self._settings = Stretch(self._paths.root, self), self._settings, []
        self.breaks += [reason] if reason is not None else []
        with self.outside(), stretch.arrays.as_they_were() as were_written:
            if have_changed(settings):
                stretch.drop_shadows()
                raise GraphSurgeonError(
                    f"A value that a custom Function reads was changed before {user_line()}, while the Function had "
                    "yet to run. Pass that value to it as an argument."
                )
            draws.check(stretch)
            if not self._is_whole:
                families.settle(self._paths, stretch)
            stretch.at.ends += 1
            self._ended.append(stretch.at)
            self._read.update(stretch.storages)
            held = stretch.held()
            found = None
            if self._is_whole or not were_written:
                found = self._serve(stretch, tuple(held), ending)
            if found is None:
                stretch.run_eagerly(may_adopt=not self._around[1] and self._hooks is None)
            else:
                stretch.give(held, found)


def unwatched(func: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
    with _torch.no_function_modes():
        return func(*args, **kwargs)
