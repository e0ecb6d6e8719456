"""What a flat graph of kernels cannot stand for. Each check raises `Declined`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._graphs.autograd.history import source_among
from graphsurgeon._graphs.tape.tape import FUNCTION, Node
from graphsurgeon._train.compile.script import Declined
from graphsurgeon._train.follow.custom_functions import Impure, Settings, settings_of
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.runtime import follower


def check_tape(flow: Flow) -> Settings:
    """Returns what the custom Functions read from Python."""
    tape, settings = flow.tape, []
    for node in flow.nodes:
        problem = _problem_with(node, flow)
        if problem is None and node.kind is FUNCTION:
            try:
                settings += settings_of(node.func.__self__)
            except Impure as reason:
                problem = f"calls `{node.name}`, which {reason}, so its Python code has to run"
        if problem is not None:
            raise Declined(f"{tape.locate(node)} {problem}")
    return settings


def _problem_with(node: Node, flow: Flow) -> str | None:
    values = [value for slot in (*node.inputs, *node.outputs) if (value := flow.values[slot]) is not None]
    if node.modes.region is not None or node.modes.saved_hooks is not None:
        return "is checkpointed, or has other hooks on its saved tensors"
    if any(draw.is_private for draw in node.draws):
        return "has dropout inside cuDNN, whose masks cannot be drawn again"
    if node.name in ("register_hook", "retain_grad"):
        return f"calls `{node.name}` on a value inside the step"
    if (node.modes.dtype, node.modes.backends) != (flow.tape.modes.dtype, flow.tape.modes.backends):
        return "runs under another default dtype, or other backend flags"
    for value in values:
        if type(value) not in (Tensor, nn.Parameter) or not _torch.is_dense(value):
            return f"uses a {'sparse, nested or quantized tensor' if type(value) is Tensor else type(value).__name__}"
    results = (flow.values[slot] for slot in node.outputs)
    if _torch.is_custom_op(node.func) and any(value is not None and value.requires_grad for value in results):
        return f"calls the custom op `{node.name}`, whose backward may be any Python code"
    return None


def ambient_problem() -> str | None:
    """What around a call needs eager PyTorch's own autograd nodes."""
    return "anomaly detection is on" if torch.is_anomaly_enabled() else follower.ambient_problem()


def check_wrt(tensors: Sequence[Tensor], wrt: dict[int, str]) -> None:
    """`wrt` has the inputs that an inner `autograd.grad` differentiates by, each with that line.

    The graph holds only the paths that start inside the call.
    """
    has_twins = len(set(map(id, tensors))) < len(tensors)
    for position, where in wrt.items():
        tensor = tensors[position]
        if _torch.has_gradient_hooks(tensor) or tensor.retains_grad:
            raise Declined(f"{where} differentiates with respect to a tensor that has a hook or retains its gradient")
        if has_twins and sum(other is tensor for other in tensors) > 1:
            raise Declined(f"{where} differentiates with respect to an argument that the call also reaches otherwise")
    if (source := source_among(tensors, [tensors[position] for position in wrt])) is not None:
        where = next(where for position, where in wrt.items() if tensors[position] is source)
        raise Declined(
            f"{where} differentiates with respect to a tensor that another input was computed from. "
            "Compute that input inside the call"
        )


def check_written(tensors: Sequence[Tensor], written: dict[int, str]) -> None:
    storages = _torch.storage_ids(list(tensors))
    if len(set(storages)) < len(storages):
        for position, where in written.items():
            if storages.count(storages[position]) > 1:
                raise Declined(f"{where} writes to memory that several inputs share")
