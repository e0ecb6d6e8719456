"""What each op of a run costs in time and memory. Results are by the node's index."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base.clock import Clock
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.live_graph import newly_held_bytes
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.replay.execution import Execution
from graphsurgeon._runs.replay.held import Held


class Inspection(NamedTuple):
    """What the ops of a run saved for backward and took as inputs, when it was computed once more."""

    saved_bytes: dict[int, int]
    saved_shapes: dict[int, list[str]]
    inputs: dict[int, list[Tensor]]  # Of the costly ops, as they saw them.
    held: Held  # With every value, whatever the run itself kept.


def output_bytes(held: Held, node: Node) -> int:
    """Views and writes in place take no memory of their own."""
    storages, metas = held.tape.storages, held.metas
    old = {storages[slot] for slot in node.inputs}
    return sum(
        math.prod(metas[s].shape or ()) * metas[s].dtype.itemsize for s in node.outputs if storages[s] not in old
    )


def inspect_ops(held: Held) -> Inspection:
    saved: dict[int, int] = defaultdict(int)
    shapes: dict[int, list[str]] = defaultdict(list)
    inputs: dict[int, list[Tensor]] = {}
    counted = {held.tape.storages[slot] for slot in held.tape.labels}

    def around(node: Node, tensors: list[Tensor], call: Callable[[], Tree]) -> Tree:
        def pack(tensor: Tensor) -> Tensor:
            if node.modes.region is None:  # A checkpointed block keeps nothing.
                saved[node.index] += (size := newly_held_bytes(tensor, counted))
                shapes[node.index] += ["x".join(map(str, tensor.shape))] * bool(size and tensor.ndim)
            return tensor.detach()

        if node.costs:
            overwritten = [held.tape.aliases.overwritten(slot, node.index - 1) for slot in node.inputs]
            inputs[node.index] = [exact_copy(t) if o else t for t, o in zip(tensors, overwritten, strict=True)]
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return call()

    execution = Execution(held, around)
    execution.run()
    execution.held.results = held.results
    return Inspection(saved, shapes, inputs, execution.held)


def time_ops(held: Held, repeats: int) -> dict[int, float]:
    """The median seconds of `repeats` calls."""
    devices = {meta.device for meta in held.metas}
    clock = Clock(next((device for device in devices if device.type != "cpu"), torch.device("cpu")))
    marks = defaultdict(list)

    def around(node: Node, _: list[Tensor], call: Callable[[], Tree]) -> Tree:
        start = clock.mark()
        result = call()
        marks[node.index].append((start, clock.mark()))
        return result

    for _ in range(repeats):
        Execution(held, around).run()
    clock.wait()
    return {index: statistics.median(clock.between(*pair) for pair in pairs) for index, pairs in marks.items()}
