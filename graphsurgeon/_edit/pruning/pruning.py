"""Removing chosen channels with all that is coupled to them, and checking the result."""

import traceback
from collections.abc import Hashable
from typing import NoReturn

import numpy as np
from torch import Tensor

from graphsurgeon._base.errors import GraphSurgeonError, Source, is_user_file, warn_fallback
from graphsurgeon._edit.edits.undo import give_data, undone_on_error
from graphsurgeon._edit.pruning.channels import axes_at
from graphsurgeon._edit.pruning.coupling import WITHIN_GROUPS, Axis, Coupling
from graphsurgeon._edit.pruning.optimizers import pruned_states
from graphsurgeon._edit.pruning.sizes import new_sizes, traceable_sizes
from graphsurgeon._edit.pruning.ties import Spread
from graphsurgeon._edit.surgery.cuts import Cut
from graphsurgeon._edit.surgery.evidence import Unused, agree, holders_at, probes, tells
from graphsurgeon._edit.surgery.notes import note_cuts, resize, tensors_of
from graphsurgeon._edit.surgery.rehearsal import ModelCall, ModelPath, first_path, paths_from
from graphsurgeon._edit.surgery.saving import note_edits
from graphsurgeon._graphs.elements.relations import Mask
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.capture.record import Recording
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.lowered import lower

_CALLER = "gs.prune"
Chosen = list[tuple[Axis, Mask]]


class _Prevented(Exception):
    """Why one way to prune fails. A final reason cannot be overruled."""

    def __init__(self, reason: str, is_final: bool = False, advice: str = "Choose other channels") -> None:
        super().__init__(reason)
        self.is_final, self.advice = is_final, advice


class Pruning:
    """The ways to remove some channels from a model, on every path that its example leads to."""

    choices = 1

    def __init__(self, example: ModelCall) -> None:
        self._model, self.chosen = example.model, Chosen()
        evaluating = example.in_mode(False)._replace(label="")  # Dropout would draw other masks for other shapes.
        with traceable_sizes(self._model):
            paths = paths_from(first_path(_CALLER, evaluating))
        self.graphs, self._unused = list(map(_Graph, paths)), Unused([path.recording for path in paths])
        # No recording has fused kernels, or PyTorch's own layers in train mode.
        self._plain = [call for call in (example.in_mode(True), example.in_mode(False).without_grad()) if call.runs()]
        self.recording = paths[0].recording
        self._homes = {value: graph for graph in self.graphs for value in graph.lowered.values.values()}

    def axes(self, site: Site) -> list[tuple[str, Axis]]:
        """The channels of each layer at the site, with its label. One path may have it and another not."""
        found, errors = list[tuple[str, Axis]](), []
        for graph in self.graphs:
            try:
                graph.sites.all(site)
            except GraphSurgeonError as error:
                errors.append(error)
            else:
                found += axes_at(graph.lowered.values, graph.sites, site)
        if not found:
            raise errors[0]
        return found

    def order(self, axis: Axis) -> tuple[int, int]:
        step = axis[0].step
        return self.graphs.index(self._homes[axis[0]]), -1 if step is None else step.origin.index

    def lost_at(self, axis: Axis) -> list[int]:
        return np.flatnonzero(self._homes[axis[0]].coupling.gone.get(axis, ())).tolist()

    def probe(self, axis: Axis, mask: Mask, exact: bool) -> Spread:
        """What would go with these channels, and why a share should not take them. Nothing is changed."""
        choice, count = 0, 1
        while choice < count and not self._is_clear([(axis, mask)], choice):
            choice, count = choice + 1, max(count, *(graph.coupling.choices for graph in self.graphs))
        if choice == count > 1:
            self._couple([(axis, mask)], 0, evenly=True)
        gone: dict[Axis, Mask] = {}
        for coupling in (graph.coupling for graph in self.graphs):
            gone |= coupling.gone | {(v, WITHIN_GROUPS): each.ravel() for v, each in coupling.within_groups.items()}
        try:
            for graph in self.graphs:
                graph.check_remains()
                if exact:
                    graph.check_apart()
        except _Prevented as reason:
            return Spread(gone, str(reason))
        outputs = self.graphs[0].lowered.graph.outputs[:1]  # The others may be a cache, or features.
        is_output = any(map(self.graphs[0].coupling.shrinks, outputs))
        return Spread(gone, "they are channels of the model's output" if is_output else None)

    def _is_clear(self, chosen: Chosen, choice: int) -> bool:
        self._couple(chosen, choice, evenly=True)
        return not any(graph.coupling.blockers for graph in self.graphs)

    def savings(self, more: Chosen) -> dict[str, int]:
        """If these went too."""
        self._couple(self.chosen + more, 0)
        sizes = {t: g.coupling.shape(v).numel() for g in self.graphs for t, v in g.weights.items()}
        weights = sum(t.numel() - sizes[t] for t in self._model.parameters() if t in sizes)
        return {"weights": weights, "flops": self.graphs[0].coupling.flops_saved()}

    def carry_out(self, exact: bool) -> Recording | None:
        """Gives the example's call on the pruned model, if that runs."""
        failures: list[_Prevented] = []
        while len(failures) < self.choices:
            try:
                return self._attempt(len(failures), exact=True)
            except _Prevented as failure:
                failures.append(failure)
        choice = next((i for i, failure in enumerate(failures) if not failure.is_final), 0)
        reason = failures[choice]
        if exact or reason.is_final:
            advice = "" if reason.is_final else f" {reason.advice}, or pass `exact=False` to go on anyway."
            raise GraphSurgeonError(f"Cannot prune these channels: {reason}.{advice}")
        warn_fallback(f"{_CALLER} goes on, although {reason}.")
        return self._attempt(choice, exact=False)

    def _attempt(self, choice: int, exact: bool) -> Recording | None:
        self._couple(self.chosen, choice)
        self.choices = max(self.choices, *(graph.coupling.choices for graph in self.graphs))
        for graph in self.graphs:
            graph.check_remains()
        if exact:
            for graph in self.graphs:
                graph.check_apart()
        expected = [graph.expected() if exact else {} for graph in self.graphs]
        own = {id(tensor) for module in self._model.modules() for tensor in tensors_of(module).values()}
        cuts = {tensor: cut for graph in self.graphs for tensor, cut in graph.cuts().items() if id(tensor) in own}
        if exact and cuts and not any(graph.can_tell() for graph in self.graphs):
            raise _Prevented(
                "they are all zero on this example, so it cannot show that the result is right",
                advice="Pass a real input as the example",
            )
        states = pruned_states(cuts, self.graphs[0].tape.names.tensors)
        sizes = {k: v for g in self.graphs for k, v in new_sizes(g.tape, g.lowered, g.externals, g.coupling).items()}
        recording = None
        with undone_on_error(modules := list(self._model.modules())):
            for module in modules:
                note_cuts(module, cuts)
            for tensor, cut in cuts.items():
                give_data(tensor, cut(tensor).contiguous())
            for (module, name), size in sizes.items():
                resize(module, name, size)
            try:
                recording = self._verify(expected)
            except _Prevented as reason:
                if exact:
                    raise
                warn_fallback(f"The pruned model does not run until you update a size: {reason}.")
            for graph in self.graphs if exact else ():
                graph.check_branches(self._unused)
            note_edits(self._model, [], [])
        for state, key, value in states:
            state[key] = value
        return recording

    def _couple(self, chosen: Chosen, choice: int, evenly: bool = False) -> None:
        """What a weight loses on one path, it loses on all."""
        for graph in self.graphs:
            graph.coupling.reset(choice, evenly)
            graph.coupling.remove(each for each in chosen if self._homes[each[0][0]] is graph)
        count = -1
        while len(self.graphs) > 1 and count < (count := sum(g.count_gone() for g in self.graphs)):
            lost = [each for graph in self.graphs for each in graph.lost()]
            for graph in self.graphs:
                graph.coupling.remove(((graph.weights[t], dim), gone) for t, dim, gone in lost if t in graph.weights)

    def _verify(self, expected: list[dict[Hashable, Tensor]]) -> Recording:
        first = None
        for graph, values in zip(self.graphs, expected, strict=True):
            try:
                recording = graph.call.recorded()
            except Exception as error:
                _blame(error, graph.call)
            graph.compare(recording, values)
            first = recording if first is None else first
        for call in self._plain:
            try:
                with call.made():
                    pass
            except Exception as error:
                _blame(error, call)
        assert first is not None
        return first


