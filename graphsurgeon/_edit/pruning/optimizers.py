"""Pruning the state that existing optimizers hold. A fused step does not check its shapes, and would mix it up."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.living import living
from graphsurgeon._edit.surgery.cuts import Cut


def pruned_states(cuts: dict[Tensor, Cut], names: dict[int, str]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """For the weights that are about to be cut, each entry of an optimizer's state that changes, with its new value."""
    try:
        return list(_pruned(cuts, names))
    except GraphSurgeonError:
        pass
    gc.collect()  # That optimizer may be garbage.
    return list(_pruned(cuts, names))


def _pruned(cuts: dict[Tensor, Cut], names: dict[int, str]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for optimizer in living(lambda cls: issubclass(cls, torch.optim.Optimizer)):
        for weight, state in list(vars(optimizer).get("state", {}).items()):
            if weight not in cuts or not isinstance(state, dict):
                continue
            for key, value in state.items():
                if (
                    not isinstance(value, Tensor)
                    or not value.ndim
                    or (value.numel() == 1 and value.ndim != weight.ndim)
                ):
                    continue
                if value.ndim != weight.ndim or any(
                    a not in (1, b) for a, b in zip(value.shape, weight.shape, strict=True)
                ):
                    raise GraphSurgeonError(
                        f"Cannot prune `{names.get(id(weight))}`: a {type(optimizer).__name__} holds `{key}` for it "
                        "in a form that cannot be pruned. Call `optimizer.state.clear()`, or delete the optimizer."
                    )
                cut = cuts[weight](value.expand(weight.shape))
                yield state, key, cut[tuple(slice(1 if size == 1 else None) for size in value.shape)].contiguous()
