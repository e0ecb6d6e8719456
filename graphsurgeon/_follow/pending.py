"""The tensor that the user's code holds while its op is put off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graphsurgeon import _torch
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._capture.stand_ins import StandIns
from graphsurgeon._errors import GraphSurgeonError, user_line
from graphsurgeon._follow.paths import Like
from graphsurgeon._kernels.facts import FACTS
from graphsurgeon._torch import wrappers


class Pending(Tensor):
    """It has a shape and no elements. Once its op has run it becomes an ordinary tensor, in place."""

    owner: Any  # The `Following` that can run its op.
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(like: Like, owner: Any) -> Pending:
        tensor = wrappers.shell(Pending, like.shape, like.strides, like, like.requires_grad)
        tensor.owner = owner
        return tensor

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
                    f"gs.compile cannot follow native code that writes with `{facts.name}` ({user_line()}). Call that "
                    "outside the compiled function, or inside a custom autograd Function."
                )
            owner, result = next(iter(given.values())).owner, op(*args, **kwargs)
            return tree_map_only(Tensor, lambda t: given[id(t)] if id(t) in given else Held.over(t, owner), result)


class Held(Pending):
    """Its op has run, but PyTorch held on to it, so it could not become `value`. It does when the call ends."""

    value: Tensor

    @staticmethod
    def over(value: Tensor, owner: Any) -> Tensor:
        """It hides a tensor's history from a layer of autograd that would overwrite it."""
        if not _torch.is_dense(value):
            return value
        return _holding(Pending.of(Like.of(value)._replace(requires_grad=False), owner), value)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Tree], types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        args, kwargs = tree_map_only(Held, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def _holding(tensor: Any, value: Tensor) -> Tensor:
    tensor.__class__, tensor.value = Held, value
    tensor.owner.held.append(tensor)
    return tensor


def real(tensor: Any) -> Tensor:
    """The tensor that stands where `tensor` did, with elements."""
    if type(tensor) is Pending:
        tensor.owner.run("native code, a custom Function or another thread uses a value", is_end=False)
    if type(tensor) is Pending:
        raise GraphSurgeonError(f"The tensor at {user_line()} has no value: an op before it failed in gs.compile.")
    return tensor.value if type(tensor) is Held else tensor


def resolve(tensor: Pending, value: Tensor) -> Tensor:
    """Make `tensor` be `value`, which nobody else may hold. It gives what later ops are to use."""
    if not wrappers.turn_into(tensor, value):
        _holding(tensor, value)
        return value
    del vars(tensor)["owner"]
    return tensor


def release(tensors: list[Any]) -> None:
    """At the end of the call. The latest go first, since their false histories hold the earlier ones."""
    while tensors:
        value = (tensor := tensors.pop()).value
        if not (value.requires_grad and _torch.is_leaf(value)):  # A view of that would not get its `.grad`.
            with torch.enable_grad():
                if wrappers.turn_into(tensor, value.view_as(value)):
                    del vars(tensor)["owner"], vars(tensor)["value"]


def _all_real(value: Tree) -> Tree:
    with _torch.no_function_modes():
        return tree_map_only(Pending, real, value)


def _applied(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    owner = next(each.owner for each in (*args, *kwargs.values()) if isinstance(each, Pending))
    args, kwargs = _all_real((args, kwargs))
    result = function.apply(*args, **kwargs)
    with _torch.no_function_modes():
        if isinstance(result, tuple):
            return tuple(Held.over(each, owner) if isinstance(each, Tensor) else each for each in result)
        return Held.over(result, owner) if isinstance(result, Tensor) else result


STAND_INS = StandIns(Pending, lambda: local.following, _applied, _all_real)
