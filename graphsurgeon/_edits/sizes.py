"""Keep the attributes that state sizes in step with pruned weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from graphsurgeon._base import tree
from graphsurgeon._edits.coupling import Coupling
from graphsurgeon._kernels.graph import Value
from graphsurgeon._tape.tape import OP, Node, Tape


class Size(int):
    """An attribute's value that says where it came from, so that a recording shows which ops it reaches."""

    home: tuple[nn.Module, str]


@contextmanager
def traceable_sizes(model: nn.Module) -> Iterator[None]:
    homes = [(m, name, value) for m in model.modules() for name, value in vars(m).items() if type(value) is int]
    try:
        for module, name, value in homes:
            vars(module)[name] = size = Size(value)
            size.home = module, name
        yield
    finally:
        for module, name, value in homes:
            vars(module)[name] = value


def update_used_sizes(tape: Tape, values: dict[int, Value], coupling: Coupling) -> None:
    """Those that a reshape or a split takes as the size of a dimension that shrinks."""
    used = {size.home for node in tape.nodes for size in _numbers(node) if type(size) is Size}
    for node in tape.nodes:
        if node.kind is not OP or not node.outputs or node.name.startswith(("conv", "group_norm")):
            continue
        out, numbers = values[node.outputs[0]], _numbers(node)
        shrunk = {dim: coupling.size(out, dim) for dim in range(out.ndim) if (out, dim) in coupling.gone}
        start = numbers[0] % values[node.inputs[0]].ndim - 1 if node.name == "unflatten" else 0
        is_shape = node.name == "unflatten" or (len(numbers) == out.ndim and not node.name.startswith("split"))
        for i, size in enumerate(numbers):
            dims = [dim for dim in shrunk if out.shape[dim] == size and (not is_shape or dim == start + i)]
            if dims and type(size) is Size:
                vars(size.home[0])[size.home[1]] = shrunk[dims[0]]
        if node.module is not None and node.name in ("view", "reshape", "unflatten"):
            _update_counts_of_heads(node.module, {out.shape[dim]: new for dim, new in shrunk.items()}, used)


def _numbers(node: Node) -> list[int]:
    parts = (part for value in (*node.args, *node.kwargs.values()) for _, part in tree.walk(value))
    flat = [each for part in parts for each in (part if isinstance(part, tuple) else (part,))]
    return [each for each in flat if type(each) in (int, Size)]


def _update_counts_of_heads(module: nn.Module, changes: dict[int, int], used: set[Any]) -> None:
    """A `forward` that reshapes to -1 heads never reads how many there are."""
    for name, value in vars(module).items():
        if name.endswith(("heads", "n_head", "all_head_size")) and type(value) is int and (module, name) not in used:
            vars(module)[name] = changes.get(value, value)
            used.update([(module, name)] * (value in changes))


def update_layer_sizes(module: nn.Module, old: tuple[int, ...], groups_gone: int) -> None:
    """Those by which a layer describes its `weight`, which had the shape `old`."""
    own, weight = vars(module), module.weight if module.weight is not None else module.running_mean
    shape = tuple(weight.shape)  # type: ignore[arg-type]
    if "num_groups" in own and old[0] // own["num_groups"] * (own["num_groups"] - groups_gone) == shape[0]:
        own["num_groups"] -= groups_gone
    if "groups" in own:
        own["groups"] -= groups_gone
    first, second = shape[0], shape[-1] if len(shape) < 3 else shape[1] * own.get("groups", 1)
    outputs, inputs = (second, first) if own.get("transposed") else (first, second)
    sizes = {"out_features": outputs, "out_channels": outputs, "in_features": inputs, "in_channels": inputs}
    sizes |= {"num_features": first, "num_channels": first, "num_parameters": first, "embedding_dim": second}
    sizes |= {"nx": first, "nf": second}
    own.update({name: size for name, size in sizes.items() if type(own.get(name)) is int})
    if "normalized_shape" in own:
        own["normalized_shape"] = shape if isinstance(own["normalized_shape"], tuple) else first
