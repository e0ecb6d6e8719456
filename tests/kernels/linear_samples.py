"""The linearity table on the kernels of PyTorch's OpInfo samples: `python -m tests.kernels.linear_samples`.

It has a process of its own, since importing the samples changes PyTorch's global settings.
"""

import itertools
import sys
import warnings

import torch
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from graphsurgeon._graphs.kernels.graph import Value, values_in
from graphsurgeon._graphs.kernels.linearity import LINEAR, is_row_wise, linear_positions
from graphsurgeon._graphs.kernels.lowering import Lowering
from graphsurgeon._graphs.kernels.passes.simplify import fills_in, simplify
from graphsurgeon._train.compile.watcher import StepWatcher

# The ops whose forward or backward runs the table's kernels, beside those that have a kernel's name.
SOURCES = """__getitem__ adaptive_avg_pool2d conv2d cross interpolate layer_norm group_norm batch_norm log_softmax
logsigmoid max_pool2d softmax embedding relu scaled_dot_product_attention to""".split()


def calls():
    names = {*SOURCES, *(name.removesuffix("_backward") for name in LINEAR)}
    for info in op_db:
        if info.name.rpartition(".")[2] in names and torch.float64 in info.supported_dtypes("cpu"):
            for sample in itertools.islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), 25):
                yield lambda info=info, sample=sample: info.op(sample.input, *sample.args, **sample.kwargs)
    x = torch.randn(2, 2, 4, 8, dtype=torch.float64, requires_grad=True)
    yield lambda: torch.native_dropout(x, 0.5, True)
    yield lambda: functional.scaled_dot_product_attention(x, x.sin(), x.cos())
    yield lambda: x.transpose(0, 2).reshape(4, 32).float()


def kernels_of(call):
    lowering = Lowering()
    lowering.opens = StepWatcher.opens
    with lowering:
        results = [t for t in tree_leaves(call()) if isinstance(t, torch.Tensor) and t.requires_grad]
        if results := [t for t in results if t.layout is torch.strided and not t.is_complex()]:
            torch.autograd.backward(results, [torch.randn_like(t) for t in results])
    return simplify(lowering.graph)


def holds(step, position):
    values = values_in(step.args[position : position + 1])

    def run(tensors):
        own = [Value(value) for value in values]  # The same value may be another argument too.
        args, given = list(step.args), dict(zip(own, tensors, strict=True))
        args[position] = own if type(args[position]) is list else own[0]
        return step.with_args(args).run(lambda value: given[value] if value in given else value.tensor())

    def close(found, expected):
        return torch.allclose(found, expected.to(found), 1e-4, 1e-4, equal_nan=True)

    a, b = ([torch.randn(value.shape, dtype=value.dtype) for value in values] for _ in "ab")
    mixed = run([x + 3 * y for x, y in zip(a, b, strict=True)])
    if not all(close(both, x + 3 * y) for both, x, y in zip(mixed, run(a), run(b), strict=True)):
        return False
    if type(step.args[position]) is list or not is_row_wise(step, position):
        return True
    scale = torch.randn(a[0].shape[0], dtype=a[0].dtype)
    scaled = run([(a[0].movedim(0, -1) * scale).movedim(-1, 0)])[0]
    return close(scaled, (run(a)[0].movedim(0, -1) * scale).movedim(-1, 0))


def main():
    checked, wrong = set(), set()
    for call in calls():
        graph = kernels_of(call)
        fills = fills_in(graph)
        for step in graph.steps:
            is_dense = all(value.strides is not None for value in (*step.inputs, *step.outputs))
            for position in linear_positions(step, fills) if is_dense else ():
                (checked if holds(step, position) else wrong).add((step.name, position))
    unchecked = {(name, entry.position) for name, entries in LINEAR.items() for entry in entries} - checked - wrong
    print("Wrong:", *sorted(wrong), "\nWith no sample:", *sorted(unchecked))
    return bool(wrong or unchecked)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.exit(main())
