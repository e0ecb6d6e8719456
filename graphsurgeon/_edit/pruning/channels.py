"""The channels that a user names, as slices of a recorded call's values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.pruning.coupling import Axis
from graphsurgeon._graphs.elements.relations import Mask
from graphsurgeon._graphs.kernels.graph import Value
from graphsurgeon._graphs.tape.grammar import Site, short
from graphsurgeon._graphs.tape.sites import Sites

Positions = slice | list[int] | list[bool]
_FEATURES_LAST = frozenset("linear embedding layer_norm rms_norm view matmul addmm".split())
_FEATURES_FIRST = ("conv", "batch_norm", "group_norm", "instance_norm")


def positions_by_site(channels: object) -> dict[Site, Positions | float]:
    """A generator is read here, once, however many layers its site matches."""
    if not isinstance(channels, Mapping):
        raise GraphSurgeonError('`channels` takes positions by layer, as in channels={"layer1.0.conv1": [0, 5]}.')
    return {site: float(each) if is_share(site, each) else _positions(site, each) for site, each in channels.items()}


def is_share(site: Site, given: object) -> bool:
    if isinstance(given, (float, np.floating)) and not 0 <= given < 1:
        raise GraphSurgeonError(f"The share of `{short(site)}` is {given}. Give one from 0 to below 1, such as 0.25.")
    return isinstance(given, (float, np.floating))


def _positions(site: Site, given: Any) -> Positions:
    if isinstance(given, slice):
        return given
    if isinstance(given, (Tensor, np.ndarray)):
        items = given.reshape(-1).tolist()
    else:
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes, Mapping)) else [given]
    items = [each.tolist() if isinstance(each, (Tensor, np.ndarray, np.generic)) else each for each in items]
    kinds = {type(each) is bool for each in items}
    if len(kinds) > 1 or isinstance(given, bool) or not all(isinstance(each, int) for each in items):
        _refuse(site, given)
    return items


def _refuse(site: Site, given: object) -> NoReturn:
    raise GraphSurgeonError(
        f"The channels of `{short(site)}` are {given!r}. Give whole numbers as in [0, 5], a slice, a Boolean mask "
        "that is True where a channel goes, or a share such as 0.25."
    )


def axes_at(values: dict[int, Value], sites: Sites, site: Site) -> Iterator[tuple[str, Axis]]:
    for target in sites.all(site):
        if len(target.slots) != 1 or not (value := values[target.slots[0]]).ndim:
            raise GraphSurgeonError(f"`{target.label}` is not one tensor with channels. Name a layer.")
        yield target.label, (value, _feature_dim(value))


def _feature_dim(value: Value) -> int:
    """That of the nearest layer before it, as activations, sums and transposes have moved it."""
    queue, seen = [(value, list(range(value.ndim)))], {value}
    for each, dims in queue if value.ndim > 2 else ():  # `dims` has the place in `value` of each of its dimensions.
        if (step := each.step) is None:
            continue
        if step.origin.name in _FEATURES_LAST and len(dims) == each.ndim:
            return dims[-1]
        if step.origin.name.startswith(_FEATURES_FIRST):
            return dims[1]
        if step.name in ("permute", "transpose") and len(dims) == each.ndim:
            order = [dim % each.ndim for dim in step["dims"] or range(each.ndim)]
            if step.name == "transpose":
                order[step["dim0"]], order[step["dim1"]] = order[step["dim1"]], order[step["dim0"]]
            dims = [dims[order.index(dim)] for dim in range(each.ndim)]
        for source in (source for source in step.inputs if source not in seen):
            if source.ndim == each.ndim or source.shape[:2] == each.shape[:2]:
                seen.add(source)
                queue.append((source, dims if source.ndim == each.ndim else dims[:2]))
    return min(1, value.ndim - 1)


def mask_at(label: str, axis: Axis, positions: Positions) -> Mask:
    size = axis[0].shape[axis[1]]
    if isinstance(positions, slice):
        try:
            positions = list(range(size)[positions])
        except (TypeError, ValueError):
            _refuse(label, positions)
    if positions and type(positions[0]) is bool:
        if len(positions) != size:
            raise GraphSurgeonError(
                f"`{label}` has {size} channels, and its mask has {len(positions)}. Give it {size}."
            )
        return np.array(positions)
    if not all(-size <= each < size for each in positions):
        raise GraphSurgeonError(f"`{label}` has channels 0 to {size - 1}, and was given {positions!r}.")
    mask = np.zeros(size, bool)
    mask[positions] = True
    return mask
