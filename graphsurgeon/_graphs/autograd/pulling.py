"""Products with a Jacobian, through a graph that stays for the next one."""

import torch
from torch import Tensor


def pulled(output: Tensor, source: Tensor, seed: Tensor, create_graph: bool = False) -> Tensor:
    """The dense gradient at `source`, which is zero if none arrives."""
    found = None
    if output.requires_grad:
        (found,) = torch.autograd.grad(output, source, seed, True, create_graph, allow_unused=True)
    if found is None:
        return seed.new_zeros(source.shape, dtype=source.dtype, device=source.device)
    return found.to_dense() if found.is_sparse else found


def uneven_seed(like: Tensor) -> Tensor:
    """Random weights near one, since equal ones could cancel, as they do behind a softmax."""
    draws = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (draws + 0.5).to(like.device, like.dtype)
