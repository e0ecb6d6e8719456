"""Checks each of the demo's workloads against eager PyTorch, and then times both."""

from collections.abc import Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._show.command.demo import language_model, physics, ray_field
from graphsurgeon._show.command.demo.contest import Contest
from graphsurgeon._show.draw import draw
from graphsurgeon._show.measure.benchmark import benchmark


def _contests(count: int, device: str, is_check: bool = False) -> Iterator[Contest]:
    """Those for the check are in float64, so that rounding cannot hide a wrong second derivative."""
    for contests in (language_model.contests, physics.contests, ray_field.contests):
        yield from contests(count, device, is_check)


def run_demo(picture: Path, device: str, count: int) -> None:
    torch.manual_seed(0)
    console = Console(highlight=False, markup=False)
    draw(ray_field.both_runs(ray_field.RayField().to(device), *ray_field.rays(count, device))[1], picture)
    checks = _contests(64, "cpu" if torch.device(device).type == "mps" else device, True)  # That has no float64.
    pairs = (pair for each in checks for pair in zip(each.eager(), each.ours(), strict=True))
    if not (error := float(torch.stack([(a - b).detach().abs().max() for a, b in pairs]).max())) < 1e-9:
        raise GraphSurgeonError(f"The results differ from eager PyTorch's by {error:.1e}. Please report this.")
    table = Table("Work", "By", title=f"Beside eager PyTorch, on {device}")
    for heading in ("GFLOP\neager", "GFLOP\nours", "ms\neager", "ms\nours", "Speedup"):
        table.add_column(heading, justify="right")
    for each in _contests(count, device):
        each.ours()  # A compiled step gets ready at its first call.
        result = benchmark(each.eager, each.ours, seconds=0, check=False)
        flops, (before, after) = (f"{count / 1e9:.3g}" for count in result.flops), result.seconds
        table.add_row(each.work, each.by, *flops, f"{before * 1e3:.0f}", f"{after * 1e3:.0f}", f"{before / after:.2f}x")
    console.print(table)
    console.print(f"Values and gradients match eager PyTorch, to {error:.0e} in float64.")
    console.print(f"Wrote {picture}: what the ray field's rerun computed and what it spliced.")
