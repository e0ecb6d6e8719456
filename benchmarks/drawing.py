"""The size of each picture of resnet18 and distilgpt2 beside the peers', and the time for a large autograd graph."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import graphsurgeon as gs
from benchmarks.models import distilgpt2, resnet18
from benchmarks.timing import Row, Settings, first_line


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits


def torchviz(model: Any, x: Any) -> str:
    import torchviz

    return torchviz.make_dot(model(x), dict(model.named_parameters())).source


def torchview(model: Any, x: Any) -> str:
    import torchview

    return torchview.draw_graph(model, x, device=x.device, expand_nested=True).visual_graph.source


def torchlens(model: Any, x: Any) -> str:
    import tempfile

    import torchlens

    with tempfile.TemporaryDirectory() as folder:  # It needs a system `dot`.
        return torchlens.trace(model, x).draw(vis_outpath=f"{folder}/x", vis_save_only=True, collapse="auto")


OURS: dict[str, Callable[..., str]] = {
    "forward": lambda model, x: gs.draw(gs.trace(model, x)).source,
    "autograd, traced": lambda model, x: gs.draw(gs.trace(model, x).output, params=model).source,
    "autograd, live": lambda model, x: gs.draw(model(x), params=model).source,
}


def measure(settings: Settings) -> Iterator[Row]:
    import pygraphviz

    h = torch.ones(2, requires_grad=True, device=settings.device)
    for choice in torch.randint(4, (settings.size(100, 10_000),)).tolist():
        h = (torch.sin, torch.cos, torch.tanh, torch.neg)[choice](h)
    start = time.perf_counter()
    gs.draw(h).pipe("svg")
    yield Row("drawing 10,000 autograd nodes", "seconds", time.perf_counter() - start)

    language_model, ids = distilgpt2(settings)
    image = torch.randn(1, 3, 224, 224, device=settings.device)
    models = {"resnet18": (resnet18(settings).eval(), image), "distilgpt2": (Logits(language_model), ids)}
    peers = {draw.__name__: draw for draw in (torchviz, torchview, torchlens) if settings.peers}
    for name, draw in (OURS | peers).items():
        for title, (model, x) in models.items():
            try:
                graph = pygraphviz.AGraph(string=draw(model, x))
            except Exception as error:
                yield Row(f"drawing {title}", f"nodes, {name}", None, note=first_line(error))
                continue
            size = re.findall(r'width="(\d+)pt" height="(\d+)pt"', graph.draw(format="svg", prog="dot").decode())[0]
            yield Row(f"drawing {title}", f"nodes, {name}", len(graph), note=f"{size[0]} x {size[1]} pt")
