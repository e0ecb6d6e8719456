"""The private PyTorch names that tell who can reach a tensor's memory. `tests/test_torch_contracts.py` pins them."""

from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch

_C: Any = torch._C

# PyTorch's own, whatever is patched over them. The library's use of memory is no escape.
DATA: Any = _C.TensorBase.data
SET = _C.TensorBase.set_
address_of = _C.StorageBase.data_ptr


def _present(places: dict[Any, str]) -> list[tuple[Any, str]]:
    return [(owner, name) for owner, names in places.items() for name in names.split() if hasattr(owner, name)]


# After any of these, the memory of the first argument can be written with no kernel.
RAW_ACCESS = _present(
    {
        Tensor: "numpy data_ptr",
        UntypedStorage: "data_ptr resize_ share_memory_ __getitem__",
        _C: "_to_dlpack _to_dlpack_versioned",  # Behind `__dlpack__`, which a subclass may know by its identity.
        torch: "to_dlpack",
        torch.utils.dlpack: "to_dlpack",
    }
)
# These write to their first argument, or give an alias of it, past its version counter.
UNCOUNTED = _present(
    {
        Tensor: "apply_ map_ map2_ storage unsafe_chunk unsafe_split unsafe_split_with_sizes",
        UntypedStorage: "copy_ fill_ __setitem__",
    }
)
# These write to the tensors in their first argument, and move no version counter.
FUSED_STEPS = _present({torch: "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"})
COLLECTIVES = _present(
    {
        getattr(torch.distributed, "ProcessGroup", None): "broadcast allreduce allreduce_coalesced reduce allgather "
        "_allgather_base all_gather_single gather scatter reduce_scatter _reduce_scatter_base reduce_scatter_single "
        "alltoall alltoall_base all_to_all_single recv recv_anysource"
    }
)


def key_of(storage: UntypedStorage) -> int:
    """The `storage_id` of the tensors on it."""
    return storage._cdata


def only_key_of(value: object) -> int | None:
    """The `storage_id` of an ordinary tensor, found without calling any mode. None for anything else."""
    try:
        return _C._storage_id(value) if type(value) is Tensor or type(value) is torch.nn.Parameter else None
    except RuntimeError:
        return None


def untyped(storage: torch.TypedStorage) -> UntypedStorage:
    return storage._untyped_storage  # The public way warns.


def count_tensors_on(storage: UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata) - 1  # One reference is the Python object's.


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The strided tensors in which it keeps its elements. Call it under `no_function_modes`."""
    if _torch.has_plain_memory(tensor) or tensor.is_quantized:
        return [tensor]
    with _torch.no_dispatch_modes():
        return [part for inner in _inside(tensor) if isinstance(inner, Tensor) for part in dense_parts(inner)]


def _inside(tensor: Tensor) -> list[Any]:
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return [tensor.detach().values()] if tensor.is_nested else []
    if tensor.is_sparse:
        return [tensor._values(), tensor._indices()]
    bare, by_rows = tensor.detach(), tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (bare.crow_indices(), bare.col_indices()) if by_rows else (bare.ccol_indices(), bare.row_indices())
    return [bare.values(), *indices]
