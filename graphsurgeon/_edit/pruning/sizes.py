"""Keep the attributes that state sizes in step with pruned weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base._torch.module_tables import weights_of
from graphsurgeon._edit.pruning.coupling import Coupling
from graphsurgeon._graphs.kernels.graph import Value
from graphsurgeon._graphs.tape.tape import OP, Node, Tape
from graphsurgeon._runs.replay.lowered import Lowered

Sizes = dict[tuple[nn.Module, str], Any]  # By module and attribute.
_INPUTS, _OUTPUTS = ("in_features", "in_channels"), ("out_features", "out_channels")


class SizeAttribute(int):
    """An attribute's value that says where it came from, so that a recording shows which ops it reaches."""

    home: tuple[nn.Module, str]


@contextmanager
def traceable_sizes(model: nn.Module) -> Iterator[None]:
    homes = [(m, name, value) for m in model.modules() for name, value in vars(m).items() if type(value) is int]
    try:
        for module, name, value in homes:
            vars(module)[name] = size = SizeAttribute(value)
            size.home = module, name
        yield
    finally:
        for module, name, value in homes:
            vars(module)[name] = value


def new_sizes(tape: Tape, lowered: Lowered, externals: dict[int, Tensor], coupling: Coupling) -> Sizes:
    """The attributes of the model that have to change with the weights. It is asked before either does."""
    sizes = _at_boundaries(tape, lowered.values, coupling) | _used_sizes(tape, lowered.values, coupling)
    sizes |= _heads_per_key(tape, lowered.values, coupling)
    for module, weight in _weights(tape, lowered.values, externals).items():
        if coupling.shrinks(weight):
            kept = coupling.kept(weight, weight.tensor())
            found = _layer_sizes(vars(module), weight.shape, tuple(kept.shape), _groups_gone(module, lowered, coupling))
            if weight.step is not None and isinstance(vars(module).get("weight"), Tensor):
                found["weight"] = kept.detach()  # A hook computes it at each call, and others read it before.
            sizes |= {(module, name): size for name, size in found.items()}
    return sizes


def _used_sizes(tape: Tape, values: dict[int, Value], coupling: Coupling) -> Sizes:
    """Those that a reshape or a split takes as the size of a dimension that shrinks."""
    used, sizes = {size.home for node in tape.nodes for size in _numbers(node) if type(size) is SizeAttribute}, Sizes()
    for node in tape.nodes:
        if node.kind is not OP or not node.outputs or node.name.startswith(("conv", "group_norm")):
            continue
        out, numbers = values[node.outputs[0]], _numbers(node)
        shrunk = {dim: coupling.size(out, dim) for dim in range(out.ndim) if (out, dim) in coupling.gone}
        start = numbers[0] % values[node.inputs[0]].ndim - 1 if node.name == "unflatten" else 0
        is_shape = node.name == "unflatten" or (len(numbers) == out.ndim and not node.name.startswith("split"))
        for i, size in enumerate(numbers):
            dims = [dim for dim in shrunk if out.shape[dim] == size and (not is_shape or dim == start + i)]
            if dims and type(size) is SizeAttribute:
                sizes[size.home] = shrunk[dims[0]]
        if node.module is not None and node.name in ("view", "reshape", "unflatten"):
            # A `forward` that reshapes to -1 heads never reads how many there are.
            changes = {out.shape[dim]: new for dim, new in shrunk.items()}
            for home, value in _integers(node.module, ("heads", "n_head", "all_head_size")):
                if home not in used and value in changes:
                    sizes.setdefault(home, changes[value])
    return sizes


def _numbers(node: Node) -> list[int]:
    parts = (part for value in (*node.args, *node.kwargs.values()) for _, part in tree.walk(value))
    flat = [each for part in parts for each in (part if isinstance(part, tuple) else (part,))]
    return [each for each in flat if type(each) in (int, SizeAttribute)]


def _integers(module: nn.Module, endings: tuple[str, ...]) -> list[tuple[tuple[nn.Module, str], int]]:
    return [((module, name), n) for name, n in vars(module).items() if type(n) is int and name.endswith(endings)]


