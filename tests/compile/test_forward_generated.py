"""Generated networks and differential operators, in forward mode against eager PyTorch."""

import pytest

from tests.compile.equations import compared, equation


@pytest.mark.search
@pytest.mark.parametrize("seed", range(100))
def test_a_generated_equation_gives_eagers_results_and_gradients(seed):
    compared(*equation(seed))
