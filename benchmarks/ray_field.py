"""The ray field at two points of each ray, against two eager forwards. Tracing time is included."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import Row, Settings, peer, ratio
from graphsurgeon._show.command.demo.ray_field import WORK, RayField, rays, two_forwards, with_rerun


def sizes(settings: Settings) -> list[tuple[int, torch.dtype, str]]:
    """Counts of rays and dtypes that suit the device, each with a title."""
    if settings.is_cpu:
        return [(count, torch.float32, f"ray field, {count} rays") for count in settings.size((8,), (4096, 256))]
    dtypes = {"": torch.float32, ", bf16": torch.bfloat16}
    return [(n, dtype, f"ray field, {n} rays{name}") for n in (20_000, 200_000) for name, dtype in dtypes.items()]


def tolerance(dtype: torch.dtype) -> float:
    return 2e-2 if dtype is torch.float32 else 0.5  # In bf16 the second point is only roughly on the ray.


def measure(settings: Settings) -> Iterator[Row]:
    compiled = torch.compile(two_forwards, dynamic=False)
    for count, dtype, size in sizes(settings):
        field, (d, x) = RayField().to(settings.device, dtype), rays(count, settings.device, dtype)
        for name, work in WORK.items():
            eager, rerun, other = (
                partial(work, method, field, d, x) for method in (two_forwards, with_rerun, compiled)
            )
            yield ratio(f"{size}, {name}", "speedup of rerun", eager, rerun, settings, tolerance(dtype))
            yield from peer(f"{size}, {name}", "speedup of torch.compile", eager, other, settings, tolerance(dtype))
