"""Chains of reruns of generated programs equal eager calls with hooks."""

import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import graphsurgeon as gs
from tests import programs
from tests.oracle import assert_close, assert_same_at_every_order, gradients, loss_of
from tests.programs import Setup
from tests.searches import share_of


def eager(steps, history, grad):
    """The twin and its output, for programs that eager PyTorch itself can run and differentiate."""
    twin = Setup.of(steps)
    for edits in history:
        twin.hook(edits)
    try:
        with torch.set_grad_enabled(grad):
            output = twin.call()
        gradients(output, twin.leaves)
    except RuntimeError:
        assume(False)
    return twin, output


@pytest.mark.search
@settings(max_examples=share_of(300))
@given(programs.steps, st.lists(programs.edits, min_size=1, max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_reruns_equal_eager(steps, chain, no_grad, backward, keep):
    eager(steps, [], not no_grad)
    setup = Setup.of(steps)
    torch.manual_seed(0)
    with torch.set_grad_enabled(not no_grad):
        run = gs.trace(setup.program, (setup.x, setup.y), keep=setup.program.sites if keep else None)
    state = [setup.program.state.clone(), setup.y.clone(), setup.constant.clone(), torch.get_rng_state()]
    for count, edits in enumerate(chain, 1):
        with torch.random.fork_rng([]):
            twin, expected = eager(steps, chain[:count], not no_grad)
        if backward and (loss := loss_of(run.output)) is not None:
            torch.autograd.grad(loss, setup.leaves, allow_unused=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gs.FallbackWarning)
            changes = setup.changes(edits)
            run = run.rerun(changes, assume_equal=list(changes) if [kind for _, kind in edits] == ["nudged"] else [])
        if not {"branch", "inner_grad", "reshape", "contiguous"} & {step[0] for step in steps}:
            assert run.report.fallback is None
        if no_grad:
            assert_close(run.output, expected)
        else:
            assert_same_at_every_order(run.output, setup.leaves, expected, twin.leaves)
        assert_close([setup.program.state, setup.y, setup.constant, torch.get_rng_state()], state, 0)


@pytest.mark.search
@settings(max_examples=share_of(100))
@given(programs.steps, programs.edits)
def test_every_site_reads_as_it_was_at_that_point(steps, edits):
    eager(steps, [], True)
    twin, _ = eager(steps, [edits], True)
    twin, seen = Setup.of(steps), {}
    twin.hook(edits)
    original = twin.program._hooked
    twin.program._hooked = lambda name, value: (value := original(name, value), seen.update({name: value.clone()}))[0]
    twin.call()
    setup = Setup.of(steps)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gs.FallbackWarning)
        run = gs.trace(setup.program, (setup.x, setup.y)).rerun(setup.changes(edits))
        assert_close([run[site] for site in seen], list(seen.values()))


@pytest.mark.search
@settings(max_examples=share_of(150))
@given(programs.steps, st.sampled_from(["optimize", "partial"]))
def test_rewritten_programs_equal_eager(steps, kind):
    steps = [(name, first + repeat, second) for name, first, second in steps[:7] for repeat in (0, 1)]  # Much to merge.
    twin, setup = Setup.of(steps), Setup.of(steps)
    module = gs.optimize(setup.program) if kind == "optimize" else gs.partial(setup.program, y=setup.y)
    for _ in range(2):
        expected = twin.eager_output()
        state = torch.get_rng_state()
        torch.manual_seed(0)
        found = module(setup.x, setup.y) if kind == "optimize" else module(setup.x)
        assert_same_at_every_order(found, setup.leaves, expected, twin.leaves)
        assert_close([setup.program.state, setup.y, torch.get_rng_state()], [twin.program.state, twin.y, state])
        assume(not (twin.program.state.requires_grad or twin.y.requires_grad))
