"""Keeping a decoder's cache in step when a block that wrote to it is gone.

Such a cache has a slot for each block, and the model asks one of them, often the first, how many tokens it has seen.
Numbering the other blocks anew would pair them with the wrong entries of the config's lists, such as which blocks have
a sliding window. So the slot stays, and gets zeros for each token, which nothing reads.
"""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError

POSITION = re.compile(r"layer_(idx|id|index|num|number)")  # The attribute by which a module knows its slot.
_VACANCY = "_gs_vacancy"


class Vacancy(NamedTuple):
    """The slots that a module wrote to and its replacement does not, and those that only the replacement does."""

    label: str
    slots: tuple[int, ...]
    foreign: tuple[int, ...]


def slots_of(module: object, with_vacancies: bool = True) -> set[int]:
    own = [vars(each) for each in module.modules()] if isinstance(module, nn.Module) else []
    kept = {slot for each in own if with_vacancies and _VACANCY in each for slot in each[_VACANCY].slots}
    return kept | {n for each in own for name, n in each.items() if type(n) is int and POSITION.fullmatch(name)}


def vacancy_of(label: str, old: nn.Module, new: Sequence[object], parent: nn.Module | None) -> Vacancy | None:
    """`new` has the modules that run in place of `old`."""
    before, after = slots_of(old), {slot for each in new for slot in slots_of(each)}
    if before <= after:
        return None
    for sibling in parent.children() if parent is not None else ():
        if sibling is old:
            break
        if type(sibling) is type(old) and slots_of(sibling) == before:
            return None  # It is a cross-attention, and the tokens are counted by the attention before it.
    foreign = {slot for each in new for slot in slots_of(each, with_vacancies=False)} - before
    return Vacancy(label, tuple(sorted(before - after)), tuple(sorted(foreign)))


def filling_slots(new: nn.Module, vacancy: Vacancy) -> nn.Module:
    """`new`, which from now on fills the slots. If it has others already, a second module with the same weights."""
    if _VACANCY in vars(new):
        new = copy.copy(new)
    else:
        new.register_forward_pre_hook(fill_own_slots, with_kwargs=True)
    vars(new)[_VACANCY] = vacancy
    return new


def fill_own_slots(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if cache_among(args, kwargs) is not None:
        fill(vars(module)[_VACANCY], args, kwargs)


def cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for value in (*args, *kwargs.values()):
        if hasattr(type(value), "get_seq_length"):
            return getattr(value, "self_attention_cache", value)
    return None


def fill(vacancy: Vacancy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    cache = cache_among(args, kwargs)
    if vacancy.foreign:
        raise GraphSurgeonError(
            f"What replaces `{vacancy.label}` uses slot {vacancy.foreign[0]} of the cache, which is another block's. "
            f"Give it a copy of its own with the `layer_idx` {vacancy.slots[0]}, or pass `use_cache=False`."
        )
    try:
        hidden = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        for slot in vacancy.slots:
            _advance(cache, slot, hidden)
    except (StopIteration, AttributeError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise GraphSurgeonError(
            f"`{vacancy.label}` is gone, and its slot in this {type(cache).__name__} cannot be kept in step "
            f"({type(error).__name__}: {error}). Use another kind of cache, or pass `use_cache=False`."
        ) from error


def _advance(cache: Any, slot: int, hidden: Tensor) -> None:
    batch, tokens, _ = hidden.shape
    layer = cache.layers[slot] if slot < len(cache.layers) else None
    if layer is None and cache.layer_class_to_replicate is None:
        return  # The block read another's slot.
    if hasattr(layer, "update_conv_state"):
        cache.update_conv_state(hidden.new_zeros(batch, 1, tokens), slot, conv_kernel_size=1)
    if layer is None or hasattr(layer, "keys"):
        known = getattr(layer, "keys", None), getattr(layer, "values", None)  # A static cache may have its shapes.
        likes = [each if each is not None and each.ndim == 4 else hidden[:, None, :, :1] for each in known]
        cache.update(*(like.new_zeros(batch, like.shape[1], tokens, like.shape[3]) for like in likes), slot)
