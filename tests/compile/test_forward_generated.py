"""Generated networks and differential operators, in forward mode against eager PyTorch."""

import pytest

from tests.compile.equations import compared, equation, is_carried, points, whatever_it_costs
from tests.compile.twins import assert_same_step


@pytest.mark.search
@pytest.mark.parametrize("seed", range(100))
def test_a_generated_equation_gives_eagers_results_and_gradients(seed):
    assert is_carried(compared(*equation(seed)))


@pytest.mark.search
@pytest.mark.parametrize("seed", range(100, 150))
def test_a_generated_equation_keeps_its_mode_at_other_sizes(seed):
    fn, args, weights = equation(seed)
    step = compared(fn, args, weights)
    was_carried, programs = is_carried(step), set()
    with whatever_it_costs():
        for count in (11, 13, 4, 17):
            others = [points(count, *each.shape[1:]) for each in args]
            assert_same_step(step, fn, others, [*weights, *others])
            programs.update(step.gs_report.graphs[:1])
    is_fixed = "each size" in "".join(step.gs_report.refused)  # PyTorch's second derivative of `abs` fixes sizes.
    assert is_fixed or (is_carried(step) == was_carried and len(programs) == 1)
