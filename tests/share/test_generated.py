"""`share` against eager PyTorch on generated programs, awkward models and PyTorch's own samples of ops."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

import graphsurgeon as gs
from tests.on_zoo import assert_twins_agree, state_of
from tests.oracle import assert_close
from tests.searches import share_of
from tests.share.programs import Program, batch
from tests.share.twins import assert_alike, outcome, shared_like_eager
from tests.zoo import build, every_case

MODES = (torch.enable_grad, torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode)


def _eager_order(program, *inputs):
    """The highest order at which eager PyTorch itself can differentiate the program, or None if it cannot run it."""
    for order in (2, 1):
        try:
            outcome(program, list(program.parameters()), *inputs, order=order)
        except RuntimeError:
            continue
        return order
    return None


def check_program(seed):
    program, inputs = Program(seed), batch(seed)
    with MODES[seed % len(MODES)]():
        if (order := _eager_order(program, *inputs)) is None:
            return "invalid"
        return shared_like_eager(program, *inputs, order=order, tolerance=1e-7).served_by


def check_padded_program(seed):
    """What the caller does not read may be zero or eager's."""
    program, (ids, mask) = Program(seed), batch(seed)
    if _eager_order(program, ids, mask) is None:
        return "invalid"
    shared, results = gs.share(program, padding_mask="mask"), []
    with torch.no_grad():
        found, expected = (outcome(fn, [], ids, mask)[0] for fn in (shared, program))
    is_read = found != 0
    if "transpose" not in program.steps:
        assert_close(found[mask > 0], expected[mask > 0])
    for fn in (gs.share(program, padding_mask="mask"), program):
        results.append(outcome(lambda fn=fn: fn(ids, mask)[0][is_read], list(program.parameters())))
    assert_alike(*([each if each is not None and each.any() else None for each in found] for found in results), 1e-7)
    return shared.gs_report.served_by


@pytest.mark.search
@pytest.mark.parametrize("check", [check_program, check_padded_program])
def test_generated_programs(check):
    served = Counter(check(seed) for seed in range(share_of(1000)))
    assert served["rows"] > served.total() / 4


def _with_repeats(case):
    size = len(case.args[0])

    def repeated(value):
        if not (torch.is_tensor(value) and value.ndim and len(value) == size):
            return value
        return value.detach()[torch.arange(size) // 2]

    case.args, case.kwargs = tuple(map(repeated, case.args)), {k: repeated(v) for k, v in case.kwargs.items()}
    return case


@every_case
def test_awkward_models(name):
    case, twin = build(name), build(name)
    if not name.startswith("inner_grad"):
        case, twin = _with_repeats(case), _with_repeats(twin)
    case.fn = gs.share(case.fn)
    found, state = case.call(), state_of(case)
    expected = twin.call()
    assert_close(state, state_of(twin), case.tolerance)
    assert_twins_agree(found, case, expected, twin)


@pytest.mark.search
def test_pytorchs_own_samples():
    subprocess.run([sys.executable, "-m", "tests.share.opinfo"], check=True)
