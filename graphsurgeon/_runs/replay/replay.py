"""Carry out a plan: each node is computed, spliced or reused, by how far its inputs are from the recorded ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.equality import same_bits
from graphsurgeon._base.errors import Inexact
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.modes import Modes
from graphsurgeon._base.randomness import Generator, same_state, take_back
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import watch_write
from graphsurgeon._graphs.autograd.timeline import Timeline
from graphsurgeon._graphs.kernels.audit import Audit, Kernels
from graphsurgeon._graphs.kernels.cost import Cost, count_flops
from graphsurgeon._graphs.tape.aliases import AliasGroup
from graphsurgeon._graphs.tape.changes import NodeChanges, change_leaves
from graphsurgeon._graphs.tape.report import COMPUTED, SKIPPED, SPLICED
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, GRAD, GUARD, LAYOUT_GUARD, Node, meta_of
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.plan import Plan, Visit
from graphsurgeon._runs.replay.playback import Playback

# How far a slot's tensor is from the recorded one.
SAME, NEW_HISTORY, NEW_VALUE = range(3)

_EARLY_COMPARISONS = 8  # Changes most often vanish at once: in a clamp, a rounding, a mask.
_FLOPS_WORTH_A_SYNC = 10**10


class _StrictAudit(Audit):
    """Stops a custom Function that takes another path this time before it writes to a tensor that is not ours."""

    def __init__(self, node: Node, tensors: list[Tensor], where: str) -> None:
        super().__init__()
        self._where = where
        self._allowed = {
            _torch.storage_id(t) for t, slot in zip(tensors, node.inputs, strict=True) if slot in node.writes
        }
        self._inputs = set(map(_torch.storage_id, tensors))

    def before_write(self, tensor: Tensor) -> None:
        if _torch.storage_id(tensor) in self._inputs - self._allowed:
            raise Inexact(f"{self._where} now writes to its input")


class Replay:
    """One walk through a plan, which fills a fork of the parent's values and computes only what differs."""

    def __init__(
        self,
        parent: Held,
        plan: Plan,
        changes: NodeChanges,
        check_assumed: Callable[[int, Tensor], Tensor] | None = None,
    ) -> None:
        self.parent, self.plan, self.tape = parent, plan, parent.tape
        self.held = parent.fork(changes)
        self.statuses = dict.fromkeys(plan.skipped, SKIPPED)
        self.spent: list[Cost] = []
        self._values: list[Any] = self.held.values
        self._levels = bytearray(len(self._values))
        self._aliases = self.tape.aliases
        self._touched = dict(plan.goal.touched)
        self._check_assumed = check_assumed
        self._playback = Playback(self.spent)
        self._raised: dict[tuple[AliasGroup, int], int] = {}
        self._early_comparisons = _EARLY_COMPARISONS
        self._may_sync: bool | None = None
        self._modes: Modes | None = None
        self._stack = ExitStack()
        self.timeline = Timeline()

    def replace_weights(self, weights: dict[int, Tensor]) -> None:
        """Call it before `run`. The slots are among the goal's fresh ones."""
        self.held.replace_weights(weights)
        for slot in weights:
            self._levels[slot] = NEW_VALUE
            self._cuts_off((slot,), -1)

    @interruptible
    def run(self) -> list[Tensor]:
        """Fill `held`, and return the wanted values."""
        plan, values, levels = self.plan, self._values, self._levels
        for group in plan.rebuilt:
            for slot, copy in self.parent.state.copies(group.externals).items():
                values[slot], levels[slot] = copy, self._level_of_equal(slot, copy)
        assumed = plan.goal.assumed
        with self._stack:
            for step in plan.steps:
                node = step.node
                if node.kind is BOUNDARY:
                    for source, slot in step.pairs:
                        values[slot], levels[slot] = values[source], levels[source]
                    if step.changes:
                        self._change_boundary(node)
                else:
                    self._step(step)
                if assumed:
                    for slot in assumed.intersection(node.outputs):
                        self._assume(slot)
        self.timeline.enter(None)
        wanted = [values[slot] for slot in plan.goal.wanted]
        for slot in plan.dropped:
            values[slot] = None
        for index in plan.skipped:
            self.held.results.pop(index, None)
        self.held.stamp(plan.made)
        self._note_shapes()
        return wanted

    def _note_shapes(self) -> None:
        held = self.held
        for slot in [slot for slot in self.plan.made if self._levels[slot] == NEW_VALUE]:
            value, shape = held.values[slot], held.metas[slot].shape
            if value is not None and shape is not None and not value.is_nested and value.shape != shape:
                if held.metas is self.parent.metas:
                    held.metas = held.metas.copy()
                held.metas[slot] = meta_of(value)

    def _step(self, step: Visit) -> None:
        node, values, levels = step.node, self._values, self._levels
        kind = node.kind
        level = max([levels[slot] for slot in node.inputs], default=SAME)
        if kind is GUARD or kind is LAYOUT_GUARD:
            if level == NEW_VALUE or (level and kind is LAYOUT_GUARD):
                self._check_guard(node)
            return
        if level == NEW_VALUE and node.costs and self._cuts_off(node.inputs, node.index - 1):
            level = max([levels[slot] for slot in node.inputs])
        if level == SAME and not step.forced and all(self._serves(slot) for slot in node.outputs):
            return
        if level and (kind is GRAD or node.name == "as_strided"):  # These read more than their inputs' values.
            level = NEW_VALUE

        tensors = [values[slot] for slot in node.inputs]
        self._enter(node.modes)
        if node.modes.grad:
            self.timeline.enter(node.scope)
        outputs = self._outputs(
            node, self._draw(node, tensors, level) if node.draws else self._call(node, tensors, level)
        )
        if self._aliases.group_of or node.unpatchable:
            self._check_aliasing(node, tensors, outputs, step.changes)
        if step.changes:
            self._change(node, outputs, range(len(outputs)), level)
        else:
            for slot, tensor in zip(node.outputs, outputs, strict=True):
                values[slot] = tensor
                levels[slot] = NEW_VALUE if level == NEW_VALUE else self._level_of_equal(slot, tensor)
        if node.writes:
            self._after_writes(node, level)
        elif level == NEW_VALUE and outputs and (self._early_comparisons > 0 or not outputs[0].is_floating_point()):
            self._early_comparisons -= 1
            if outputs[0].is_cpu:
                self._cuts_off(node.outputs, node.index)

    def _enter(self, modes: Modes) -> None:
        if modes is not self._modes:
            self._stack.close()
            self._modes = modes
            modes.enter(self._stack)

    def _serves(self, slot: int) -> bool:
        history, value = self.plan.history, self.parent.values[slot]
        return value is not None and self.parent.has(slot) and (history is None or history.intact(value))

    def _level_of_equal(self, slot: int, tensor: Tensor) -> int:
        if tensor is self.parent.values[slot]:
            return SAME
        return NEW_HISTORY if tensor.requires_grad or self.parent.differentiable[slot] else SAME

    def _cuts_off(self, slots: Sequence[int], after: int) -> bool:
        """Lower the level of those `slots` that turn out equal to the recorded ones. Stops at the first that is not."""
        for slot in slots:
            if self._levels[slot] == NEW_VALUE:
                new, old = self._values[slot], self.parent.values[slot]
                if old is None or not self.parent.has(slot) or self._aliases.overwritten(slot, after):
                    return False
                if new is not old and not ((new.is_cpu or self._worth_a_sync()) and same_bits(new, old)):
                    return False
                self._levels[slot] = self._level_of_equal(slot, new)
        return True

    def _worth_a_sync(self) -> bool:
        """A comparison stalls an accelerator, so allow one, and only ahead of much work."""
        if self._may_sync is None:
            self._may_sync = count_flops(cost for s in self.plan.steps for cost in s.node.costs) > _FLOPS_WORTH_A_SYNC
        allowed, self._may_sync = self._may_sync, False
        return allowed

    def _assume(self, slot: int) -> None:
        index = self.tape.producers[slot]
        if self._levels[slot] == NEW_VALUE:
            assert self._check_assumed is not None
            new = self._values[slot]
            old = self._check_assumed(slot, new)
            # A change that is written later no longer shares those writes with the tensor that it replaced.
            parted = index in self._touched and self._aliases.overwritten(slot, index)
            # Random ops fill memory in order, so other strides mean another mask.
            redrawn = _torch.is_dense(new) and new.stride() != old.stride() and self.tape.draws_after(index)
            if not (parted or redrawn):
                self._levels[slot] = self._level_of_equal(slot, new)
            elif slot in self.plan.barriers:
                raise Inexact(f"the value assumed equal at {self.tape.nodes[index].source} has other strides")
        if slot in self.plan.barriers:
            self._values[slot], self._levels[slot] = self.parent.values[slot], SAME

    def _check_guard(self, node: Node) -> None:
        self._enter(node.modes)
        found = self._protected(node, [self._values[slot] for slot in node.inputs])
        if not tree.same_template(tree.flatten(found)[0], node.result):
            was, now = (_brief(value) for value in (tree.build(node.result, ()), found))
            raise Inexact(f"{self.tape.locate(node)} reads `{node.name}` of a tensor, which was {was} and is now {now}")

    def _protected(self, node: Node, tensors: list[Tensor]) -> Tree:
        """The user's code may have caught or avoided this error. The full call will show."""
        try:
            if node.kind is GRAD:  # It may pass through the parent's history, which must survive it.
                args, kwargs = [tree.build(a, tensors) for a in node.args], node.kwargs.items()
                return node.func(*args, **{**{k: tree.build(v, tensors) for k, v in kwargs}, "retain_graph": True})
            return node.call(tensors)
        except Inexact:
            raise
        except Exception as error:
            first_line = (str(error).splitlines() or [repr(error)])[0].rstrip(".")
            raise Inexact(f"{self.tape.locate(node)} raised in `{node.name}`: {first_line}") from error

    def _draw(self, node: Node, tensors: list[Tensor], level: int) -> Tree:
        if level == NEW_VALUE and any(draw.is_private for draw in node.draws):
            raise Inexact(f"{self.tape.locate(node)} has dropout inside cuDNN, whose masks cannot be drawn again")
        starts: dict[Generator, Tensor] = {draw.generator: draw.before for draw in reversed(node.draws)}
        present = {generator: generator.get_state() for generator in starts}
        try:
            for generator, state in starts.items():
                generator.set_state(state)
            result = self._call(node, tensors, level)
            ends = {draw.generator: draw.after for draw in node.draws}
            in_step = all(same_state(generator.get_state(), state) for generator, state in ends.items())
            if not in_step and self.tape.draws_after(node.index):
                raise Inexact(f"{self.tape.locate(node)} now draws another amount of random numbers in `{node.name}`")
            return result
        finally:
            for generator, state in present.items():
                generator.set_state(state)

    def _call(self, node: Node, tensors: list[Tensor], level: int) -> Tree:
        index, held = node.index, self.held
        custom, kernels = node.kind is FUNCTION, held.results.get(index)
        if level < NEW_VALUE and kernels is not None and not kernels.kernels and not custom:
            self.statuses[index] = SPLICED
            return self._protected(node, tensors)
        if level < NEW_VALUE and kernels is not None:
            playback = self._playback
            playback.load(node, kernels, tensors, index in self._aliases.written_by)
            with playback:
                result = self._protected(node, tensors)
            self.statuses[index] = COMPUTED if playback.missed else SPLICED
            return result

        self.statuses[index] = COMPUTED
        if kernels is not None:
            del held.results[index]
        # Watching kernels is slow. It pays only where a later rerun may want to splice a costly result.
        keeps = bool(node.costs) and node.modes.grad and node.kind is not GRAD
        if not (keeps or custom or (node.costs and self._is_reshaped(node, tensors))):
            self.spent += node.costs
            held.costs.pop(index, None)
            return self._protected(node, tensors)
        audit = _StrictAudit(node, tensors, self.tape.locate(node)) if custom else Audit()
        audit.kernels, audit.copies = [] if keeps else None, custom or not self.tape.keeps_private(node)
        try:
            with audit:
                result = self._protected(node, tensors)
        finally:
            if not node.draws:
                take_back(audit.draws)
        if audit.draws and not node.draws:
            raise Inexact(f"{self.tape.locate(node)} now draws random numbers in `{node.name}`")
        self.spent += audit.costs
        held.costs[index] = audit.costs
        if audit.kernels is not None:
            held.results[index] = Kernels(tensors, audit.kernels)
        return result

    def _is_reshaped(self, node: Node, tensors: list[Tensor]) -> bool:
        metas = self.tape.metas
        inputs = zip(tensors, node.inputs, strict=True)
        return node.kind is GRAD or any(t.is_nested or t.shape != metas[slot].shape for t, slot in inputs)

    def _outputs(self, node: Node, result: Tree) -> list[Tensor]:
        if node.result is tree.FIRST and isinstance(result, Tensor):
            return [result]
        if node.name == "register_hook":
            return []
        template, outputs = tree.flatten(result)
        if not tree.same_template(template, node.result):
            raise Inexact(f"{self.tape.locate(node)} now gets a result of another structure from `{node.name}`")
        return outputs

    def _check_aliasing(self, node: Node, inputs: list[Tensor], outputs: list[Tensor], is_changed: bool) -> None:
        """`reshape` and `contiguous` copy or not by their input's strides, which decides what a later write reaches."""
        overwritten, storages = self._aliases.overwritten, self.tape.storages
        matters = any(overwritten(slot, node.index) for slot in (*node.inputs, *node.outputs))
        # An op that returned its input took over all of that object's later users, so it has to do so again.
        if not (matters or node.unpatchable) or (is_changed and len(outputs) == 1):
            return
        recorded, now = {storages[slot] for slot in node.inputs}, set(map(_torch.storage_id, inputs))
        for slot, tensor in zip(node.outputs, outputs, strict=True):
            if (storages[slot] in recorded) != (_torch.storage_id(tensor) in now):
                raise Inexact(f"{self.tape.locate(node)} no longer copies and shares as it did in `{node.name}`")

    def _after_writes(self, node: Node, level: int) -> None:
        """Every older name for the written memory is now as far from the recording as what was written."""
        for slot in node.writes:
            tensor = self._values[slot]
            if tensor.requires_grad:
                watch_write(tensor)
            if tensor.requires_grad or self.parent.differentiable[slot]:
                level = max(level, NEW_HISTORY)
        levels, producers = self._levels, self.tape.producers
        for group in self._aliases.written_by.get(node.index, ()) if level else ():
            done, slots = self._raised.get((group, level), 0), group.slots
            while done < len(slots) and producers[slots[done]] < node.index:
                levels[slots[done]] = max(levels[slots[done]], level)
                done += 1
            self._raised[group, level] = done

    def _change_boundary(self, node: Node) -> None:
        refs, reads = self._touched[node.index]
        level = max([self._levels[node.inputs[ref]] for ref in refs], default=SAME) if reads else SAME
        slots = [node.outputs[ref] for ref in refs]
        if level == SAME and self.plan.forced_slots.isdisjoint(slots) and all(map(self._serves, slots)):
            return
        self._enter(node.modes)
        leaves = [self._values[slot] for slot in node.inputs]
        self._change(node, leaves, [ref for ref in refs if reads or node.outputs[ref] in self.plan.forced_slots], level)

    def _change(self, node: Node, leaves: list[Tensor], refs: Sequence[int], level: int) -> None:
        """Apply the node's changes to `leaves`, and store those at `refs`. `level` is that of the leaves."""
        change_leaves(node.result, leaves, self.held.changes[node.index])
        touched, fresh = self._touched[node.index], self.plan.goal.fresh
        # A function may carry a new change over to any leaf that it is given.
        spreads = touched.reads and not fresh.isdisjoint(node.outputs)
        for ref in refs:
            slot, tensor = node.outputs[ref], leaves[ref]
            if ref in touched.refs and self._aliases.overwritten(slot, node.index):
                with torch.enable_grad():
                    tensor = tensor.clone()
            self._values[slot] = tensor
            if level == NEW_VALUE or slot in fresh or (spreads and ref in touched.refs):
                self._levels[slot] = NEW_VALUE
                self._cuts_off((slot,), node.index)
            else:
                self._levels[slot] = self._level_of_equal(slot, tensor)


def _brief(value: object) -> str:
    text = repr(tuple(value) if isinstance(value, tuple) else value)
    return text if len(text) <= 40 else text[:37] + "..."
