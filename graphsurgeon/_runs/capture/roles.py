"""What the recorder has to know about a torch function before calling it."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree


class Role(enum.Enum):
    """The kinds of torch function that the recorder treats differently."""

    ORDINARY = enum.auto()
    CONSTANT = enum.auto()  # Reads what no change can alter, such as the dtype.
    LAYOUT = enum.auto()  # Reads a shape, a stride or a flag.
    VIEW = enum.auto()  # Always gives a view, so it has no kernels worth watching.
    FLAGS = enum.auto()  # Changes a tensor in place without running a kernel.
    ATTENTION = enum.auto()  # Obeys `sdpa_kernel`.
    GRAD = enum.auto()
    ESCAPE = enum.auto()  # Hands out something that we cannot follow.


class Described(NamedTuple):
    """A torch function's name on the tape, its role and, if the tape cannot repeat it, the reason."""

    name: str
    role: Role
    escape: str = ""
    is_pytorchs: bool = True


_ROLES = {
    Role.CONSTANT: "dtype device layout is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_nested "
    "is_mkldnn is_quantized is_floating_point is_complex is_signed element_size itemsize get_device names has_names "
    "hash is_acceptable",
    Role.LAYOUT: "shape size dim ndim ndimension numel nelement nbytes len stride storage_offset is_contiguous "
    "is_same_size requires_grad is_leaf retains_grad is_inference",
    Role.VIEW: "view view_as t T mT transpose permute split chunk unbind squeeze unsqueeze expand expand_as unflatten",
    Role.FLAGS: "requires_grad_ set_requires_grad detach_ retain_grad register_hook",
    Role.ATTENTION: "scaled_dot_product_attention multi_head_attention_forward",
}
_ESCAPES = {
    "reads a tensor through NumPy": "numpy array array_wrap dlpack cuda_array_interface",
    "reads a tensor's memory directly": "data_ptr const_data_ptr untyped_storage storage set_ share_memory_ reduce_ex",
    "copies a tensor with `deepcopy`": "deepcopy",
    "looks into the autograd graph": "grad_fn _base _version register_post_accumulate_grad_hook",
    "calls `backward`": "backward",
    "uses a tensor's `.grad`": "grad set_grad _grad",
    "assigns to a tensor's `.data`": "set_data",
    "applies a Python function to elements": "apply_ map_ map2_",
    "uses forward-mode differentiation": "_make_dual _unpack_dual",
}
_BY_NAME = {name: (role, "") for role, names in _ROLES.items() for name in names.split()} | {
    name: (Role.ESCAPE, why) for why, names in _ESCAPES.items() for name in names.split()
}
_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"} | {
    name: name for name in ("add", "sub", "mul", "div", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
}


def _name(func: Any) -> str:
    if isinstance(func, _torch.OpOverload):
        return func.overloadpacket.__name__
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        owner = func.__self__
        name = ("set_" if name == "__set__" else "") + getattr(owner, "fget", owner).__name__
    if not (name.startswith("__") and name.endswith("__")):
        return "sub" if name == "rsub" else name
    name = name[2:-2]
    if name not in _OPERATORS and name[0] in "ri" and name[1:] in _OPERATORS:
        return _OPERATORS[name[1:]] + ("_" if name[0] == "i" else "")
    return _OPERATORS.get(name, name)


@functools.lru_cache(maxsize=8192)
def describe(func: Callable[..., Tree]) -> Described:
    name = _name(func)
    if func is torch.autograd.grad:
        return Described("autograd_grad", Role.GRAD)
    if _torch.is_higher_order(func):
        return Described(name, Role.ESCAPE, f"calls the higher-order op `{name}`")
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return Described(name, Role.ESCAPE, f"communicates through `{name}`")
    if not (getattr(func, "__module__", None) or "torch").startswith("torch") or _torch.is_custom_op(func):
        return Described(name, Role.ORDINARY, is_pytorchs=False)  # Its name promises nothing.
    return Described(name, *_BY_NAME.get(name, (Role.ORDINARY, "")))
