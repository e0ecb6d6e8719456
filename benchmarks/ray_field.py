"""The ray field at two points of each ray, against two eager forwards. Tracing time is included."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import Row, Settings, assert_agree, first_line, race, ratio
from graphsurgeon._demo import WORK, RayField, rays, two_forwards, with_rerun

TARGETS = {4096: (1.8, 1.35, 1.05), 256: (1.4, 1.15, 1.0)}


def measure(settings: Settings) -> Iterator[Row]:
    field = RayField().to(settings.device)
    compiled = torch.compile(two_forwards, dynamic=False)
    for count, targets in TARGETS.items():
        d, x = rays(count, settings.device)
        for (name, work), target in zip(WORK.items(), targets, strict=True):
            title = f"ray field, {count} rays, {name}"
            contenders = {
                "eager": partial(work, two_forwards, field, d, x),
                "rerun": partial(work, with_rerun, field, d, x),
            }
            assert_agree(contenders["rerun"](), contenders["eager"](), 2e-2)
            failure = None
            if settings.compile:
                try:
                    assert_agree(work(compiled, field, d, x), contenders["eager"](), 2e-2)
                    contenders["compile"] = partial(work, compiled, field, d, x)
                except Exception as error:
                    failure = Row(title, "speedup of torch.compile", None, note=first_line(error))
            times = race(contenders, settings)
            yield ratio(title, "speedup of rerun", times["eager"], times["rerun"], f">= {target}")
            if "compile" in times:
                yield ratio(title, "speedup of torch.compile", times["eager"], times["compile"])
            elif failure is not None:
                yield failure