def _blame(error: Exception, call: ModelCall) -> NoReturn:
    lines = [Source(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
    where = next((line for line in reversed(lines) if is_user_file[line.file]), lines[-1])
    reason = f"{where} relies on their number, and fails{call.label} with `{str(error).partition(chr(10))[0]}`"
    raise _Prevented(reason) from None


class _Graph:
    """One path as a graph of kernels, with the slices that go from it."""

    def __init__(self, path: ModelPath) -> None:
        self.call, self.tape, self.externals = path.call, path.recording.tape, path.recording.state.externals
        self.lowered, self.sites = lower(Held.of(path.recording)), Sites(self.tape, self.call.model)
        self.coupling = Coupling(self.lowered.graph)
        values = self.lowered.values
        self.weights = {tensor: values[slot] for slot, tensor in self.externals.items() if slot in values}
        self._tensors = {value: tensor for tensor, value in self.weights.items()}
        self._probes: dict[Hashable, tuple[Node, int]] = {
            key: (node, slot)
            for key, (node, slot) in probes(self.tape).items()
            if node is self.tape.result or (slot in values and slot not in self.tape.aliases.group_of)
        }

    def count_gone(self) -> int:
        return sum(int(slices.sum()) for slices in self.coupling.gone.values())

    def lost(self) -> list[tuple[Tensor, int, Mask]]:
        return [(self._tensors[v], dim, gone) for (v, dim), gone in self.coupling.gone.items() if v in self._tensors]

    def cuts(self) -> dict[Tensor, Cut]:
        shrunk = ((tensor, value) for tensor, value in self.weights.items() if self.coupling.shrinks(value))
        return {tensor: self.coupling.cut(value) for tensor, value in shrunk}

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
