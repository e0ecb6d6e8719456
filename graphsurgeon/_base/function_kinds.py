"""The few torch functions that are more than their ATen ops."""

import enum
from typing import Any

from graphsurgeon._base import _torch


class Need(enum.Enum):
    """What a torch function needs of a shared tensor."""

    OPS = enum.auto()  # Only that its ATen ops work.
    WRITES = enum.auto()
    COSTLY = enum.auto()  # Sharing may start here.
    LOOKUP = enum.auto()
    SHAPE = enum.auto()  # The stand-in knows the answer.
    ASKS_OF_ROWS = enum.auto()  # The rows give the same answer.
    NEEDS_WHOLE = enum.auto()
    NEEDS_GRADIENT = enum.auto()  # Whole, and with a gradient of its own.


_NAMED = {
    Need.COSTLY: "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d matmul __matmul__ mm "
    "bmm addmm baddbmm einsum scaled_dot_product_attention multi_head_attention_forward _grouped_mm lstm gru "
    "rnn_tanh rnn_relu",
    Need.LOOKUP: "embedding",
    Need.SHAPE: "shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cuda is_cpu is_mps "
    "is_xpu is_meta is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_floating_point is_complex "
    "is_signed is_conj is_neg is_contiguous stride element_size itemsize nbytes get_device __hash__ names",
    Need.ASKS_OF_ROWS: "requires_grad is_leaf is_inference retains_grad _base _version",
    Need.NEEDS_WHOLE: "tolist numpy __array__ __dlpack__ __repr__ __format__ __reduce_ex__ __deepcopy__ data_ptr "
    "const_data_ptr storage untyped_storage storage_offset is_set_to is_shared share_memory_ record_stream apply_ map_ "
    "map2_ as_subclass set_ resize_ resize_as_ as_strided_ "
    "detach_ backward tensor as_tensor asarray new_tensor new from_dlpack",
    Need.NEEDS_GRADIENT: "grad register_hook retain_grad requires_grad_ register_post_accumulate_grad_hook",
}
_KINDS = {name: kind for kind, names in _NAMED.items() for name in names.split()}
_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag"}
_IN_PLACE = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}
_known: dict[Any, tuple[str, Need]] = {}


def kind_of(func: Any) -> tuple[str, Need]:
    """With the function's name, or that of the attribute which it gets or sets."""
    return _known.get(func) or _known.setdefault(func, _kind_of(func))


def _kind_of(func: Any) -> tuple[str, Need]:
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None) or "torch"
    if _torch.is_custom_op(func):  # Its own name says nothing of what it does.
        return str(getattr(func, "overloadpacket", func)), Need.OPS
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if name != "__get__":
            return attribute, Need.NEEDS_WHOLE
        return attribute, Need.OPS if attribute in _VIEW_ATTRIBUTES else _KINDS.get(attribute, Need.NEEDS_WHOLE)
    if not module.startswith("torch"):  # It may do anything with its tensors.
        return name, Need.NEEDS_WHOLE
    writes = name in _IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_") if name.endswith("__") else name, _KINDS.get(name, Need.WRITES if writes else Need.OPS)
