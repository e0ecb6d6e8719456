"""Record a PyTorch call as a graph, and then do only the work that a change makes necessary."""

from graphsurgeon import _stored  # noqa: F401
from graphsurgeon._autograd.check_writes import check_writes
from graphsurgeon._autograd.live_graph import autograd_graph
from graphsurgeon._autograd.rewirable import rewirable
from graphsurgeon._autograd.shims import graft, with_backward
from graphsurgeon._autograd.state import update_buffer
from graphsurgeon._capture.boundaries import mark
from graphsurgeon._compile.compile import compile
from graphsurgeon._debug.compare import compare
from graphsurgeon._debug.no_grad import why_no_grad
from graphsurgeon._debug.nonfinite import find_nonfinite
from graphsurgeon._dependence.assertions import assert_batch_independent, assert_causal
from graphsurgeon._dependence.queries import dependencies, influence
from graphsurgeon._edits.apply import apply
from graphsurgeon._edits.edits import extract, insert_after, remove, replace, wrap
from graphsurgeon._edits.fold import fold_batch_norm
from graphsurgeon._edits.prune import prune, rank
from graphsurgeon._edits.rebuild import load, save
from graphsurgeon._errors import FallbackWarning, GraphSurgeonError
from graphsurgeon._gradients.concepts import tcav
from graphsurgeon._gradients.layers import grad, maximize_activation
from graphsurgeon._gradients.per_sample import per_sample_grads
from graphsurgeon._memory.checkpoint import checkpoint
from graphsurgeon._report.benchmark import benchmark
from graphsurgeon._report.draw import draw
from graphsurgeon._report.profile import profile
from graphsurgeon._rewrite.optimize import optimize
from graphsurgeon._rewrite.partial import partial
from graphsurgeon._rewrite.rewrite import rewrite
from graphsurgeon._rewrite.split import split
from graphsurgeon._run.run import Run, trace
from graphsurgeon._share.share import share
from graphsurgeon._sparse.derivatives import hessian, jacobian
from graphsurgeon._tape.grammar import input_of, op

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
    "update_buffer",
    "why_no_grad",
    "with_backward",
    "wrap",
]
