"""The ordinary tensors that put-off work will read. They must hold the same values by then."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.seals import Seal, verify

_COPIED_BYTES = 2**16  # Labels and masks are copied, so that their owner may go on to write them.
_watched: "weakref.WeakSet[ReadTensor]" = weakref.WeakSet()


@contextlib.contextmanager
def unplanned() -> Iterator[None]:
    """The plan does not see this block's kernels, whose count depends on the sizes. Other dispatch modes do."""
    with _torch.without_modes([mode for mode in _torch.mode_stacks()[1] if not hasattr(mode, "heads")]):
        yield


class ReadTensor:
    """A tensor as it was when an op took it."""

    def __init__(self, tensor: Tensor) -> None:
        self.is_tracked = torch.is_grad_enabled() and tensor.requires_grad
        self._seal: Seal | None = None
        with unplanned():
            if not tensor.requires_grad and tensor.nbytes <= _COPIED_BYTES:
                tensor = tensor.clone()
            else:
                self._seal = Seal().add([tensor])
                _watch_optimizers()
                _watched.add(self)
        self.tensor, self._version = tensor, _torch.version(tensor)

    def _is_intact(self) -> bool:
        if self._seal is None:
            return True
        with unplanned():
            verify([(self._seal, None)])
        return _torch.version(self.tensor) == self._version and not self._seal.is_broken

    def read(self) -> Tensor:
        if not self._is_intact():
            raise GraphSurgeonError(
                f"gs.checkpoint put off a wide layer's result, which is needed at {user_line()}, but a tensor of shape "
                f"{list(self.tensor.shape)} that it comes from has been written since. Read the result before that "
                "write, or raise the budget."
            )
        return self.tensor

    def keep_old_values(self) -> None:
        if self._is_intact():
            with torch.enable_grad():
                self.tensor, self._seal = self.tensor.clone(), None
            _watched.discard(self)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Logits that the caller still holds are those of the old weights."""
    if _watched:
        stepped = {_torch.storage_id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for source in list(_watched):
            if _torch.storage_id(source.tensor) in stepped:
                source.keep_old_values()
