"""PyTorch's own module samples through every feature: `python -m tests.module_samples [samples of each module]`.

It has a process of its own, since importing the samples changes PyTorch's global settings.
"""

import copy
import random
import sys
import traceback
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

import graphsurgeon as gs
from tests.compile.twins import always_compiled, first_order
from tests.oracle import assert_close, tensors_in
from tests.searches import SHARE, is_drawn


def _rerun(model):
    def call(x, *args, **kwargs):
        return gs.trace(model, (x.detach().flip(0) if x.ndim else x + 1, *args), kwargs).rerun({0: x}).output

    return call


def _swept(model):
    def call(x, *args, **kwargs):
        return gs.trace(model, (x.detach().flip(0) if x.ndim else x + 1, *args), kwargs).sweep([{0: x}])[0]

    return call


FEATURES = {
    "rerun": _rerun,
    "sweep": _swept,
    "optimize": lambda model: gs.optimize(lambda *args, **kwargs: (model(*args, **kwargs), torch.ones(1).exp())[0]),
    "compile": always_compiled,
    "partial": gs.partial,
    "edit": lambda model: gs.rewrite(model, gs.insert_after("output", lambda value: value)),
    "pass": lambda model: gs.rewrite(model, lambda module: module),
}


def calls(model, fn, sample):
    found = []
    for scale in (1, 0.5, 0.25):
        given = (sample.args, sample.kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda t, s=scale: t * s if t.requires_grad else t.clone(), given)
        torch.manual_seed(0)
        output = fn(*args, **kwargs)
        found.append((output, first_order(output, [*model.parameters(), *tensors_in(given)], retain_graph=True)))
    return found


def check(model, sample, feature):
    twin = copy.deepcopy(model)
    found, expected = calls(model, FEATURES[feature](model), sample), calls(twin, twin, sample)
    if feature == "sweep":
        found, expected = ([output for output, _ in each] for each in (found, expected))
    assert_close(found, expected, 1e-7)
    if feature not in ("rerun", "sweep"):  # Those leave the buffers as the trace, on another input, did.
        assert_close(list(model.buffers()), list(twin.buffers()), 1e-7)


def main(limit):
    checked, failures = 0, []
    for info in (info for info in module_db if is_drawn(info.name)):
        for training in (True, False)[: 1 + info.train_and_eval_differ]:
            samples = info.module_inputs_func(info, "cpu", torch.float64, True, training)
            samples = [each for each in samples if each.forward_input and each.forward_input.args]
            for sample in random.Random(0).sample(samples, min(limit, len(samples))):
                built = sample.constructor_input
                for feature in () if info.is_lazy else FEATURES:
                    model = info.module_cls(*built.args, **built.kwargs).double().train(training)
                    checked += 1
                    try:
                        check(model, sample.forward_input, feature)
                    except Exception:
                        failures.append(f"{info.name} {sample.desc} {feature}\n{traceback.format_exc(-2)[-600:]}")
    print(f"{checked} checks, {len(failures)} failures", *failures, sep="\n")
    return bool(failures) or checked < 500 * min(1, SHARE)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1))
