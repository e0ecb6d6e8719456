"""Calls by which surgery looks at a model and checks its own work. They leave no mark."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.compare import default_tolerance
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._capture.record import Recording, record
from graphsurgeon._errors import GraphSurgeonError


def rehearse(caller: str, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    template, tensors = tree.flatten((args, kwargs))
    with outside_any_trace(f"calls {caller}"), torch.enable_grad():  # Attention layers then call their children.
        recording = record(model, *tree.build(template, [tensor.detach().clone() for tensor in tensors]))
        recording.roll_back(own_draws=True)
    if recording.tape.escape is not None:
        raise GraphSurgeonError(f"{caller} cannot follow this call: {recording.tape.escape}. Pass a part of the model.")
    return recording


def results_of(recording: Recording) -> list[Tensor]:
    return [tensor.detach() for tensor in tree.flatten(recording.output)[1]]


def agree(found: list[Tensor], expected: list[Tensor], precision: torch.dtype | None) -> bool:
    """By norm, since rounding grows with depth."""

    def is_close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not b.is_floating_point():
            return a.shape == b.shape
        tolerance, (a, b) = default_tolerance(precision or b.dtype), (t.float().nan_to_num(0, 0, 0) for t in (a, b))
        return bool((a - b).norm() <= max(1e-5, 3 * tolerance) * b.norm() + 1e-12)

    return len(found) == len(expected) and all(map(is_close, found, expected))


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """The block may set attributes, children, and the `.data` and `.grad` of weights."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), *_torch.tables(module))]
    tensors = [(tensor, tensor.data, tensor.grad) for tensor in (*model.parameters(), *model.buffers())]
    try:
        yield
    except BaseException:
        for table, old in tables:
            table.clear()
            table.update(old)
        for tensor, data, grad in tensors:
            give_data(tensor, data, grad)
        raise


def give_data(tensor: Tensor, data: Tensor, grad: Tensor | None = None) -> None:
    """The tensor stays the same object, so that ties and optimizers keep it. Autograd forgets its old shape."""
    tensor.grad = None
    if tensor.requires_grad:  # Another dtype makes it drop the node that gathers its gradient.
        tensor.data = data.new_empty(0, dtype=torch.float16 if data.dtype is torch.float32 else torch.float32)
    tensor.data = data
    tensor.grad = grad
