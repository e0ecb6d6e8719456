"""What one call of `prune` or `fold_batch_norm` has changed."""

import types
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsurgeon._base.savings import MAX_ROWS, Report, Total, first_rows
from graphsurgeon._base.tables import Table, scaled
from graphsurgeon._edit.surgery.evidence import finite
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._runs.capture.record import Recording

Pair = tuple[int, int]


class ModelMeasure(NamedTuple):
    """A model at one moment: its weights and FLOPs by layer, and what it gives for the example."""

    weights: Counter[str]
    flops: Counter[str]
    outputs: list[Tensor]


def measure(model: nn.Module, recording: Recording | None) -> ModelMeasure:
    found = ModelMeasure(Counter(), Counter(), [])
    for name, weight in model.named_parameters():
        found.weights[name.rpartition(".")[0]] += 0 if nn.parameter.is_lazy(weight) else weight.numel()
    if recording is not None:
        tape = recording.tape
        for node in (node for node in tape.nodes if node.costs):
            found.flops["" if node.module is None else tape.names.path(node.module)] += count_flops(node.costs)
        results = (recording.values[slot] for slot in tape.result.outputs)
        found.outputs.extend(finite(each) for each in results if each is not None and not each.is_nested)
    return found


@dataclass(repr=False)
class SurgeryReport(Report):
    """A model before and after one call.

    Attributes:
        weights: The number of parameters' elements, before and after.
        flops: Those of the example, before and after. The second is None if the example no longer runs.
        output_change: The norm of the change in the example's output, over that of the output. Tensors whose shape
            has changed are left out, and it is None if none remains.
        layers: For each layer that changed, its weights and its FLOPs, each before and after.
        channels: For each layer that you named, the positions of the channels that it lost.
        removed: The paths of the blocks or norms that went.
        left: For each layer that had to stay as it was, the reason.
    """

    weights: Pair
    flops: tuple[int, int | None]
    output_change: float | None
    layers: dict[str, tuple[Pair, Pair]]
    channels: dict[str, list[int]] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pruned model's pickle loads without this library."""
        return types.SimpleNamespace, (), vars(self)

    def __deepcopy__(self, _: object) -> "SurgeryReport":
        return self

    def summary(self) -> str:
        if self.output_change is not None:
            return f"The example's output changes by {self.output_change:.1%}."
        return "The example no longer runs." if self.flops[1] is None else "The example's output has other shapes now."

    def largest(self, count: int) -> list[str]:
        """The layers that lost most, in the model's order."""
        by_loss = sorted(self.layers, key=lambda path: [after - before for before, after in self.layers[path]])
        chosen = set(by_loss[:count])
        return [path for path in self.layers if path in chosen]

    def _title(self) -> str:
        return "Surgery"

    def _totals(self) -> list[Total]:
        before, after = self.flops
        return [Total("Weights", *self.weights), *([] if after is None else [Total("FLOPs", before, after)])]

    def _notes(self) -> list[str]:
        return [self.summary(), *[f"Layers that had to stay: {len(self.left)}. See `.left`."] * bool(self.left)]

    def _details(self) -> list[Table]:
        paths = dict.fromkeys([*self.largest(MAX_ROWS), *self.layers])
        rows = [[path or "(own)", *(scaled(n) for pair in self.layers[path] for n in pair)] for path in paths]
        return [first_rows("Layers", ("Layer", ">Weights", ">Weights after", ">FLOPs", ">FLOPs after"), rows, "layers")]


def report(model: nn.Module, before: ModelMeasure, recording: Recording | None, **details: Any) -> None:
    """Give the model its `gs_report`. `recording` is of the example, as the model is now."""
    after = measure(model, recording)
    flops = before.flops if recording is None else after.flops
    paths = dict.fromkeys([*before.weights, *before.flops])
    layers = {p: ((before.weights[p], after.weights[p]), (before.flops[p], flops[p])) for p in paths}
    pairs = [(old, new) for old, new in zip(before.outputs, after.outputs, strict=False) if old.shape == new.shape]
    norms = torch.tensor([[float((new - old).norm()), float(old.norm())] for old, new in pairs], device="cpu")
    vars(model)["gs_report"] = SurgeryReport(
        (before.weights.total(), after.weights.total()),
        (before.flops.total(), None if recording is None else after.flops.total()),
        float(norms[:, 0].norm() / norms[:, 1].norm().clamp(min=1e-30)) if pairs else None,
        {path: row for path, row in layers.items() if any(old != new for old, new in row)},
        **details,
    )
