"""Questions about elements. Each is the first on its run, so it includes working out the run's rules."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import graphsurgeon as gs
from benchmarks.models import distilgpt2, resnet18
from benchmarks.timing import Row, Settings, Work, ratio


def first_question(run: gs.Run, ask: Callable[[gs.Run], Any]) -> Work:
    def work() -> Any:
        run._outcome().held.lowered = None
        return ask(run)

    return work


def measure(settings: Settings) -> Iterator[Row]:
    model, image = resnet18(settings).eval(), torch.randn(1, 3, 224, 224, device=settings.device)
    run = gs.trace(model, image)
    queries: dict[str, Callable[[gs.Run], Any]] = {
        "dependencies of a logit": lambda run: gs.dependencies(run, (0, 7))[0],
        "dependencies of a unit in layer2": lambda run: gs.dependencies(run, (0, 5, 14, 14), of="layer2")[0],
        "influence of a pixel on layer4": lambda run: gs.influence(run, (0, 0, 9, 9), site=0, of="layer4"),
    }
    for name, ask in queries.items():
        work = first_question(run, ask)
        yield ratio(f"resnet18, {name}", "cost in forwards", work, lambda: model(image), settings, None)

    model, _ = distilgpt2(settings)
    ids = torch.randint(50_000, (1, 128), device=settings.device)
    embedded = model.transformer.wte(ids).detach().requires_grad_()
    logits = model(inputs_embeds=embedded).logits

    def one_backward() -> None:
        assert not torch.autograd.grad(logits[0, 64].sum(), embedded, retain_graph=True)[0][0, 65:].any()

    def check() -> None:
        gs.assert_causal(gs.trace(model, ids), dim=1, of="output.logits")

    # Every position's backward costs the same, so one is timed.
    row = ratio("distilgpt2, 128 tokens, trace and assert_causal", "speedup", one_backward, check, settings, None)
    row.value, row.low, row.high = (128 * each for each in (row.value, row.low, row.high))
    row.note = f"128 x {row.note}"
    yield row
