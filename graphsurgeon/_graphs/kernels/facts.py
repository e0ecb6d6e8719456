"""What an ATen op writes, draws and costs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import is_costly

aten = torch.ops.aten

# These return their input's memory, although their schemas do not say so.
_SECRET_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk}
_ALLOCATORS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_REBINDS = {aten.resize_, aten.resize_as_, aten.set_}
# These overwrite the buffer that their forward filled, although their schemas do not say so.
_OVERWRITES: dict[Any, str] = {
    aten._cudnn_rnn_backward: "reserve",
    aten.miopen_rnn_backward: "reserve",
    aten.cudnn_batch_norm_backward: "reserveSpace",
    aten.batch_norm_backward: "reserve",
}

# By name, the ops that read only the shape and type of some operand, and the kernels that fill with one number.
READS_ONLY_TYPES = frozenset("to type_as view_as expand_as reshape_as broadcast_tensors".split())
FILLS = dict.fromkeys("zeros zeros_like new_zeros zero _efficientzerotensor".split(), 0)
FILLS |= dict.fromkeys("ones ones_like new_ones".split(), 1)

# Solvers read their status on the host, and raise by it. A few do so only for some sizes, but all count.
_SOLVERS = ("linalg_", "_linalg_", "cholesky", "_cholesky", "lu_")
_NO_SOLVERS = ("linalg_vector_norm", "linalg_cross")
_CHECKING = ("_assert", "binary_cross_entropy", "bincount", "histc")

PURE: set[str] = set()  # The custom ops that are known to draw nothing. Their element rules add them.

Argument = tuple[int, str]  # An argument's position and name.


class Facts:
    """What an op's schema says, and what it leaves out."""

    def __init__(self, op: _torch.OpOverload) -> None:
        self.op, self.call = op, _torch.bare_op(op)
        is_op = isinstance(op, _torch.OpOverload)
        arguments = _torch.schema_arguments(op) if is_op else []
        places = {argument.name: (i, argument.name) for i, argument in enumerate(arguments)}
        packet = op.overloadpacket if is_op else None
        is_aten = is_op and op.namespace == "aten"
        name = getattr(packet or op, "__name__", str(op))
        self.name = name.removesuffix("_") if is_aten and not name.endswith("__") else str(packet or op)
        tags = op.tags if is_op else ()
        self.custom = not is_aten
        self.pointwise = torch.Tag.pointwise in tags  # By the tag, which some pointwise kernels lack.
        self.shaped = is_aten and takes_only_shape(self.name)
        self.dynamic = torch.Tag.dynamic_output_shape in tags  # The shape of its result may depend on values.
        self.gives_number = torch.Tag.data_dependent_output in tags  # It hands an element to Python.
        self.solver = self.name.startswith(_SOLVERS) and self.name not in _NO_SOLVERS
        self.checks = self.solver or self.name.startswith(_CHECKING)  # It raises for some elements that are no index.
        self.copies = self.name in ("clone", "_to_copy")  # Perhaps to another dtype or device.
        self.composite = is_op and _torch.is_composite(op)
        self.kernels_on = _torch.devices_with_kernels(op) if self.composite else frozenset()
        self.aliases_first = packet is aten.set_  # It writes no element, but gives its argument other memory.
        self.costly = is_op and is_costly(packet)
        self.secret_view = packet in _SECRET_VIEWS  # Its result counts writes apart from its input.
        self.view = is_op and (op.is_view or self.secret_view)
        self.free = self.view or packet in _ALLOCATORS
        may_hide_draws = self.custom and self.name not in PURE  # Custom ops need not say.
        self.random = may_hide_draws or torch.Tag.nondeterministic_seeded in tags
        self.has_dropout = "dropout_p" in places or "dropout" in places
        # These kernels keep a random state of their own, and need not move the generator.
        self.private_dropout = (places["dropout"], places["train"]) if {"dropout_state", "train"} <= {*places} else None
        # Batch norm kernels update their running statistics without declaring it, and without a new `_version`.
        has_statistics = is_aten and "running_mean" in places and "backward" not in op.name()
        self.statistics = [places["running_mean"], places["running_var"]] if has_statistics else []
        self.training: Argument | bool = places.get("training", has_statistics and "_no_" not in op.name())
        written = [places[a.name] for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        self.secret_write = packet in _OVERWRITES  # Its results are new memory all the same.
        written += [places[_OVERWRITES[packet]]] if packet is not None and self.secret_write else []
        self.writes = [place for place in written if place not in self.statistics]
        self.reshapes = bool(self.writes) and torch.Tag.inplace_view in tags  # In place, as `t_`. It writes no element.
        # What it does is more than a function of elements: it may resize memory, or give a tensor other memory.
        has_out = any(argument.is_out for argument in arguments)
        self.opaque = self.custom or has_out or self.name.startswith("_foreach") or packet in _REBINDS
        self.has_effects = bool(self.writes or self.statistics or self.random)


def takes_only_shape(name: str) -> bool:
    """Whether a kernel or torch function of this name, such as `ones_like`, reads no element of its first tensor."""
    return name.endswith("_like") or (name.startswith("new_") and name != "new_tensor")


class _FactTable(dict[int, Facts]):
    """By the op's id, which is far quicker to hash than the op."""

    def of(self, op: _torch.OpOverload) -> Facts:
        return self.get(id(op)) or self.setdefault(id(op), Facts(op))


FACTS = _FactTable()


def tensors_at(places: Sequence[Argument], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Any] = []
    for position, name in places:
        value = args[position] if position < len(args) else kwargs.get(name)
        found += value if isinstance(value, (list, tuple)) else [value]
    return [tensor for tensor in found if isinstance(tensor, Tensor)]


def written_by(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a kernel changes, running statistics included."""
    return tensors_at([*facts.writes, *(facts.statistics if updates_statistics(facts, args) else ())], args, kwargs)


def updates_statistics(facts: Facts, args: Sequence[Any]) -> bool:
    training = facts.training
    return bool(facts.statistics) and (training if isinstance(training, bool) else args[training[0]])


def decomposed(mode: _torch.KernelMode, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Show `mode` the kernels of a composite op, as it would see them outside `inference_mode`."""
    with mode:
        return _torch.call_composite(op, args, kwargs)


def decomposes(facts: Facts, args: Sequence[Any]) -> bool:
    """An op may be a composite on one device and a kernel on another."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    return all(_torch.is_dense(tensor) and tensor.device.type not in facts.kernels_on for tensor in tensors)


def draws_privately(facts: Facts, args: Sequence[Any]) -> bool:
    return facts.private_dropout is not None and all(args[position] for position, _ in facts.private_dropout)
