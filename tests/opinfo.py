"""The element rules on PyTorch's own OpInfo samples: `python -m tests.opinfo [samples of each op]`.

It has a process of its own, since importing the samples changes PyTorch's global settings. It fails if a rule misses
anything, or if too many ops go unchecked.
Some ops ignore an input by their nature (`isfinite`, `var` of one element), so extras are only counted.
"""

import random
import sys
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves

import graphsurgeon as gs
from tests.elements.perturbation import NoTrialRan, by_perturbation, by_rules
from tests.searches import SHARE, is_drawn

MAX_INPUTS, MAX_OUTPUTS = 130, 2000
MAX_UNTRIED = 4  # In all, for each sample of an op that is asked for.
MAX_REFUSED = 1 / 3  # Ops without exact rules, for each that is checked.
UNFIT = ("empty", "new_empty", "resize", "jiterator", "as_strided.partial")  # They read undefined memory, or need CUDA.


def _as_function(info, sample):
    """The sample's floating tensors become inputs. Its indices and masks stay constants."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    free = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64]

    def fn(*inputs):
        given = dict(zip(free, inputs, strict=True))
        first, args, kwargs = spec.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return info.op(first, *args, **kwargs)

    return fn, [leaves[i] for i in free]


def _is_small(tensors, limit):
    tensors = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return 0 < sum(t.numel() for t in tensors) <= limit and all(t.layout == torch.strided for t in tensors)


def covered_samples(info, refused):
    """Each small sample with the pattern that the rules give, until one has no exact rules. That joins `refused`."""
    if torch.float64 not in info.supported_dtypes("cpu") or info.full_name.startswith(UNFIT):
        return
    samples = list(info.sample_inputs("cpu", torch.float64))
    random.Random(0).shuffle(samples)
    for fn, inputs in (_as_function(info, sample) for sample in samples):
        if _is_small(inputs, MAX_INPUTS) and _is_small(tree_leaves(fn(*(x.clone() for x in inputs))), MAX_OUTPUTS):
            tape = gs.trace(fn, tuple(x.clone() for x in inputs))._outcome().held.tape
            if tape.escape or any(node.kind.name == "GUARD" for node in tape.nodes):
                refused.append(info.full_name)
                return
            inputs = [x.contiguous() for x in inputs]
            claimed, _, is_exact = by_rules(fn, inputs)
            if not is_exact:
                refused.append(info.full_name)
                return
            yield fn, inputs, claimed


def main(limit):
    untried = []  # Samples that no other input suits.
    checked, loose, missed, refused = [], [], [], []
    for info in (info for info in op_db if is_drawn(info.full_name)):
        for _, (fn, inputs, claimed) in zip(range(limit), covered_samples(info, refused), strict=False):
            try:
                truth = by_perturbation(fn, inputs, claimed, trials=6 if limit == 1 else 60)
            except NoTrialRan:
                untried.append(info.full_name)
                continue
            checked.append(info.full_name)
            missed += [info.full_name] if (truth & ~claimed).any() else []
            loose += [info.full_name] if (claimed & ~np.asarray(truth)).any() else []
    print(f"{len(checked)} samples of {len(set(checked))} ops; {len(checked) - len(loose)} match exactly")
    print("With extras:", *dict.fromkeys(loose))
    print("With misses:", *dict.fromkeys(missed))
    print("Not checked:", *dict.fromkeys(untried))
    print("Without exact rules:", *(refused := [name for name in refused if name not in checked]))
    assert not missed, "the rules miss elements"
    assert len(untried) <= MAX_UNTRIED * limit, f"{len(untried)} samples could not be perturbed"
    assert len(refused) <= MAX_REFUSED * len(set(checked)), f"{len(refused)} ops have no exact rules"
    assert len(set(checked)) >= 300 * min(1, SHARE), "too few ops were checked"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with np.errstate(all="ignore"):
        main(int(sys.argv[1]) if sys.argv[1:] else 1)
