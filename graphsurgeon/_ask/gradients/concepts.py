"""`tcav`: testing with concept activation vectors (Kim et al., 2018)."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from graphsurgeon._ask.gradients.concept_fit import Draws, fit, holm
from graphsurgeon._ask.gradients.layer_grads import tapping
from graphsurgeon._ask.gradients.taps import KeepingTap, Taps, Watched, gradients_at, one_tensor
from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, require_count
from graphsurgeon._base.progress import progress_bar
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tables import Table, Tabular
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._graphs.tape.grammar import Site, listed

Examples = Tensor | Dataset[Any] | Iterable[Any]  # The last gives batches, as a DataLoader does.

_CALLER = "gs.tcav"
_LEAST_EXAMPLES = 4


@dataclass
class ConceptScore:
    """One concept at one site."""

    score: float  # The share of inputs whose target rises along the concept's vector, as the mean over the runs.
    interval: tuple[float, float]  # The middle 95% of the runs' scores.
    accuracy: float  # Of the vectors, on held-out examples.
    p_value: float  # Corrected for all the concepts and sites of the call.
    uncorrected_p_value: float
    vector: Tensor = field(repr=False)  # The runs' mean, of unit length, shaped like one example's activation.


class Concepts(Tabular, Mapping[tuple[str, str], ConceptScore]):
    """What `gs.tcav` gives. Index it with a concept's name and a site. It prints as a table, and `gs.draw` takes it."""

    def __init__(self, scores: dict[tuple[str, str], ConceptScore], labels: dict[Any, str]) -> None:
        self._scores, self._labels = scores, labels

    def __getitem__(self, key: tuple[str, Any]) -> ConceptScore:
        if isinstance(key, tuple) and len(key) == 2 and (key[0], self._labels.get(key[1], key[1])) in self._scores:
            return self._scores[key[0], self._labels.get(key[1], key[1])]
        concepts, sites = (listed(list(dict.fromkeys(names))) for names in zip(*self._scores, strict=True))
        raise KeyError(f"Write result[concept, site], with one of {concepts} and one of {sites}.")

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def _tables(self) -> list[Table]:
        rows = [
            [
                str(name),
                site,
                f"{s.score:.2f}",
                "{:.2f} to {:.2f}".format(*s.interval),
                f"{s.accuracy:.2f}",
                f"{s.p_value:.2g}",
            ]
            for (name, site), s in self.items()
        ]
        headings = ("Concept", "Site", ">Score", ">Interval", ">Accuracy", ">p")
        return [Table("TCAV", headings, rows, f"p is corrected for {len(self)} tests." if len(self) > 1 else "")]


