"""The tensor that the user's code holds while its op is put off."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import twin
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._runs.capture.stand_ins import StandIns
from graphsurgeon._train.follow.paths import Like


class Pending(Tensor):
    """It has a shape and no elements. Once its op has run it becomes an ordinary tensor, in place."""

    stretch: Any  # The one whose op makes it.
    slot: int
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(like: Like, stretch: Any, slot: int) -> Pending:
        tensor = wrappers.shell(Pending, like.shape, like.strides, like, like.requires_grad)
        tensor.stretch, tensor.slot = stretch, slot
        return tensor

    def as_subclass(self, cls: Any) -> Any:
        return real(self).as_subclass(cls)

    def _become_parameter(self, _: bool) -> None:
        """`nn.Parameter` takes it for a subclass, which it would only mark."""
        self.stretch.owner.make_leaf(self)
        if type(self) is Tensor:
            self.__class__ = nn.Parameter  # type: ignore[assignment]

    vars()[wrappers.PARAMETER_MARK] = property(lambda _: False, _become_parameter)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:  # type: ignore[override]
        """Native code or another thread called an op. Autograd has run, and linked the result to the stand-ins."""
        facts, given = FACTS.of(op), {}

        def noted(tensor: Pending) -> Tensor:
            given[id(value := real(tensor))] = tensor
            return value

        with _torch.no_function_modes(), wrappers.Layers.now().with_autograd().entered():
            args, kwargs = tree_map_only(Pending, noted, (args, kwargs or {}))
            if facts.writes and torch.is_grad_enabled() and id(args[0]) not in given:
                raise GraphSurgeonError(
                    f"Cannot follow native code that writes with `{facts.name}` ({user_line()}). Call that outside "
                    "the rewritten function, or inside a custom autograd Function."
                )
            stretch, result = next(iter(given.values())).stretch, op(*args, **kwargs)
            if facts.writes and (shell := given.get(id(result))) is not None:  # As by `squeeze_`, within `matmul`.
                with wrappers.Layers.now().without_autograd().entered():
                    wrappers.move(shell, result.shape, result.stride(), 0)
            if facts.name == "detach":  # As in `Variable(t)`, which goes on to set flags on it.
                return result
            return tree_map_only(
                Tensor, lambda t: given[id(t)] if id(t) in given else HeldValue.over(t, stretch), result
            )


class HeldValue(Pending):
    """Its op has run, but PyTorch held on to it, so it could not become `value`. It does when the call ends."""

    value: Tensor

    @staticmethod
    def over(value: Tensor, stretch: Any) -> Tensor:
        """It hides a tensor's history from a layer of autograd that would overwrite it."""
        if not _torch.is_dense(value):
            return value
        return _holding(Pending.of(Like.of(value)._replace(requires_grad=False), stretch, -1), value)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Tree], types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        args, kwargs = tree_map_only(HeldValue, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def _holding(tensor: Any, value: Tensor) -> Tensor:
    tensor.__class__, tensor.value = HeldValue, value
    tensor.stretch.owner.held.append(tensor)
    return tensor


def real(tensor: Any) -> Tensor:
    """The tensor that stands where `tensor` did, with elements."""
    if type(tensor) is Pending and (owner := tensor.stretch.owner).stretch is tensor.stretch:
        owner.need_values(f"native code, a custom Function or another thread uses a value at {user_line()}")
    if type(tensor) is Pending:
        raise GraphSurgeonError(f"A tensor that {user_line()} uses has no value: {tensor.stretch.owner.excuse}.")
    return tensor.value if type(tensor) is HeldValue else tensor


def resolve(tensor: Any, value: Tensor, may_twin: bool) -> Tensor:
    """Make `tensor` be `value`, which no other code may hold. It gives what later ops are to use.

    Autograd may hold it. A twin then serves, unless a write through a view would have to reach its history.
    """
    if not wrappers.turn_into(tensor, value):
        is_leaf = value.requires_grad and _torch.is_leaf(value)
        if not may_twin or is_leaf or not wrappers.turn_into(tensor, _twin(value)):
            _holding(tensor, value)
            return value
    del vars(tensor)["stretch"], vars(tensor)["slot"]
    return tensor


def _twin(value: Tensor) -> Tensor:
    with _torch.without_modes():
        return twin(value) if value.requires_grad else value.detach()


def release(tensors: list[Any]) -> None:
    """At the end of the call. The latest go first, since their false histories hold the earlier ones."""
    while tensors:
        value = (tensor := tensors.pop()).value
        if not (value.requires_grad and _torch.is_leaf(value)):  # A view of that would not get its `.grad`.
            with torch.enable_grad(), _torch.without_modes():
                if wrappers.turn_into(tensor, value.view_as(value)):
                    del vars(tensor)["stretch"], vars(tensor)["slot"], vars(tensor)["value"]


def _all_real(value: Tree) -> Tree:
    if local.following.stretch.has_effects:
        local.following.need_values(f"{user_line()} calls TorchScript")
    with _torch.no_function_modes():
        return tree_map_only(Pending, real, value)


def _applied(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    following = local.following
    if following is not None and following.is_listening:
        with following.unheard():
            if (result := following.put_off_function(function, args, kwargs)) is not None:
                return result
    stretch = next((each.stretch for each in (*args, *kwargs.values()) if isinstance(each, Pending)), None)
    with _torch.no_function_modes():
        args, kwargs = tree_map_only(Pending, real, (args, kwargs))
    with STAND_INS.passing(function):
        result = function.apply(*args, **kwargs)

    def hidden(each: Any) -> Any:
        return HeldValue.over(each, stretch or following.stretch) if isinstance(each, Tensor) else each

    with _torch.no_function_modes():
        return tuple(map(hidden, result)) if isinstance(result, tuple) else hidden(result)


def _is_heard(_: Any) -> bool:
    return local.following is not None and local.following.is_listening


STAND_INS = StandIns(Pending, lambda: local.following, _applied, _all_real, _is_heard)


def _spare_placeholders() -> None:
    """`FlopCounterMode` hooks each module's tensors only to tell modules apart in backward, which a program cannot."""
    register = getattr(*wrappers.TRACKER_HOOK)

    def on_ordinary(tensors: Iterable[Tensor], hook: Callable[..., None]) -> Any:
        return register([] if local.following is not None and local.following.is_on else tensors, hook)

    TRACKERS.set(*wrappers.TRACKER_HOOK, on_ordinary)


TRACKERS = MonkeyPatches(_spare_placeholders)
