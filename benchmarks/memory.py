"""What a run holds, with and without `keep=`, and whether memory stays flat without the cycle collector."""

import gc
from collections.abc import Iterator

import torch

import graphsurgeon as gs
from benchmarks.models import distilgpt2
from benchmarks.timing import Row, Settings, Work
from graphsurgeon._show.command.demo.ray_field import RayField, rays, with_rerun


def resident_bytes() -> int:
    import psutil

    return psutil.Process().memory_info().rss


def _bytes_in_use(device: str) -> int:
    return resident_bytes() if device == "cpu" else torch.accelerator.memory_allocated()


def _live_tensor_bytes() -> int:
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
    blocks = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(blocks.values())


def growth_over(name: str, step: Work, settings: Settings) -> Row:
    """After a tenth as many steps to warm up."""
    steps = settings.size(10, 100 if settings.quick else 1000)
    gc.collect()
    gc.disable()
    try:
        for count in range(-steps // 10, steps):
            if count == 0:
                before = _bytes_in_use(settings.device)
            step()
        growth = (_bytes_in_use(settings.device) - before) / 1e6
    finally:
        gc.enable()
    return Row(f"{name}: {steps} steps, collector off", "MB of growth", growth)


def measure(settings: Settings) -> Iterator[Row]:
    model, _ = distilgpt2(settings)
    ids = torch.randint(50_000, (1, 256), device=settings.device)
    for keep in (None, ["transformer.h.3"]):
        gc.collect()
        before = _live_tensor_bytes()
        with torch.no_grad():
            run = gs.trace(model, ids, {"use_cache": False, "logits_to_keep": 1}, keep=keep)
        yield Row(f"distilgpt2, 256 tokens, keep={keep}", "MB held", (_live_tensor_bytes() - before) / 1e6)
        del run

    field, (d, x) = RayField(3, settings.size(16, 512)).to(settings.device), rays(256, settings.device)
    yield growth_over(
        "trace, rerun, backward", lambda: sum(y.sum() for y in with_rerun(field, d, x)).backward(), settings
    )
