"""What a run holds, with and without `keep=`, and whether memory stays flat without the cycle collector."""

import gc
from collections.abc import Iterator

import psutil
import torch

import graphsurgeon as gs
from benchmarks.patching import load
from benchmarks.timing import Row, Settings
from graphsurgeon._demo import RayField, rays, with_rerun


def _bytes_in_use(device: str) -> int:
    return psutil.Process().memory_info().rss if device == "cpu" else torch.accelerator.memory_allocated()


def _live_tensor_bytes() -> int:
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
    # A lazy copy shares its memory, and asking for `data_ptr` would end that.
    where = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
    blocks = {where(t) - t.storage_offset() * t.element_size(): t.untyped_storage().nbytes() for t in tensors}
    return sum(blocks.values())


def measure(settings: Settings) -> Iterator[Row]:
    model, _ = load(settings.device)
    ids = torch.randint(50_000, (1, 256), device=settings.device)
    for keep in (None, ["transformer.h.3"]):
        gc.collect()
        before = _live_tensor_bytes()
        with torch.no_grad():
            run = gs.trace(model, ids, {"use_cache": False, "logits_to_keep": 1}, keep=keep)
        yield Row(f"distilgpt2, 256 tokens, keep={keep}", "MB held", (_live_tensor_bytes() - before) / 1e6)
        del run

    field, (d, x) = RayField(depth=3).to(settings.device), rays(256, settings.device)
    gc.collect()
    gc.disable()
    try:
        for step in range(1100):
            if step == 100:
                before = _bytes_in_use(settings.device)
            sum(y.sum() for y in with_rerun(field, d, x)).backward()
        growth = (_bytes_in_use(settings.device) - before) / 1e6
    finally:
        gc.enable()
    yield Row("1000 trace, rerun, backward steps, collector off", "MB of growth", growth)
