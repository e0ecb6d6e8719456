"""Tracing a case of the zoo, changing it between calls, and comparing it with its twin."""

import torch

import graphsurgeon as gs
from tests.oracle import assert_same_at_every_order, tensors_in
from tests.zoo import build, random_state


def traced(case, **options):
    torch.manual_seed(1)
    with case.mode():
        return gs.trace(case.fn, case.args, case.kwargs, **options)


def assert_twins_agree(found, case, expected, twin, found_input=None, expected_input=None):
    leaves, twin_leaves = case.leaves(found_input), twin.leaves(expected_input)
    assert_same_at_every_order(found, leaves, expected, twin_leaves, case.order, case.tolerance)


def state_of(case):
    return [t.clone() for t in (*case.model.buffers(), *tensors_in((case.args, case.kwargs)), random_state())]


def called_modules(name, most=6):
    """An even sample of the modules whose input and output are tensors, with the path of each."""
    case, seen = build(name), {}
    for path, module in case.model.named_modules():
        module.register_forward_hook(lambda m, args, out, path=path: seen.setdefault(path, (args, out)) and None)
    case.call()
    paths = [
        path
        for path, (args, out) in seen.items()
        if all(isinstance(t, torch.Tensor) and t.is_floating_point() for t in (out, *args[:1])) and args and path
        if not (name.endswith("fast_path") and path.count(".") > 1) and "parametrizations" not in path
    ]
    return paths[:: -(-len(paths) // most)] if paths else []


def other_batch_size(case):
    size = case.args[0].shape[0]

    def cut(value):
        return (
            torch.cat([value, value[:1]]).detach().requires_grad_(value.requires_grad)
            if torch.is_tensor(value) and len(value) == size
            else value
        )

    case.args, case.kwargs = tuple(map(cut, case.args)), {key: cut(value) for key, value in case.kwargs.items()}


def new_hook(case):
    next(m for m in case.model.modules() if not list(m.children())).register_forward_pre_hook(
        lambda _, args: (args[0] * 2, *args[1:]) if args[0].is_floating_point() else None
    )


def new_attribute(case):
    for module in case.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.45
        elif isinstance(getattr(module, "eps", None), float):
            module.eps = 0.1


def other_input(case):
    case.args = (case.other_input(), *case.args[1:])


def flip_mode(case):
    case.model.train(not case.model.training)
