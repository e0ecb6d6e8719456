"""The channels that a user names, as slices of a recorded call's values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from graphsurgeon._edits.coupling import Axis
from graphsurgeon._elements.relations import Mask
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._kernels.graph import Value
from graphsurgeon._tape.grammar import Site, short
from graphsurgeon._tape.sites import Sites
from graphsurgeon._tape.tape import Tape

Positions = slice | list[int] | list[bool]


def positions_by_site(channels: object) -> dict[Site, Positions]:
    """A generator is read here, once, however many layers its site matches."""
    if not isinstance(channels, Mapping):
        raise GraphSurgeonError('`channels` takes positions by layer, as in channels={"layer1.0.conv1": [0, 5]}.')
    return {site: _positions(site, given) for site, given in channels.items()}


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
        f"The channels of `{short(site)}` are {given!r}. Give whole numbers as in [0, 5], a slice, or a Boolean mask "
        "that is True where a channel goes."
    )


def slices_at(
    tape: Tape, values: dict[int, Value], sites: Sites, site: Site, positions: Positions
) -> Iterator[tuple[Axis, Mask]]:
    for target in sites.all(site):
        if len(target.slots) != 1 or not (value := values[target.slots[0]]).ndim:
            raise GraphSurgeonError(f"`{target.label}` is not one tensor with channels. Name a layer.")
        maker = next(n for n in reversed(tape.nodes[: target.node.index + 1]) if n.func and n.outputs)
        is_last = maker.name in ("linear", "embedding", "layer_norm", "view", "matmul", "addmm") or value.ndim < 3
        dim = value.ndim - 1 if is_last else 1
        yield (value, dim), _mask(target.label, positions, value.shape[dim])


def _mask(label: str, positions: Positions, size: int) -> Mask:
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