def tcav(
    model: Callable[..., Any],
    inputs: Examples,
    *,
    concepts: Mapping[str, Examples],
    random: Examples,
    sites: Site,
    target: int | Callable[[Any], Tensor],
    seed: int = 0,
    runs: int = 50,
    chunk_size: int = 32,
    progress: bool | None = None,
) -> Concepts:
    """How much each concept, as it is represented at each site, raises a class's logit for `inputs`.

    Each example goes through the model once, in eval mode. After the first chunk, those of concepts go only as far as
    the deepest site. Data is a tensor, a Dataset, a DataLoader or a list of batches. Of (example, label) pairs, the
    example is taken.

    Args:
        model: A module, or any callable that takes a batch.
        inputs: Examples of the class.
        concepts: Examples of each concept, by its name.
        random: A pool of examples that show no concept in particular. Each run draws a set from it.
        sites: Where to look. A pattern or a class stands for each of its matches.
        target: The class's index in the logits, or a function from the model's output to one number per example.
        seed: For the runs and the test. The global random state is left alone.
        runs: How many vectors to fit for each concept and site.
        chunk_size: How many examples go through the model at once.
        progress: Whether to show a progress bar. By default it shows in a terminal or a notebook.

    Example:
        >>> net, pool = torch.nn.Sequential(torch.nn.Identity()), torch.randn(60, 4)
        >>> concepts = {"high": torch.randn(20, 4) + torch.tensor([9.0, 0, 0, 0])}
        >>> gs.tcav(net, pool[:8], concepts=concepts, random=pool, sites="0", target=0)["high", "0"].score
        1.0
    """
    require_count(runs=runs, chunk_size=chunk_size)
    if not (callable(model) and isinstance(concepts, Mapping) and concepts):
        raise GraphSurgeonError('gs.tcav takes a model, and concepts by name, as in concepts={"striped": images}.')
    sets = {**{f"concepts[{name!r}]": data for name, data in concepts.items()}, "random": random}
    counts = [_length(data) for data in (*sets.values(), inputs)]
    with (
        tapping(_CALLER, model, (), {}) as taps,
        _evaluating(taps, seed),
        progress_bar("TCAV", None if None in counts else sum(filter(None, counts)), progress) as advance,
    ):
        rules = {rule.label: rule for rule in taps.rules(sites)}
        reader = _LayerReader(taps, list(rules.values()), chunk_size, advance)
        examples, sizes = reader.activations(sets)
        slopes = reader.slopes(inputs, target, examples)
        given = sites if isinstance(sites, (list, tuple, set)) else [sites]
        labels = {site: matches[0].label for site in given if len(matches := taps.rules(site)) == 1}

    generator, places = torch.Generator().manual_seed(seed), torch.arange(sum(sizes), device="cpu").split(sizes)
    grams, scores = [(each.flatten(1) @ each.flatten(1).T).cpu().double() for each in examples], {}
    for name, own in zip(concepts, places, strict=False):
        with torch.device("cpu"):
            draws, used = Draws(len(own), sizes[-1], runs, generator), torch.cat([own, places[-1]])
            fits = [fit(gram[used][:, used], each[:, used], draws) for gram, each in zip(grams, slopes, strict=True)]
        for label, found, activations in zip(rules, fits, examples, strict=True):
            weights = found.coefficients.new_zeros(sum(sizes)).index_copy_(0, used, found.coefficients)
            vector = nn.functional.normalize(weights.to(activations) @ activations.flatten(1), dim=0)
            score, low, high = float(found.scores.mean()), *(float(found.scores.quantile(q)) for q in (0.025, 0.975))
            interval, vector = (min(low, score), max(high, score)), vector.view(activations.shape[1:])
            scores[name, label] = ConceptScore(score, interval, found.accuracy, 1, found.p_value, vector)
    for each, p_value in zip(scores.values(), holm([s.uncorrected_p_value for s in scores.values()]), strict=True):
        each.p_value = p_value
    return Concepts(scores, labels)


@contextlib.contextmanager
def _evaluating(taps: Taps, seed: int) -> Iterator[None]:
    """The training flags go back with the buffers."""
    with RandomState().replayed():
        torch.manual_seed(seed)  # For loaders that shuffle or augment.
        for module in taps.names.modules.values():
            module.training = False
        yield


def _length(data: Examples) -> int | None:
    with contextlib.suppress(TypeError):
        return len(data.dataset) if isinstance(data, DataLoader) else None if isinstance(data, list) else len(data)  # type: ignore[arg-type]
    return None


