"""Random numbers in eager's order. Mostly they are drawn at once, and are inputs. Some draws have to wait."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.randomness import same_state
from graphsurgeon._base.tracing import local
from graphsurgeon._train.follow.paths import Like
from graphsurgeon._train.follow.stretch import Stretch


def noise_of(dropout: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """What a dropout multiplies by. None where it draws nothing, or where half precision would round its scale."""
    tensor = args[0] if args else None
    given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
    rate, is_training = given.get("p"), given.get("training", given.get("train"))
    if not (isinstance(tensor, Tensor) and tensor.layout is torch.strided and not tensor.is_nested):
        return None
    if not (rate and is_training and tensor.is_floating_point() and (tensor.is_cpu or tensor.itemsize > 2)):
        return None
    return dropout(torch.ones_like(Like.of(tensor).blank()), *args[1:], **kwargs)


def _run_draws(name: str) -> None:
    following = local.following
    has_draws = following is not None and following.stretch.random is not None and following.is_listening
    if has_draws and (following.may_stop() or not name.startswith("get_")):
        following.need_values(f"{user_line()} uses the random generator after a draw")


class _Generator:
    """Stands in for the CPU's generator inside `torch.random`, whose functions are imported under many names."""

    def __getattr__(self, name: str) -> Any:
        _run_draws(name)
        return getattr(torch.default_generator, name)


def _after_draws(function: Callable[..., object], name: str) -> Callable[..., object]:
    @functools.wraps(function)
    def after_draws(*args: object, **kwargs: object) -> object:
        _run_draws(name)
        return function(*args, **kwargs)

    return after_draws


def _patch() -> None:
    _patches.set(torch.random, "default_generator", _Generator())
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        owner = torch.get_device_module(accelerator)
        for name in vars(owner).keys() & {"get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all", "seed"}:
            _patches.set(owner, name, _after_draws(getattr(owner, name), name))


_patches = MonkeyPatches(_patch)
heard = _patches.installed  # For a block in which draws that wait have to run before a generator is read or seeded.


def check(stretch: Stretch) -> None:
    """Other threads draw when they like, so beside them only a new seed tells."""
    for generator, state in stretch.random.states.items() if stretch.random is not None else ():
        now, count = generator.get_state(), None if threading.active_count() == 1 else 8
        if not same_state(now[:count], state[:count]):
            stretch.drop_shadows()
            source = next(op.where.source for op in stretch.ops if op.draws)
            raise GraphSurgeonError(
                f"The random generator was seeded or used out of sight while the draw at {source} had yet to run. "
                "Seed it with `torch.manual_seed`, and draw in native code before or after the call."
            )
