"""How a followed call treats each torch function, as far as the function itself tells."""

import enum
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.function_kinds import Need, kind_of
from graphsurgeon._runs.capture.roles import Role, describe


class Way(enum.Enum):
    """What a function needs of a tensor whose op is put off."""

    SHAPE = enum.auto()  # The placeholder knows the answer.
    PLAIN = enum.auto()  # It can wait, and no backend flag changes what it does.
    OP = enum.auto()  # Its first run shows whether it can wait.
    GRAD = enum.auto()
    FLAG = enum.auto()  # It sets `requires_grad`.
    DROPOUT = enum.auto()
    NOISE = enum.auto()  # It draws, and reads no elements.
    LITERAL = enum.auto()  # It makes a tensor of Python's or NumPy's data.
    READS = enum.auto()  # It turns elements into Python's values.
    FIELD = enum.auto()  # It gets or sets what autograd keeps beside the elements.
    RESHAPES = enum.auto()  # In place.
    HOOK = enum.auto()
    BACKWARD = enum.auto()
    ESCAPES = enum.auto()  # It may read or write any of its tensors, now or later.


_NAMED = {
    Way.SHAPE: "requires_grad is_inference retains_grad _set_grad_enabled",
    Way.PLAIN: "add sub mul div truediv radd rsub rmul rdiv rtruediv neg pow square sqrt abs exp log sin cos tanh "
    "sigmoid relu softplus silu sum mean getitem cat stack view reshape t T transpose permute unsqueeze squeeze "
    "unbind split ones_like zeros_like detach contiguous",
    Way.DROPOUT: "dropout dropout1d dropout2d dropout3d",
    Way.NOISE: "rand randn randint randperm rand_like randn_like randint_like",
    Way.LITERAL: "tensor as_tensor new_tensor new",
    Way.READS: "tolist repr format __repr__ __format__ storage_offset",
    Way.FIELD: "grad grad_fn is_leaf _base _version",
    Way.HOOK: "register_hook retain_grad register_post_accumulate_grad_hook",
    Way.RESHAPES: "squeeze_ unsqueeze_ t_ transpose_ swapdims_ swapaxes_",
}
_WAYS = {name: way for way, names in _NAMED.items() for name in names.split()}
_SPECIAL: dict[Any, Way] = {
    torch.autograd.grad: Way.GRAD,
    torch.autograd.backward: Way.BACKWARD,
    Tensor.backward: Way.BACKWARD,
    Tensor.requires_grad_: Way.FLAG,
    Tensor.requires_grad.__set__: Way.FLAG,  # type: ignore[attr-defined]
}
_known: dict[Any, tuple[str, Way]] = {}


def way_of(func: Any) -> tuple[str, Way]:
    """With the function's name."""
    return _known.get(func) or _known.setdefault(func, _way_of(func))


def _way_of(func: Any) -> tuple[str, Way]:
    name, kind = kind_of(func)
    described = describe(func)
    if func in _SPECIAL:
        return "autograd.grad" if func is torch.autograd.grad else name, _SPECIAL[func]
    if not described.is_pytorchs or _torch.is_higher_order(func):
        return name, Way.ESCAPES
    if kind is Need.SHAPE or name in _WAYS:
        return name, _WAYS.get(name, Way.SHAPE)
    can_wait = kind in (Need.OPS, Need.COSTLY, Need.LOOKUP, Need.WRITES) and described.role is not Role.ESCAPE
    return name, Way.OP if can_wait else Way.ESCAPES
