"""The values and the backward graph that a run's page shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from graphsurgeon._ask.debug.inside import has
from graphsurgeon._ask.debug.observation import Observation
from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.live_graph import LeafNames, autograd_graph
from graphsurgeon._graphs.autograd.timeline import attach
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.run.run import Run, require_run
from graphsurgeon._show.page.recall import recalling

if TYPE_CHECKING:
    import networkx

_MAX_RESULTS = 4
_CHUNK = 1 << 20


class PageValues(Observation):
    """An observation that keeps a few words on each value, and the autograd graph.

    Attributes:
        results: A summary of each op's result, by its fx name.
        inputs: A summary of each input, by its site.
        changes: For each changed node, by its index, summaries of the old value and the new.
        bad_weights: By fx name, the weight with a NaN among those that an op reads.
        weights: The names for the leaves of `graph`.
        graph: The autograd graph of the output, if it has one.
        makers: For each node of that graph, the fx name of the op that made it.
    """

    def __init__(self, run: Run, params: LeafNames) -> None:
        held, sites = require_run("gs.draw", run)
        self.results: dict[str, str] = defaultdict(str)
        self.changes: dict[int, tuple[str, str]] = {}
        self.bad_weights: dict[str, str] = {}
        self.inputs: dict[str, str] = {}
        self.graph: networkx.DiGraph | None = None
        self.makers: dict[str, str] = {}
        with outside_any_trace("calls gs.draw"):
            super().__init__(recalling(held, self._note_change))
        tape, values = self.tape, self.values
        for ref, slot in enumerate(tape.arguments.outputs):
            if (value := values[slot]) is not None and not tape.aliases.overwritten(slot, 0):
                self.inputs[sites.argument_leaves[ref]] = summary(value)
        outputs = [values[slot] for slot in tape.result.outputs]
        self.results["output"] = _summaries(outputs)
        named = {label: held.state.externals[slot] for slot, label in tape.labels.items()}
        self.weights = named if params is None else params
        if any(tensor.requires_grad for tensor in outputs):
            attach((self._timeline,), outputs)
            self.graph = autograd_graph(tree.build(tape.result.result, outputs), params=self.weights)
            self._find_makers(self.graph)

    def _look(self, node: Node, tensors: list[Tensor], call: Callable[[], Tree]) -> Tree:
        result = call()
        given, name = dict(zip(node.inputs, tensors, strict=False)), self.tape.node_names[node.index]
        self.results[name] = _summaries(tree.flatten(result)[1] or [given[s] for s in node.writes if s in given])
        if not _is_finite(self.results[name]):
            for slot in given.keys() & self.tape.labels.keys():
                if has("nan", given[slot]):
                    self.bad_weights[name] = self.tape.labels[slot]
        return result

    def _note_change(self, index: int, old: Tree, new: Tree) -> None:
        was, now = (_summaries(tree.flatten(value)[1]) for value in (old, new))
        self.changes[index] = self.changes.get(index, (was,))[0], now

    def _find_makers(self, graph: networkx.DiGraph) -> None:
        for key, node in graph.nodes(data=True):
            if node["scope"] and (op := self._op_of(node["scope"][0])):
                self.makers[key] = self.tape.node_names[op.index]
                node["module"] = op.scope.path if op.scope else ""


def _summaries(tensors: list[Tensor]) -> str:
    """Of many results, the first few, and the first few that hold a NaN or an infinity."""
    texts = list(map(summary, tensors))
    odd = sorted((i for i, text in enumerate(texts) if not _is_finite(text)), key=lambda i: "NaN" not in texts[i])
    shown = sorted({*range(len(texts))[:_MAX_RESULTS], *odd[:_MAX_RESULTS]})
    more = [f"and {len(texts) - len(shown)} more"] * (len(texts) > len(shown))
    return "\n".join([*(f"[{i}] " * (len(texts) > 1) + texts[i] for i in shown), *more])


def _is_finite(text: str) -> bool:
    return "NaN" not in text and "infinite" not in text


def summary(tensor: Tensor) -> str:
    """The range and mean of the finite elements, and how many others there are."""
    if not _torch.has_plain_memory(tensor):
        return "not a dense tensor"
    count = tensor.numel()
    if not count:
        return "empty"
    with torch.no_grad():
        flat = tensor.detach().reshape(-1)
        if count == 1 and not (has("nan", flat) or has("inf", flat)):
            return f"{flat.item():.6g}" if flat.is_floating_point() or flat.is_complex() else str(flat.item())
        if flat.dtype is torch.bool:
            return f"{int(flat.count_nonzero())} of {count} true"
        lows, highs, total, nans, finite = [], [], 0.0, 0, 0
        for chunk in flat.split(_CHUNK):  # Float64 holds any sum, and a chunk of it takes little memory.
            part = (chunk.abs() if chunk.is_complex() else chunk).cpu().double()
            if not (subtotal := part.sum()).isfinite():
                nans += int(part.isnan().sum())
                part = part[part.isfinite()]
                subtotal = part.sum()
            if part.numel():
                lows.append(part.min().item())
                highs.append(part.max().item())
                total, finite = total + subtotal.item(), finite + part.numel()
    parts = [f"{min(lows):.4g} to {max(highs):.4g}, mean {total / finite:.4g}"] if finite else []
    parts += [f"{number} {what}" for number, what in ((nans, "NaN"), (count - finite - nans, "infinite")) if number]
    return "magnitude " * tensor.is_complex() + ", ".join(parts)
