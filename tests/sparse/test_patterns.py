"""Every element rule's case, against the dense Jacobian."""

import pytest
import torch

import graphsurgeon as gs
from graphsurgeon._base import tree
from tests.test_element_rules import BOUNDS, CASES, _inputs

ALL = CASES | BOUNDS


@pytest.mark.filterwarnings("ignore:gs.jacobian gains nothing", "ignore:There is a performance drop")
@pytest.mark.parametrize("name", ALL)
def test_the_pattern_covers_the_dense_jacobian(name):
    case, *specs = ALL[name]
    args = list(_inputs(specs))

    def flat(*given):
        torch.manual_seed(0)
        results = tree.flatten(case(*(each.clone() for each in given)))[1]
        parts = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]
        return torch.cat([each.flatten().double() for each in parts])

    for wrt in [i for i, each in enumerate(args) if each.is_floating_point()]:
        try:
            expected = torch.autograd.functional.jacobian(lambda x, i=wrt: flat(*args[:i], x, *args[i + 1 :]), args[wrt])
        except RuntimeError:
            with pytest.raises(RuntimeError):
                gs.jacobian(flat, wrt=wrt)(*args)
            continue
        found, expected = gs.jacobian(flat, wrt=wrt)(*args).to_dense(), expected.reshape(len(expected), -1)
        torch.testing.assert_close(found[expected.isfinite()], expected[expected.isfinite()], atol=1e-5, rtol=1e-5)
