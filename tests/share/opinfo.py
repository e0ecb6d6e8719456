"""Each op of PyTorch's OpInfo on rows that repeat along one dimension: `python -m tests.share.opinfo`.

It has a process of its own, since importing the samples changes PyTorch's global settings.
"""

import itertools
import random
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import graphsurgeon as gs
from graphsurgeon._train.share.dispatch import FAILED
from tests.searches import SHARE, is_drawn
from tests.share.twins import assert_alike, outcome

UNFIT = ("empty", "new_empty", "resize", "jiterator", "as_strided", "sparse", "to_sparse")
# These round coarsely, or are singular on such rows.
ROUNDING = ("bfloat16", "half", "chalf", "pca_lowrank", "svd_lowrank", "torch.ops.aten._scaled")


def _on_repeats(info, sample, dim):
    """A function of ids, the table that they pick the op's first argument from, and the ids."""
    first = sample.input.movedim(dim, 0)
    table = first.detach().reshape(len(first), -1).clone().requires_grad_(info.supports_autograd)

    def fn(ids):
        given = F.embedding(ids, table).view(first.shape).movedim(0, dim)
        results = tree_leaves(info.op(given, *sample.args, **sample.kwargs))
        return [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in results if torch.is_tensor(t)]

    return fn, [table] * info.supports_autograd, torch.arange(len(first)) // 3


def main():
    checked, wrong, failed = set(), {}, set()
    for info in op_db:
        if not (info.full_name in sys.argv if sys.argv[1:] else is_drawn(info.full_name)) or info.full_name.startswith(
            UNFIT + ROUNDING
        ):
            continue
        is_fit = torch.float64 in info.supported_dtypes("cpu")
        samples = list(info.sample_inputs("cpu", torch.float64)) if is_fit else []
        samples = [
            s for s in samples if torch.is_tensor(s.input) and s.input.dtype == torch.float64 and s.input.numel()
        ]
        cases = [(s, dim) for s in samples for dim, size in enumerate(s.input.shape) if size > 1]
        random.Random(0).shuffle(cases)
        for fn, tables, ids in itertools.islice((_on_repeats(info, *case) for case in cases), 8):
            try:
                expected = outcome(fn, tables, ids)
            except (RuntimeError, NotImplementedError):  # Such as a solver's, whose matrix is now singular.
                continue
            checked.add(info.full_name)
            try:
                assert_alike(outcome(shared := gs.share(fn), tables, ids), expected, 1e-7)
                failed.update(f"{info.full_name}: {e}" for e in shared.gs_report.ends if e.reason.startswith(FAILED))
            except Exception as error:
                wrong[info.full_name] = traceback.format_exception(error)[-2:]
    print(f"{len(checked)} ops", "Run whole after an error on rows:", *failed, sep="\n")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert len(checked) > 400 * min(1, SHARE)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main()
