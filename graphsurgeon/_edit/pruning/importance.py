"""How much each unit of channels matters, summed over the layers that are tied to it."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.pruning.coupling import WITHIN_GROUPS, Axis
from graphsurgeon._edit.pruning.pruning import Pruning
from graphsurgeon._edit.pruning.ties import Group, Labels
from graphsurgeon._edit.surgery.rehearsal import ModelCall
from graphsurgeon._graphs.tape.grammar import short

Scores = NDArray[np.float64]
Importance = str | Mapping[Any, Any]
Loss = Callable[[Any, Any], Any]
_KINDS = ("magnitude", "activation", "taylor")


@dataclass
class Criterion:
    """The user's way to rank, with the data that it takes."""

    example: ModelCall
    importance: Importance
    batches: Iterable[Any] | None
    loss: Loss | None

    def __post_init__(self) -> None:
        if not (isinstance(self.importance, Mapping) or self.importance in _KINDS):
            raise GraphSurgeonError(
                f'`importance` is {self.importance!r}. Give "magnitude", "activation", "taylor", or scores by layer.'
            )
        if isinstance(self.batches, (Tensor, Mapping)) or not isinstance(self.batches, Iterable | None):
            raise GraphSurgeonError("`batches` takes a list or a loader. For one batch write batches=[batch].")

    def results(self) -> Iterator[Any]:
        """Calls the model on each batch in eval mode, and undoes the call when the next is asked for."""
        example, count = self.example.in_mode(False)._replace(grad=self.importance == "taylor"), 0
        for batch in [None] if self.batches is None else self.batches:
            with example.made(lambda *args, batch=batch, **kwargs: self._call(batch, args, kwargs)) as result:
                yield result
            count += 1
        if not count:
            raise GraphSurgeonError("`batches` is empty. If it is a generator, make a new one.")

    def _call(self, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.example.model
        for weight in model.parameters() if self.importance == "taylor" else ():
            if weight.is_floating_point() and not nn.parameter.is_lazy(weight):
                weight.requires_grad_()
        if self.loss is not None:
            if self.batches is None:
                raise GraphSurgeonError("`loss` is called as loss(model, batch) for each of `batches`. Pass those too.")
            return self.loss(model, batch)
        if self.batches is None:
            return model(*args, **kwargs)
        if isinstance(batch, Mapping):
            return model(**batch)
        if not isinstance(batch, (tuple, list)):
            return model(batch)
        try:
            inspect.signature(model.forward).bind(*batch)
        except TypeError as error:
            raise GraphSurgeonError(
                f"A batch of {len(batch)} items is not the model's arguments: {error}. If it holds labels, pass "
                "loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
            ) from None
        return model(*batch)


def gradients(result: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise GraphSurgeonError(
            '"taylor" needs a loss: one number with a gradient. Put `labels` in the batches of a model that gives its '
            "own, or pass loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
        )
    return torch.autograd.grad(loss, tensors, materialize_grads=True)


def wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


class _Sums:
    """Each group's scores so far."""

    def __init__(self, groups: list[Group]) -> None:
        self.scores = {group: np.zeros(len(group.widths)) for group in groups}
        self.tied: dict[Axis, list[tuple[Group, Labels]]] = defaultdict(list)
        self.scored: set[Group] = set()
        for group in groups:
            for axis, labels in group.labels.items():
                self.tied[axis].append((group, labels))

    def add(self, axis: Axis, terms: Tensor, dim: int, finish: Callable[[Any], Scores] = np.asarray) -> None:
        """`finish` is applied to each unit's sum in this layer."""
        for group, labels in self.tied.get(axis, ()):
            if dim == WITHIN_GROUPS:
                slices = terms.unflatten(0, (len(labels) // terms.shape[1], -1)).transpose(1, 2)
            else:
                slices = terms.movedim(dim, 0)
            sums = np.array(slices.reshape(len(labels), -1).sum(1).tolist())[labels >= 0]
            self.scores[group] += finish(np.bincount(labels[labels >= 0], sums, len(self.scores[group])))
            self.scored.add(group)


def scores_of(pruning: Pruning, groups: list[Group], criterion: Criterion) -> dict[Group, Scores]:
    sums, kind = _Sums(groups), criterion.importance
    weights: dict[Tensor, dict[int, Axis]] = defaultdict(dict)  # A weight counts once, however many paths use it.
    for graph in pruning.graphs:
        for tensor, value in graph.weights.items():
            for dim in (*range(value.ndim), WITHIN_GROUPS) if isinstance(tensor, nn.Parameter) else ():
                if (value, dim) in sums.tied and tensor.is_floating_point():
                    weights[tensor].setdefault(dim, (value, dim))
    if isinstance(kind, Mapping):
        _add_own(sums, pruning, kind)
    elif kind == "activation":
        _add_activations(sums, pruning, criterion)
    elif kind == "magnitude":
        for tensor, axes in weights.items():
            for dim, axis in axes.items():
                sums.add(axis, wide(tensor).square(), dim, np.sqrt)
    elif weights:
        for result in criterion.results():
            for (tensor, axes), gradient in zip(weights.items(), gradients(result, list(weights)), strict=True):
                for dim, axis in axes.items():
                    sums.add(axis, wide(tensor) * wide(gradient.to_dense()), dim, np.abs)
    for group, scores in sums.scores.items():
        if group not in sums.scored or not np.isfinite(scores).all():
            problem = "scores that are not finite" if group in sums.scored else "no scores"
            raise GraphSurgeonError(
                f"The channels of `{group.label}` get {problem}. Check the batches, or give your own, as in "
                f'importance={{"{group.label}": scores}}.'
            )
    return sums.scores


def _add_own(sums: _Sums, pruning: Pruning, given: Mapping[Any, Any]) -> None:
    for site, values in given.items():
        scores = torch.as_tensor(values).detach()
        for label, axis in dict(reversed(pruning.axes(site))).items():
            if scores.shape != (size := axis[0].shape[axis[1]],):
                raise GraphSurgeonError(
                    f"`{label}` has {size} channels, and the scores of `{short(site)}` have the shape "
                    f"{tuple(scores.shape)}. Give one number for each channel."
                )
            sums.add(axis, scores, 0)


def _add_activations(sums: _Sums, pruning: Pruning, criterion: Criterion) -> None:
    """The mean magnitude of a channel where layers read it, which is after its norm and its activation."""
    graph, calls = pruning.graphs[0], Counter[nn.Module]()
    readers: dict[nn.Module, dict[int | None, list[Axis]]] = defaultdict(dict)
    for node in graph.tape.nodes:
        if node.place is not None and node.place.role == "input" and node.outputs:
            value, module = graph.lowered.values[node.outputs[0]], node.place.owner
            axes = [(value, dim) for dim in range(value.ndim) if (value, dim) in sums.tied]
            if axes and any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                readers[module][node.place.call] = axes

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[module] += 1
        for value, dim in readers[module].get(calls[module] - 1, ()):
            tensor = tree.flatten((args, kwargs))[1][0]
            if tensor.ndim == value.ndim and tensor.shape[dim] == value.shape[dim] and tensor.numel():
                sums.add((value, dim), wide(tensor).abs() * (value.shape[dim] / tensor.numel()), dim)

    with ExitStack() as stack:
        for module in readers:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for _ in criterion.results():
            calls.clear()
