"""The CUDA kernels that read a value on the host out of any mode's sight. No CUDA graph can hold them."""

import torch

from graphsurgeon._graphs.kernels.graph import Step, Value

_WAITING = frozenset(
    """triangular_solve geqrf ormqr histc mode isin segment_reduce embedding_renorm _ctc_loss _ctc_loss_backward
    _cudnn_ctc_loss _fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional""".split()
)
# These read one argument, if it is a tensor on the device.
_READ = {
    "normal": ("std",),
    "masked_fill": ("value",),
    "index_fill": ("value",),
    "linspace": ("start", "end"),
    "logspace": ("start", "end"),
}


def waits_for_device(step: Step, device: torch.device) -> bool:
    if step.facts is None:
        return False
    if step.name in ("index_put", "_index_put_impl", "_unsafe_index_put"):  # It counts the elements of a mask.
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in step["indices"])
    if step.name in _READ:
        return any(type(step[name]) is Value and step[name].device == device for name in _READ[step.name])
    return step.name in _WAITING or step.facts.solver
