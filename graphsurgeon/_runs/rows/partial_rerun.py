"""A rerun without gradients that computes only the elements that its changes touch, where that is quicker."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graphsurgeon._base.errors import Inexact
from graphsurgeon._base.seals import storage_keys, verify
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.changes import NodeChanges, Parsed
from graphsurgeon._graphs.tape.report import COMPUTED, REUSED, RunReport
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.plan import Plan
from graphsurgeon._runs.rows.partly import Partly, as_values, new_tensors
from graphsurgeon._runs.rows.variants import Variants

# What handling one step in rows costs, as the FLOPs that would take as long.
_FLOPS_FOR_A_STEP, _ACCELERATOR_FACTOR = 4e6, 500


def partial_rerun(
    held: Held,
    plan: Plan,
    changes: NodeChanges,
    new: Parsed,
    read: Callable[[Target], Tree],
    insists: bool,
) -> tuple[Held, list[Tensor], RunReport] | None:
    """The child's values, its result's tensors and its report. None where whole nodes should be computed."""
    tape = held.tape
    slot = min(plan.goal.fresh, default=None)
    overhead = _FLOPS_FOR_A_STEP * (1 if slot is None or held.metas[slot].device.type == "cpu" else _ACCELERATOR_FACTOR)
    has_grad_mode = any([step.node.modes.grad for step in plan.steps if step.node.func is not None])
    if (has_grad_mode and any(held.differentiable)) or not (insists or _has_heavy_nodes(held, plan, overhead)):
        return None
    try:
        tensors = new_tensors(held, as_values(new, tape, read))
        if has_grad_mode and any(tensor.requires_grad for tensor in tensors.values()):
            return None
        if not (insists or all(_is_mostly_equal(tensor, held.values[slot]) for slot, tensor in tensors.items())):
            return None
        partly = Partly(held, keeps_all=True)
        variant = partly.variant(tensors)
    except Inexact:
        return None
    with partly.computing():
        if not insists:
            flops, in_whole, steps = partly.evaluator(variant).share_of_work(variant)
            if 1.3 * flops + overhead * steps > in_whole:
                return None
        variants = partly.run([variant])
        if variants.failed:
            return None
        leaves = partly.leaves(variants, 0)

    for _, change, _ in new:
        change.ahead = None
    child, values = held.fork(changes), partly.lowered.values
    stale = [slot for slot in range(len(plan.dirty)) if plan.dirty[slot]]
    for slot in stale:
        child.values[slot] = None
        child.results.pop(tape.producers[slot], None)
    for slot, leaf in zip(tape.result.outputs, leaves, strict=True):
        child.values[slot] = leaf if plan.dirty[slot] else child.values[slot]
    child.stamp(stale)
    child.hand_out(tape.result.outputs)
    child.pending = partial(_complete, partly, variants, stale)
    computed = (
        index for index in tape.node_names if any(values.get(slot) in variants for slot in tape.nodes[index].outputs)
    )
    report = RunReport(tape, dict.fromkeys(computed, COMPUTED), REUSED, (), held.costs)
    report.flops = round(variants.flops)
    return child, leaves, report


def _has_heavy_nodes(held: Held, plan: Plan, overhead: float) -> bool:
    if plan.flops_for_each is None:
        nodes = [step.node for step in plan.steps if step.node.func is not None and step.node.outputs]
        plan.flops_for_each = count_flops(cost for node in nodes for cost in node.costs) / max(1, len(nodes))
    # Lowering plays nodes back, and would have to compute those that it has no results for.
    return plan.flops_for_each > 1.5 * overhead and (
        held.lowered is not None or all(node.index in held.results for node in held.tape.nodes if node.costs)
    )


def _is_mostly_equal(new: Tensor, old: Tensor | None) -> bool:
    return old is not None and 0 < int(torch.count_nonzero(new != old)) <= new.numel() / 2


def _complete(partly: Partly, variants: Variants, slots: list[int], child: Held) -> None:
    """Put the values together. Those in memory that is written in place are made again if they are needed."""
    if child.seal.is_suspect:
        verify([(child.seal, storage_keys(snapshot.tensor for snapshot in partly.lowered.shared))])
        child.spoil(partly.lowered.shared)
    if not partly.lowered.is_intact:  # The user has written to the parent's values.
        return
    made: dict[int, Tensor | None] = {}
    with partly.computing():
        for slot in slots:
            value = partly.lowered.values.get(slot)
            if child.values[slot] is None and value is not None and slot not in child.tape.aliases.group_of:
                key = id(variants.get(value))
                if key not in made:
                    made[key] = variants.whole(value, 0)
                child.values[slot] = exact_copy(value.tensor()) if made[key] is None else made[key]
    child.stamp([slot for slot in slots if slot not in child.tape.result.outputs])
