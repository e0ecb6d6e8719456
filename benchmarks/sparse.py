"""Sparse Jacobians and Hessians, against the dense ones of torch.func and against colouring by hand."""

import subprocess
import sys
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsurgeon as gs
from benchmarks.timing import Row, Settings, assert_agree, ratio


def stencil(u: Tensor) -> Tensor:
    p = F.pad(u, (1, 1, 1, 1))
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u + u.exp()


def springs(x: Tensor) -> Tensor:
    stretch = x.diff() - 1
    return (stretch**2 / 2 + stretch**4 / 4).sum()


def _first_call(side: int, device: str) -> None:
    """Prints its seconds, and the process's peak memory in GB."""
    import resource

    u, start = torch.rand(side, side, device=device), time.perf_counter()
    matrix = gs.jacobian(stencil)(u)
    assert matrix.values().cpu().numel() == 5 * side**2 - 4 * side
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024))


def large(settings: Settings) -> Iterator[Row]:
    """It comes first, since a process starts with the peak memory of its parent."""
    side = settings.size(16, 512)
    code = f"from benchmarks.sparse import _first_call; _first_call({side}, {settings.device!r})"
    seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", code], text=True).split())
    yield Row(f"Jacobian of a stencil, {side} x {side}", "first call, seconds", seconds)
    yield Row(f"Jacobian of a stencil, {side} x {side}", "peak of the process, GB", peak)


def jacobians(settings: Settings) -> Iterator[Row]:
    side = settings.size(8, 64)
    work, u = f"Jacobian of a stencil, {side} x {side}", torch.rand(side, side, device=settings.device)
    sparse, dense = gs.jacobian(stencil), torch.func.jacrev(stencil)
    assert_agree(sparse(u).to_dense(), dense(u).reshape(side**2, -1))
    yield ratio(work, "speedup over jacrev", lambda: dense(u), lambda: sparse(u), settings, None)
    yield ratio(work, "the same, first call", lambda: dense(u), lambda: gs.jacobian(stencil)(u), settings, None)

    places = torch.arange(side, device=settings.device)
    colors, (rows, columns) = (places[:, None] + 2 * places) % 5, sparse(u).indices()
    seeds, taken = F.one_hot(colors).movedim(2, 0).float(), colors.flatten()[rows]

    def by_hand() -> Tensor:
        return torch.func.vmap(torch.func.vjp(stencil, u)[1])(seeds)[0].flatten(1)[taken, columns]

    yield ratio(work, "speedup over colouring by hand", by_hand, lambda: sparse(u).values(), settings)


def hessians(settings: Settings) -> Iterator[Row]:
    count = settings.size(50, 5000)
    x = torch.rand(count + 1, device=settings.device).cumsum(0)
    sparse, dense = gs.hessian(springs), torch.func.hessian(springs)
    assert_agree(sparse(x).to_dense(), dense(x))
    work = f"Hessian of {count:,} springs"
    yield ratio(work, "speedup over torch.func.hessian", lambda: dense(x), lambda: sparse(x), settings, None)


PARTS = [large, jacobians, hessians]
