"""`prune`: remove channels, and all that is coupled to them."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from graphsurgeon import _torch
from graphsurgeon._capture.record import Recording
from graphsurgeon._edits.apply import Model, require_model
from graphsurgeon._edits.coupling import Axis, Coupling
from graphsurgeon._edits.rehearsal import agree, give_data, rehearse, results_of, undone_on_error
from graphsurgeon._edits.sizes import traceable_sizes, update_layer_sizes, update_used_sizes
from graphsurgeon._elements.relations import Mask
from graphsurgeon._errors import GraphSurgeonError, Source, is_user_file, require_call, warn_fallback
from graphsurgeon._replay.held import Held
from graphsurgeon._replay.lowered import lower
from graphsurgeon._tape.grammar import Site, short
from graphsurgeon._tape.sites import Sites

_CALLER = "gs.prune"


def prune(
    model: Model,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    channels: Mapping[Any, Any],
    exact: bool = True,
) -> Model:
    """Remove some output channels of some layers, in place, with all that is coupled to them. Returns the model.

    The result equals the original with those channels cut off from their readers, which is checked on the example. If
    no such model exists, it raises and changes nothing. Make optimizers afterwards, since weights change their shapes.

    Args:
        model: A module.
        args: An example: a tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        channels: For each layer, the positions of the channels or features to remove.
        exact: If False, go on with a warning where the result differs, as it does behind a layer norm.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.ReLU(), torch.nn.Linear(5, 1))
        >>> gs.prune(net, torch.ones(1, 2), channels={"0": [1, 3]})[2]
        Linear(in_features=3, out_features=1, bias=True)
    """
    require_model(_CALLER, model)
    args, kwargs = require_call(_CALLER, model, args, kwargs)
    if not isinstance(channels, Mapping):
        raise GraphSurgeonError('`channels` takes positions by layer, as in channels={"layer1.0.conv1": [0, 5]}.')
    with _evaluating(model):
        with traceable_sizes(model):
            pruning = _Pruning(model, rehearse(_CALLER, model, args, kwargs), channels)
        failures: list[_Prevented] = []
        while len(failures) < pruning.choices:
            try:
                pruning.attempt(args, kwargs, len(failures), exact=True)
                return model
            except _Prevented as failure:
                failures.append(failure)
        choice = next((i for i, failure in enumerate(failures) if not failure.is_final), 0)
        reason = failures[choice]
        if exact or reason.is_final:
            advice = "" if reason.is_final else " Choose other channels, or pass `exact=False` to go on anyway."
            raise GraphSurgeonError(f"Cannot prune these channels: {reason}.{advice}")
        warn_fallback(f"{_CALLER} goes on, although {reason}.")
        pruning.attempt(args, kwargs, choice, exact=False)
    return model


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout would draw other masks for other shapes."""
    flags = {module: module.training for module in model.modules()}
    try:
        for module in flags:
            module.training = False
        yield
    finally:
        for module, flag in flags.items():
            module.training = flag


