"""`prune`: remove channels, and all that is coupled to them."""

import functools
import traceback
from collections.abc import Hashable, Mapping
from typing import Any, NoReturn

from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._capture.record import Recording
from graphsurgeon._edits.apply import Model, require_model
from graphsurgeon._edits.channels import Positions, positions_by_site, slices_at
from graphsurgeon._edits.coupling import Axis, Coupling
from graphsurgeon._edits.evidence import Unused, agree, holders_at, probes, tells
from graphsurgeon._edits.optimizers import Cut, pruned_states
from graphsurgeon._edits.rehearsal import Call, Path, first_path, operating, paths_from
from graphsurgeon._edits.sizes import new_sizes, traceable_sizes
from graphsurgeon._edits.undo import give_data, undone_on_error
from graphsurgeon._elements.relations import Mask
from graphsurgeon._errors import GraphSurgeonError, Source, is_user_file, require_call, warn_fallback
from graphsurgeon._replay.held import Held
from graphsurgeon._replay.lowered import lower
from graphsurgeon._tape.grammar import Site
from graphsurgeon._tape.sites import Sites
from graphsurgeon._tape.tape import Node

_CALLER = "gs.prune"


def prune(
    model: Model,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    channels: Mapping[Any, Any],
    exact: bool = True,
) -> Model:
    """Remove some output channels of some layers, in place, with all that is coupled to them. Returns the model.

    The result equals the original with those channels cut off from their readers. That is checked in train and eval
    mode, with and without grad, and on random values for an example of zeros. If no such model exists, it raises and
    changes nothing. The state of existing optimizers is pruned too.

    Args:
        model: A module.
        args: An example: a tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        channels: For each layer, the channels or features to remove: their positions, a slice or a Boolean mask.
        exact: If False, go on with a warning where the result differs, as it does behind a layer norm.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.ReLU(), torch.nn.Linear(5, 1))
        >>> gs.prune(net, torch.ones(1, 2), channels={"0": [1, 3]})[2]
        Linear(in_features=3, out_features=1, bias=True)
    """
    require_model(_CALLER, model)
    args, kwargs = require_call(_CALLER, model, args, kwargs)
    positions = positions_by_site(channels)
    with operating(_CALLER, model):
        pruning = _Pruning(Call(model, args, kwargs, {}), positions)
        failures: list[_Prevented] = []
        while len(failures) < pruning.choices:
            try:
                pruning.attempt(len(failures), exact=True)
                return model
            except _Prevented as failure:
                failures.append(failure)
        choice = next((i for i, failure in enumerate(failures) if not failure.is_final), 0)
        reason = failures[choice]
        if exact or reason.is_final:
            advice = "" if reason.is_final else f" {reason.advice}, or pass `exact=False` to go on anyway."
            raise GraphSurgeonError(f"Cannot prune these channels: {reason}.{advice}")
        warn_fallback(f"{_CALLER} goes on, although {reason}.")
        pruning.attempt(choice, exact=False)
    return model


class _Prevented(Exception):
    """Why one way to prune fails. A final reason cannot be overruled."""

    def __init__(self, reason: str, is_final: bool = False, advice: str = "Choose other channels") -> None:
        super().__init__(reason)
        self.is_final, self.advice = is_final, advice


