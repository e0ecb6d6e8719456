"""Every element rule's case, against the dense Jacobian and Hessian."""

import pytest
import torch
from torch.autograd import functional

import graphsurgeon as gs
from graphsurgeon._ask.sparse import reach
from graphsurgeon._base import tree
from graphsurgeon._graphs.elements import relations
from tests.elements.cases import BOUNDS, CASES, inputs_for

ALL = CASES | BOUNDS
# The warning that entries failed their check stays an error.
pytestmark = pytest.mark.filterwarnings(r"ignore:gs.\w+ gains nothing")


@pytest.mark.parametrize("order", ["jacobian", "hessian"])
@pytest.mark.parametrize("name", ALL)
def test_the_pattern_covers_the_dense_matrix(name, order):
    case, *specs = ALL[name]
    args = list(inputs_for(specs))

    def fn(*given):
        torch.manual_seed(0)
        results = tree.flatten(case(*(each.clone() for each in given)))[1]
        parts = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]
        flat = torch.cat([each.flatten().double() for each in parts])
        return flat if order == "jacobian" else flat.clamp(-9, 9).sin().sum()

    for wrt in [i for i, each in enumerate(args) if each.is_floating_point()]:
        derivative = getattr(gs, order)(fn, wrt=wrt)
        try:
            expected = getattr(functional, order)(lambda x, i=wrt: fn(*args[:i], x, *args[i + 1 :]), args[wrt])
        except RuntimeError:
            with pytest.raises(RuntimeError):
                derivative(*args)
            continue
        found = derivative(*args).to_dense()
        finite = (expected := expected.reshape(found.shape)).isfinite()
        torch.testing.assert_close(found[finite], expected[finite], atol=1e-5, rtol=1e-5)


def test_every_relation_has_a_sparse_form():
    kinds = {kind for kind in vars(relations).values() if isinstance(kind, type) and "backward" in vars(kind)}
    assert kinds - {relations.Relation} <= set(reach._CARRIERS)


def test_a_relation_without_one_is_dense(monkeypatch):
    monkeypatch.delitem(reach._CARRIERS, relations.Window)
    found = gs.jacobian(torch.diff)(torch.ones(5))
    assert found.values().numel() == 20
    torch.testing.assert_close(found.to_dense(), functional.jacobian(torch.diff, torch.ones(5)))