class _Prevented(Exception):
    """Why one way to prune fails. A final reason cannot be overruled."""

    def __init__(self, reason: str, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final


class _Pruning:
    """The ways to remove some channels from a recorded model."""

    choices = 1

    def __init__(self, model: nn.Module, recording: Recording, channels: Mapping[Any, Any]) -> None:
        self._model, self._tape, self._externals = model, recording.tape, recording.state.externals
        self._lowered, sites = lower(Held.of(recording)), Sites(recording.tape, model)
        self._chosen = [each for site, positions in channels.items() for each in self._slices(sites, site, positions)]

    def _slices(self, sites: Sites, site: Site, positions: Any) -> Iterator[tuple[Axis, Mask]]:
        for target in sites.all(site):
            if len(target.slots) != 1 or not (value := self._lowered.values[target.slots[0]]).ndim:
                raise GraphSurgeonError(f"`{target.label}` is not one tensor with channels. Name a layer.")
            maker = next(n for n in reversed(self._tape.nodes[: target.node.index + 1]) if n.func and n.outputs)
            is_last = maker.name in ("linear", "embedding", "layer_norm", "view", "matmul", "addmm") or value.ndim < 3
            dim = value.ndim - 1 if is_last else 1
            index, size = (
                torch.as_tensor(list(positions) if isinstance(positions, set) else positions),
                value.shape[dim],
            )
            if index.numel() and (index.is_floating_point() or not -size <= index.min() <= index.max() < size):
                raise GraphSurgeonError(f"`{short(site)}` has channels 0 to {size - 1}, and was given {positions!r}.")
            slices = np.zeros(size, bool)
            slices[index.cpu().numpy() if index.numel() else []] = True
            yield (value, dim), slices

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any], choice: int, exact: bool) -> None:
        self.coupling = coupling = Coupling(self._lowered.graph, choice)
        coupling.remove(self._chosen)
        self.choices = max(self.choices, coupling.choices)
        self._check_remains(coupling)
        if exact and coupling.blockers:
            node = coupling.blockers[0].origin
            raise _Prevented(f"`{node.name}` at {self._tape.locate(node)} mixes them with the channels that stay")
        with torch.no_grad():
            expected = coupling.expected() if exact else None
        with undone_on_error(self._model):
            self._cut(coupling)
            try:
                self._verify(args, kwargs, expected)
            except _Prevented as reason:
                if exact:
                    raise
                warn_fallback(f"The pruned model does not run until you update a size: {reason}.")

    def _check_remains(self, coupling: Coupling) -> None:
        given = {self._lowered.values[slot] for slot in self._tape.arguments.outputs}
        for (value, _), slices in coupling.gone.items():
            if value in given:
                raise _Prevented("they are coupled to channels of the model's input", is_final=True)
            if slices.all() and value.step is not None:
                node = value.step.origin
                raise _Prevented(f"{self._tape.locate(node)} would have none left", is_final=True)

    @torch.no_grad()
    def _cut(self, coupling: Coupling) -> None:
        values, old = self._lowered.values, {}
        own = {id(t) for m in self._model.modules() for table in (vars(m), *_torch.tables(m)) for t in table.values()}
        for slot, tensor in self._externals.items():
            if slot in values and id(tensor) in own and (kept := coupling.kept(values[slot], tensor)) is not tensor:
                old[id(tensor)] = tuple(tensor.shape)
                give_data(tensor, kept.contiguous())
        update_used_sizes(self._tape, values, coupling)
        for module in self._model.modules():
            tensors = {name: t for table in _torch.tables(module)[:2] for name, t in table.items() if id(t) in old}
            if (main := tensors.get("weight", tensors.get("running_mean"))) is not None:
                update_layer_sizes(module, old[id(main)], self._groups_gone(module, coupling))

    def _groups_gone(self, module: nn.Module, coupling: Coupling) -> int:
        for step in self._lowered.graph.steps:
            count = step["groups"] or step["group"] if step.origin.module is module and step.facts else None
            if count and (slices := coupling.gone.get((step.out, 1))) is not None:
                return int(slices.reshape(count, -1).all(1).sum())
        return 0

    def _verify(self, args: tuple[Any, ...], kwargs: dict[str, Any], expected: list[torch.Tensor] | None) -> None:
        try:
            recording = rehearse(_CALLER, self._model, args, kwargs)
        except (RuntimeError, ValueError, AssertionError) as error:
            lines = [Source(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
            where = next((line for line in reversed(lines) if is_user_file[line.file]), lines[-1])
            raise _Prevented(f"{where} relies on their number, and fails with `{error}`".splitlines()[0]) from None
        if expected is not None and not agree(results_of(recording), expected, self._tape.precision):
            raise _Prevented(f"{self._first_difference(recording)} relies on their number, and gives other results")

    def _first_difference(self, new: Recording) -> str:
        """The first op that now gets other numbers as arguments, and is no mere reshape."""
        for before, after in zip(self._tape.nodes, new.tape.nodes, strict=False):
            floats = [[each for each in (*n.args, *n.kwargs.values()) if type(each) is float] for n in (before, after)]
            if before.name != after.name or floats[0] != floats[1]:
                return self._tape.locate(before)
        changed = (value.step.origin for value, _ in self.coupling.gone if value.step is not None)
        suspects = [node for node in changed if node.name not in ("linear", "input", "output") and not node.costs]
        return self._tape.locate(next((n for n in suspects if n.name in ("view", "reshape")), self._tape.result))
