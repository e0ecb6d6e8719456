"""The private PyTorch names for the process-wide flags that choose kernels."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends

_C: Any = torch._C


def attention_backends() -> tuple[SDPBackend, ...]:
    """The enabled attention backends, in order of priority."""
    flags = [getattr(_C, f"_get_{name}_sdp_enabled")() for name in ("cudnn", "flash", "mem_efficient", "math")]
    return _attention_backends(*flags, *_C._get_sdp_priority_order())


@functools.cache
def _attention_backends(*_: int) -> tuple[SDPBackend, ...]:
    return tuple(_cur_sdpa_kernel_backends(with_priority=True))


def _matmul_precision() -> str | None:
    try:
        return _C._get_float32_matmul_precision()
    except RuntimeError:  # It was set through the newer flags below.
        return None


def _set_matmul_precision(precision: str | None) -> None:
    _C._set_float32_matmul_precision(precision or "highest")


_FLAGS = "mkldnn_enabled cudnn_enabled cudnn_benchmark cudnn_deterministic deterministic_algorithms".split()
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
_GETTERS = [getattr(_C, f"_get_{name}") for name in _FLAGS] + [_matmul_precision]
_GETTERS += [functools.partial(_C._get_fp32_precision_getter, *key) for key in _PRECISIONS]
_SETTERS = [getattr(_C, f"_set_{name}") for name in _FLAGS] + [_set_matmul_precision]
_SETTERS += [functools.partial(_C._set_fp32_precision_setter, *key) for key in _PRECISIONS]


def backend_flags() -> tuple[Any, ...]:
    """The process-wide flags that choose kernels and their precision."""
    return tuple(map(operator.call, _GETTERS))


def float32_precision(flags: tuple[Any, ...], device: str, op: str) -> str:
    """As in "ieee", "tf32" or "bf16", for "matmul", "conv" or "rnn"."""
    return flags[_PRECISIONS.index(("cuda" if device == "cuda" else "mkldnn", op)) - len(_PRECISIONS)]


def set_backend_flags(flags: tuple[Any, ...]) -> None:
    for get, put, value in zip(_GETTERS, _SETTERS, flags, strict=True):
        if get() != value:
            put(value)


@contextlib.contextmanager
def without_vendor_kernels() -> Iterator[None]:
    """Turn off oneDNN and cuDNN. Their public `flags` would reset other settings too."""
    before = _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()
    try:
        _C._set_mkldnn_enabled(False)
        _C._set_cudnn_enabled(False)
        yield
    finally:
        _C._set_mkldnn_enabled(before[0])
        _C._set_cudnn_enabled(before[1])
