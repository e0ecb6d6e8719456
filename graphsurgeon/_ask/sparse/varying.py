"""Which tensors of a call may hold other values in the next one. The pattern must not rest on those."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._graphs.elements.rules.table import RULES
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, written_by
from graphsurgeon._graphs.kernels.graph import outputs_of


def reads_values(kernel: str) -> bool:
    return RULES.get(kernel) is not RULES["zeros_like"]


def is_arbitrary(facts: Facts) -> bool:
    """Whether a kernel's results vary even though its inputs do not."""
    return facts.random or (facts.free and not facts.view)  # The second only allocates.


class Varying(_torch.KernelMode):
    """Follows some tensors, weights and random draws through a call, a storage at a time.

    That takes a third of the time of lowering the call, which only its backward pass needs.

    Indices and masks that are chosen from numbers without a gradient, as neighbours are from `x.detach()`, do not
    count. The pattern rests on them, and is found again when they change.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.met_weights = False
        self._held = {_torch.storage_id(tensor): tensor for tensor in tensors}  # Held, so that no id is used again.

    def __contains__(self, tensor: Tensor) -> bool:
        return _torch.storage_id(tensor) in self._held

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with _torch.no_function_modes():
            facts, kwargs, held = FACTS.of(op), kwargs or {}, self._held
            varies, is_detached = False, True
            for tensor in outputs_of((*args, *kwargs.values()), ()):
                if (storage := _torch.storage_id(tensor)) in held:
                    varies = True
                elif tensor.requires_grad or isinstance(tensor, nn.Parameter):
                    held[storage], varies, self.met_weights = tensor, True, True
                if storage in held:
                    is_detached &= tensor.is_floating_point() and not tensor.requires_grad
            result = facts.call(*args, **kwargs)
            if not facts.view and ((varies and reads_values(facts.name)) or is_arbitrary(facts)):
                for tensor in outputs_of(result, written_by(facts, args, kwargs) if facts.has_effects else ()):
                    is_choice = is_detached and not (tensor.is_floating_point() or tensor.is_complex())
                    if is_arbitrary(facts) or not is_choice:
                        held[_torch.storage_id(tensor)] = tensor
            return result