def _heads_per_key(tape: Tape, values: dict[int, Value], coupling: Coupling) -> Sizes:
    """A kernel that shares the keys out itself is not told how many heads read each. With a mask, code repeats them."""
    sizes = Sizes()
    for node in tape.nodes:
        if node.kwargs.get("enable_gqa") and node.module is not None:
            query, key = (values[slot] for slot in node.inputs[:2])
            for home, value in _integers(node.module, ("groups", "rep", "repeats", "per_kv")):
                if value * key.shape[-3] == query.shape[-3]:
                    sizes[home] = coupling.size(query, query.ndim - 3) // coupling.size(key, key.ndim - 3)
    return sizes


def _weights(tape: Tape, values: dict[int, Value], externals: dict[int, Tensor]) -> dict[nn.Module, Value]:
    """The tensor that each layer's sizes describe. Under a parametrization, it is what the layer's op receives."""
    found = {}
    for node in tape.nodes:
        if node.kind is OP and node.module is not None and len(node.inputs) > 1:
            is_computed = "weight" in vars(node.module) or nn.utils.parametrize.is_parametrized(node.module, "weight")
            if is_computed and node.name.startswith(("conv", "linear", "embedding")):
                found[node.module] = values[node.inputs[1]]
    slots = {id(tensor): slot for slot, tensor in externals.items() if slot in values}
    for module in tape.names.modules.values():
        own = weights_of(module)
        if mains := [slots[id(own[name])] for name in ("weight", "running_mean") if id(own.get(name)) in slots]:
            found[module] = values[mains[0]]
    return found


def _at_boundaries(tape: Tape, values: dict[int, Value], coupling: Coupling) -> Sizes:
    """Those by which a module describes its input and output, as a wrapper of a layer does without a weight."""
    sizes = Sizes()
    for node in tape.nodes:
        if node.place is not None and node.place.role in ("input", "output") and node.outputs:
            value = values[node.outputs[0]]
            changes = {
                value.shape[d]: coupling.size(value, d) for d in range(value.ndim) if (value, d) in coupling.gone
            }
            for name in _INPUTS if node.place.role == "input" else _OUTPUTS:
                if type(size := vars(node.place.owner).get(name)) is int and size in changes:
                    sizes[node.place.owner, name] = changes[size]
    return sizes


def _groups_gone(module: nn.Module, lowered: Lowered, coupling: Coupling) -> int:
    for step in lowered.graph.steps:
        count = step["groups"] or step["group"] if step.origin.module is module and step.facts else None
        if count and (slices := coupling.gone.get((step.out, 1))) is not None:
            return int(slices.reshape(count, -1).all(1).sum())
    return 0


def _layer_sizes(own: dict[str, Any], old: tuple[int, ...], shape: tuple[int, ...], groups_gone: int) -> dict[str, Any]:
    """Those by which a layer with the attributes `own` describes its weight, which had the shape `old`."""
    groups = own["groups"] - groups_gone if type(own.get("groups")) is int else 1
    first, second = shape[0], shape[-1] if len(shape) < 3 else shape[1] * groups
    outputs, inputs = (second, first) if own.get("transposed") else (first, second)
    sizes: dict[str, Any] = dict.fromkeys(_OUTPUTS, outputs) | dict.fromkeys(_INPUTS, inputs)
    sizes |= {"num_features": first, "num_channels": first, "num_parameters": first, "embedding_dim": second}
    sizes |= {"nx": first, "nf": second, "groups": groups}
    if "num_groups" in own and old[0] // own["num_groups"] * (own["num_groups"] - groups_gone) == shape[0]:
        sizes["num_groups"] = own["num_groups"] - groups_gone
    sizes = {name: size for name, size in sizes.items() if type(own.get(name)) is int}
    if "normalized_shape" in own:
        sizes["normalized_shape"] = shape if isinstance(own["normalized_shape"], tuple) else first
    return sizes