class _Pruning:
    """The ways to remove some channels from a model, on every path that its example leads to."""

    choices = 1

    def __init__(self, example: Call, positions: dict[Site, Positions]) -> None:
        self._model = example.model
        evaluating = example.in_mode(False)._replace(label="")  # Dropout would draw other masks for other shapes.
        with traceable_sizes(self._model):
            paths = paths_from(first_path(_CALLER, evaluating))
        self._graphs, self._unused = list(map(_Graph, paths)), Unused([path.recording for path in paths])
        # No recording has fused kernels, or PyTorch's own layers in train mode.
        self._plain = [call for call in (example.in_mode(True), example.in_mode(False).without_grad()) if call.runs()]
        for site, chosen in positions.items():
            errors = [graph.choose(site, chosen) for graph in self._graphs]
            if all(errors) and errors[0] is not None:
                raise errors[0]

    def attempt(self, choice: int, exact: bool) -> None:
        self._couple(choice)
        for graph in self._graphs:
            graph.check_remains()
        if exact:
            for graph in self._graphs:
                graph.check_apart()
        expected = [graph.expected() if exact else {} for graph in self._graphs]
        own = {id(t) for m in self._model.modules() for table in (vars(m), *_torch.tables(m)) for t in table.values()}
        cuts = {tensor: cut for graph in self._graphs for tensor, cut in graph.cuts().items() if id(tensor) in own}
        if exact and cuts and not any(graph.can_tell() for graph in self._graphs):
            raise _Prevented(
                "they are all zero on this example, so it cannot show that the result is right",
                advice="Pass a real input as the example",
            )
        states = pruned_states(cuts, self._graphs[0].tape.names.tensors)
        sizes = {k: v for g in self._graphs for k, v in new_sizes(g.tape, g.lowered, g.externals, g.coupling).items()}
        with undone_on_error(list(self._model.modules())):
            for tensor, cut in cuts.items():
                give_data(tensor, cut(tensor).contiguous())
            for (module, name), size in sizes.items():
                vars(module)[name] = size
            try:
                self._verify(expected)
            except _Prevented as reason:
                if exact:
                    raise
                warn_fallback(f"The pruned model does not run until you update a size: {reason}.")
            for graph in self._graphs if exact else ():
                graph.check_branches(self._unused)
        for state, key, value in states:
            state[key] = value

    def _couple(self, choice: int) -> None:
        """What a weight loses on one path, it loses on all."""
        for graph in self._graphs:
            graph.coupling = Coupling(graph.lowered.graph, choice)
            graph.coupling.remove(graph.chosen)
        count = -1
        while count < (count := sum(int(m.sum()) for graph in self._graphs for m in graph.coupling.gone.values())):
            lost = [each for graph in self._graphs for each in graph.lost()]
            for graph in self._graphs:
                graph.coupling.remove(((graph.weights[t], dim), gone) for t, dim, gone in lost if t in graph.weights)
        self.choices = max(self.choices, *(graph.coupling.choices for graph in self._graphs))

    def _verify(self, expected: list[dict[Hashable, Tensor]]) -> None:
        for graph, values in zip(self._graphs, expected, strict=True):
            try:
                recording = graph.call.recorded()
            except Exception as error:
                _blame(error, graph.call)
            graph.compare(recording, values)
        for call in self._plain:
            try:
                with call.made():
                    pass
            except Exception as error:
                _blame(error, call)