class _LayerReader:
    """Feeds examples through the model in chunks, and collects activations or gradients at the sites."""

    def __init__(self, taps: Taps, rules: list[Rule], chunk_size: int, advance: Callable[[int], None]) -> None:
        self._taps, self._rules, self._chunk_size, self._advance = taps, rules, chunk_size, advance
        weights = (weight for module in taps.names.modules.values() for weight in module.parameters(recurse=False))
        self._device = next((weight.device for weight in weights), None)

    def _chunks(self, name: str, data: Examples) -> Iterator[Tensor]:
        batches = DataLoader(data, self._chunk_size) if isinstance(data, Dataset) else data
        for batch in [data] if isinstance(data, Tensor) or not hasattr(batches, "__iter__") else batches:
            batch = batch[0] if isinstance(batch, (list, tuple)) and batch else batch
            if not isinstance(batch, Tensor) or not batch.ndim:
                raise GraphSurgeonError(
                    f"`{name}` gives a {type(batch).__name__}, and gs.tcav needs batches that are one tensor. Pass a "
                    "tensor, or a Dataset or DataLoader of tensors or of (tensor, label) pairs."
                )
            for chunk in batch.split(self._chunk_size) if len(batch) else ():
                yield chunk.detach().to(self._device, copy=True)
                self._advance(len(chunk))

    def _rows(self, label: str, value: Tree, chunk: Tensor, shape: tuple[int, ...] | None) -> Tensor:
        tensor = one_tensor(_CALLER, label, value)
        if tensor.shape[:1] != chunk.shape[:1] or shape not in (None, tensor.shape[1:]):
            raise GraphSurgeonError(
                f"`{label}` has shape {tuple(tensor.shape)} for {len(chunk)} examples. gs.tcav needs the batch first, "
                "and one shape for all examples. Resize them, or pick another site."
            )
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    @torch.no_grad()
    def activations(self, sets: dict[str, Any]) -> tuple[list[Tensor], list[int]]:
        """For each site those of all examples, less their mean; and the size of each set."""
        parts: list[list[Tensor]] = [[] for _ in self._rules]
        sizes = []
        for name, data in sets.items():
            sizes.append(0)
            for chunk in self._chunks(name, data):
                kept = [KeepingTap(_CALLER, rule.label) for rule in self._rules]
                self._taps.call((chunk,), {}, dict(zip(self._rules, kept, strict=True)))
                for part, each in zip(parts, kept, strict=True):
                    part.append(self._rows(each.label, each.tensor, chunk, part[0].shape[1:] if part else None))
                sizes[-1] += len(chunk)
            if sizes[-1] < _LEAST_EXAMPLES:
                raise GraphSurgeonError(f"`{name}` has {sizes[-1]} examples. Give at least {_LEAST_EXAMPLES}.")
        joined = [torch.cat(parts.pop(0)) for _ in self._rules]
        return [each.sub_(each.mean(0)).view(*each.shape, *[1][each.ndim - 1 :]) for each in joined], sizes

    def slopes(self, inputs: Examples, target: int | Callable[[Tree], Tensor], examples: list[Tensor]) -> list[Tensor]:
        """For each site, the inner product of each input's unit gradient with each example."""
        parts: list[list[Tensor]] = [[] for _ in self._rules]
        for chunk in self._chunks("inputs", inputs):
            for part, rule, found, each in zip(
                parts, self._rules, self._gradients(chunk, target), examples, strict=True
            ):
                rows = self._rows(rule.label, found, chunk, None).reshape(len(chunk), -1)
                if rows.shape[1] != each[0].numel():
                    self._rows(rule.label, found, chunk, each.shape[1:])
                part.append(nn.functional.normalize(rows, dim=1, eps=1e-30) @ each.flatten(1).T)
        if not parts[0]:
            raise GraphSurgeonError("`inputs` has no examples.")
        return [torch.cat(part).cpu().double() for part in parts]

    def _gradients(self, chunk: Tensor, target: int | Callable[[Tree], Tensor]) -> list[Any]:
        watched, outputs = [Watched(_CALLER, rule.label) for rule in self._rules], []

        def keep(output: Tree) -> Any:
            outputs.append(output)
            return output

        self._taps.call((chunk,), {}, {**dict(zip(self._rules, watched, strict=True)), self._taps.rule("output"): keep})
        return gradients_at(_logit(outputs.pop(), target).sum(), "output", watched)


def _logit(output: Tree, target: int | Callable[[Tree], Tensor]) -> Tensor:
    if callable(target):
        return target(output)
    tensors = tree.flatten(getattr(output, "logits", output))[1]
    if len(tensors) != 1 or tensors[0].ndim != 2 or not -tensors[0].shape[1] <= target < tensors[0].shape[1]:
        raise GraphSurgeonError(
            f"`target={target}` needs logits of shape (batch, classes) that have this class, and the model gives "
            f"{', '.join(str(tuple(t.shape)) for t in tensors) or 'no tensor'}. Pass a function of the output instead."
        )
    return tensors[0][:, target]
