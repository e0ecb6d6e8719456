"""Compare two recordings of a call. Where they differ, it reads something that no guard covers."""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._tape.tape import GUARD, LAYOUT_GUARD


class _Line(NamedTuple):
    """One node of a recording, in a form that compares equal to the same node of another."""

    where: str
    call: Any
    result: Tree
    reads_values: bool  # If so, other inputs may give another result, and then another call.


class Outline:
    """What a recording does, without its values."""

    def __init__(self, dry: DryRun) -> None:
        tape, self._lines = dry.tape, []
        for node in tape.nodes:
            modes = node.modes._replace(saved_hooks=None)
            given = [_plain(value) for value in (*node.args, *node.kwargs, *node.kwargs.values())]
            reads_values = node.kind in (GUARD, LAYOUT_GUARD) or (
                node.func is not None and node.result is not tree.FIRST
            )
            is_passed_on = node.func is None and node is not tape.result  # Only its tensors are used.
            result = None if is_passed_on else _plain(node.result)
            self._lines.append(
                _Line(tape.locate(node), (node.name, list(node.inputs), given, modes), result, reads_values)
            )
        effects = dry.effects and (_plain(dry.effects.template), len(dry.effects.spots))
        self._lines.append(_Line(str(tape.result.source), "effects", effects, False))

    def difference(self, externals: Mapping[int, Tensor], other: DryRun, same_inputs: bool) -> str | None:
        """Where `other` first does something else. `externals` are the tensors that this one would use now."""
        for old, new in zip(self._lines, Outline(other)._lines, strict=False):
            if old.call != new.call or old.result != new.result:
                return None if old.call == new.call and old.reads_values and not same_inputs else new.where
        found = other.recording.state.externals
        slot = next((slot for slot, tensor in externals.items() if found.get(slot) is not tensor), None)
        user = next((node for node in other.tape.nodes if slot in node.inputs), other.tape.result)
        return None if slot is None else other.tape.locate(user)


def _plain(template: Template) -> object:
    """Objects that each call may make anew count as equal if they are of one kind."""
    if type(template) is tree.Box:
        return template.cls.__name__, [*map(_plain, template.keys)], [*map(_plain, template.items)]
    if type(template) in (*tree.ATOMS, tree.Ref, tree.Attr) or isinstance(template, (np.generic, np.ndarray)):
        return str(template) if type(template) is tree.Attr else tree.frozen(template)
    if isinstance(template, types.FunctionType):
        cells = (cell for cell in template.__closure__ or () if cell != types.CellType())
        return template.__code__, [tree.frozen(c.cell_contents) for c in cells if type(c.cell_contents) in tree.ATOMS]
    return type(template).__name__