def _blame(error: Exception, call: Call) -> NoReturn:
    lines = [Source(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
    where = next((line for line in reversed(lines) if is_user_file[line.file]), lines[-1])
    reason = f"{where} relies on their number, and fails{call.label} with `{str(error).partition(chr(10))[0]}`"
    raise _Prevented(reason) from None


class _Graph:
    """One path as a graph of kernels, with the slices that go from it."""

    coupling: Coupling

    def __init__(self, path: Path) -> None:
        self.call, self.tape, self.externals = path.call, path.recording.tape, path.recording.state.externals
        self.lowered, self._sites = lower(Held.of(path.recording)), Sites(self.tape, self.call.model)
        self.chosen: list[tuple[Axis, Mask]] = []
        values = self.lowered.values
        self.weights = {tensor: values[slot] for slot, tensor in self.externals.items() if slot in values}
        self._probes: dict[Hashable, tuple[Node, int]] = {
            key: (node, slot)
            for key, (node, slot) in probes(self.tape).items()
            if node is self.tape.result or (slot in values and slot not in self.tape.aliases.group_of)
        }

    def choose(self, site: Site, positions: Positions) -> GraphSurgeonError | None:
        """Gives the error if this path does not have the site, since another may."""
        try:
            self._sites.all(site)
        except GraphSurgeonError as error:
            return error
        self.chosen += slices_at(self.tape, self.lowered.values, self._sites, site, positions)
        return None

    def lost(self) -> list[tuple[Tensor, int, Mask]]:
        gone = self.coupling.gone
        axes = ((tensor, value, dim) for tensor, value in self.weights.items() for dim in range(value.ndim))
        return [(tensor, dim, gone[value, dim]) for tensor, value, dim in axes if (value, dim) in gone]

    def cuts(self) -> dict[Tensor, Cut]:
        shrunk = ((tensor, value) for tensor, value in self.weights.items() if self.coupling.shrinks(value))
        return {tensor: functools.partial(self.coupling.kept, value) for tensor, value in shrunk}

    def check_remains(self) -> None:
        given = {self.lowered.values[slot] for slot in self.tape.arguments.outputs}
        for (value, _), slices in self.coupling.gone.items():
            if value in given:
                raise _Prevented(f"they are coupled to channels of the model's input{self.call.label}", is_final=True)
            if slices.all() and value.step is not None:
                node = value.step.origin
                raise _Prevented(f"{self.tape.locate(node)} would have none left", is_final=True)

    def check_apart(self) -> None:
        if self.coupling.blockers:
            node = self.coupling.blockers[0].origin
            where = f"`{node.name}` at {self.tape.locate(node)}"
            raise _Prevented(f"{where} mixes them with the channels that stay{self.call.label}")

    def check_branches(self, unused: Unused) -> None:
        made = ((value.step.origin, value.shape[dim]) for value, dim in self.coupling.gone if value.step is not None)
        holders = ((holder, size) for node, size in made for holder in holders_at(self.tape, node))
        for module, size in dict.fromkeys(holders):
            if module is not None and (name := unused.near(module, size)) is not None:
                raise _Prevented(
                    f"`{name}`, which the example does not use, may meet them on another branch",
                    advice="Prune a module that holds the model and calls every branch",
                )

    def can_tell(self) -> bool:
        """False if each layer that loses channels gives nothing but zeros."""
        made = [value for value, _ in self.coupling.gone if value.step is not None and value.step.flops]
        return not made or any(tells(value.tensor()) for value in made)

    def expected(self) -> dict[Hashable, Tensor]:
        results = dict(zip(self.tape.result.outputs, self.lowered.graph.outputs, strict=True))
        values = {key: results.get(slot) or self.lowered.values[slot] for key, (_, slot) in self._probes.items()}
        found = self.coupling.expected(values.values())
        return {key: found[value] for key, value in values.items() if value in found}

    def compare(self, new: Recording, expected: dict[Hashable, Tensor]) -> None:
        after = probes(new.tape)
        for key, value in expected.items():
            is_result = self._probes[key][0] is self.tape.result
            found = new.values[after[key][1]] if key in after else None
            if found is None or (found.shape != value.shape and not is_result):
                is_same = key in after or not is_result
            else:
                is_same = agree(found, value, self.tape.precision)
            if not is_same:
                where = self._first_difference(new, self._probes[key][0])
                raise _Prevented(f"{where} relies on their number, and gives other results{self.call.label}")

    def _first_difference(self, new: Recording, last: Node) -> str:
        """The first op that now gets other numbers as arguments, and is no mere reshape."""
        for before, after in zip(self.tape.nodes, new.tape.nodes, strict=False):
            floats = [[each for each in (*n.args, *n.kwargs.values()) if type(each) is float] for n in (before, after)]
            if before.name != after.name or floats[0] != floats[1]:
                return self.tape.locate(before)
        changed = (value.step.origin for value, _ in self.coupling.gone if value.step is not None)
        return self.tape.locate(next((n for n in changed if n.name in ("view", "reshape")), last))
