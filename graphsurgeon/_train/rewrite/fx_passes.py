"""The user's own fx passes, on the graph of a stretch."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.bypass import Reads
from graphsurgeon._runs.replay.stale import Watch
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.emit import graph_of
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import StretchFlow


def passed(flow: StretchFlow, passes: Sequence[Any], stretch: Stretch, report: RewriteReport) -> Program:
    """The graph holds the weights, as passes expect. So it serves only while the call reads those very tensors."""
    module = graph_of(flow, lambda results: results[0] if len(results) == 1 else tuple(results))
    with Reads() as reads:  # What a pass computes from a weight holds only until that changes.
        for fx_pass in passes:
            module = _run_pass(fx_pass, module)
    taken, count = flow.taken, len(flow.outputs)
    owned = {i: tensor for i, tensor in enumerate(stretch.inputs) if i not in taken}
    watch = Watch({i: tensor for i, tensor in owned.items() if _torch.storage_id(tensor) in reads.storages})

    def run(*inputs: Tensor) -> list[Tensor]:
        result = module.forward(*[inputs[i] for i in taken])
        found = [result] if isinstance(result, Tensor) else list(result or ())
        if len(found) != count or not all([isinstance(each, Tensor) for each in found]):
            raise GraphSurgeonError(
                f"After the fx passes the graph gives something other than {count} tensor{'s' * (count != 1)}, which "
                "your code holds. Keep the graph's outputs, and use gs.extract to get more."
            )
        older = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}  # Or the caller would get those.
        return [each.view_as(each) if id(each) in older else each for each in found]

    report.graphs.append(module)
    return Program(run, report, holds=lambda now: all([now[i] is t for i, t in owned.items()]) and not watch.problem())


def _run_pass(fx_pass: Callable[..., Tree], module: fx.GraphModule) -> fx.GraphModule:
    name, before = getattr(fx_pass, "__name__", repr(fx_pass)), {id(p) for p in module.parameters()}
    result = fx_pass(module)
    result = module if result is None else getattr(result, "graph_module", result)  # In place, or a `PassResult`.
    if not isinstance(result, fx.GraphModule):
        raise GraphSurgeonError(f"The pass `{name}` returned a {type(result).__name__}. Return the GraphModule.")
    if any(p.requires_grad and id(p) not in before for p in result.parameters()):
        raise GraphSurgeonError(
            f"The pass `{name}` made or copied a trainable parameter, which no optimizer would know of. Add parameters "
            "with gs.replace, gs.insert_after or gs.wrap, and do not deep-copy the GraphModule."
        )
    try:
        result.graph.lint()
    except RuntimeError as error:
        raise GraphSurgeonError(f"The pass `{name}` left a broken graph: {error}") from error
    result.recompile()
    return result
