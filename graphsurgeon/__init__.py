"""Speed up, edit, debug and draw PyTorch models. Your Python runs as it is, and only the tensor work changes."""

import importlib
from typing import TYPE_CHECKING

from graphsurgeon._ask.debug.compare import compare
from graphsurgeon._ask.debug.no_grad import why_no_grad
from graphsurgeon._ask.debug.nonfinite import find_nonfinite
from graphsurgeon._ask.dependence.assertions import assert_batch_independent, assert_causal
from graphsurgeon._ask.dependence.queries import dependencies, influence
from graphsurgeon._ask.gradients.concepts import tcav
from graphsurgeon._ask.gradients.layer_grads import grad, maximize_activation
from graphsurgeon._ask.gradients.per_sample import per_sample_grads
from graphsurgeon._ask.sparse.derivatives import hessian, jacobian
from graphsurgeon._base.errors import FallbackWarning, GraphSurgeonError
from graphsurgeon._edit.edits.edits import extract, insert_after, remove, replace, wrap
from graphsurgeon._edit.pruning.prune import prune, rank
from graphsurgeon._edit.shims.check_writes import check_writes
from graphsurgeon._edit.shims.rewirable import rewirable
from graphsurgeon._edit.shims.shims import graft, with_backward
from graphsurgeon._edit.shims.update_buffer import update_buffer
from graphsurgeon._edit.surgery.apply import apply
from graphsurgeon._edit.surgery.fold import fold_batch_norm
from graphsurgeon._edit.surgery.rebuild import load, save
from graphsurgeon._graphs.autograd.live_graph import autograd_graph
from graphsurgeon._graphs.tape.grammar import input_of, op
from graphsurgeon._runs.capture.boundaries import mark
from graphsurgeon._runs.run.run import Run, trace
from graphsurgeon._show.draw import draw
from graphsurgeon._show.measure.benchmark import benchmark
from graphsurgeon._show.measure.profile import profile
from graphsurgeon._train.compile.compile import compile
from graphsurgeon._train.memory.checkpoint import checkpoint
from graphsurgeon._train.rewrite.optimize import optimize
from graphsurgeon._train.rewrite.partial import partial
from graphsurgeon._train.rewrite.rewrite import rewrite
from graphsurgeon._train.rewrite.split import split
from graphsurgeon._train.share.share import share
from graphsurgeon.stored import earlier as _earlier  # noqa: F401

if TYPE_CHECKING:
    from graphsurgeon import types

__all__ = [
    "FallbackWarning",
    "GraphSurgeonError",
    "Run",
    "apply",
    "assert_batch_independent",
    "assert_causal",
    "autograd_graph",
    "benchmark",
    "check_writes",
    "checkpoint",
    "compare",
    "compile",
    "dependencies",
    "draw",
    "extract",
    "find_nonfinite",
    "fold_batch_norm",
    "grad",
    "graft",
    "hessian",
    "influence",
    "input_of",
    "insert_after",
    "jacobian",
    "load",
    "mark",
    "maximize_activation",
    "op",
    "optimize",
    "partial",
    "per_sample_grads",
    "profile",
    "prune",
    "rank",
    "remove",
    "replace",
    "rewirable",
    "rewrite",
    "save",
    "share",
    "split",
    "tcav",
    "trace",
    "types",
    "update_buffer",
    "why_no_grad",
    "with_backward",
    "wrap",
]

for _name in set(__all__) - {"types"}:  # So pickles and `help` name no private path.
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> object:
    if name == "types":  # It imports Graphviz.
        return importlib.import_module("graphsurgeon.types")
    raise AttributeError(f"module 'graphsurgeon' has no attribute {name!r}")
