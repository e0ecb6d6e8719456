"""What users stored with an earlier release still opens."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphsurgeon as gs
from tests.stored import models

FORMAT_1 = Path(models.__file__).with_name("format_1.pt")
KINDS = list(models.modules())


@pytest.fixture(scope="module")
def stored():
    return torch.load(FORMAT_1, weights_only=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickled_module_gives_what_it_gave(stored, kind):
    if kind == "closure" and sys.version_info[:2] != (3, 11):
        pytest.skip("A pickled lambda holds the bytecode of its Python version.")
    with torch.no_grad():
        torch.testing.assert_close(stored["modules"][kind](stored["x"]), stored["outputs"][kind])


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_loads_into_a_new_module(stored, kind):
    module = models.modules()[kind]
    module.load_state_dict(stored["states"][kind])
    assert list(module.state_dict()) == list(stored["states"][kind])
    with torch.no_grad():
        torch.testing.assert_close(module(stored["x"]), stored["outputs"][kind])


def test_pickled_sites_edits_and_functions_are_todays(stored):
    today = [gs.extract("hidden"), gs.op("relu"), gs.input_of("first"), gs.trace, gs.rewrite, gs.replace, gs.op]
    assert stored["values"] == today


def test_a_pickle_opens_before_the_library_is_imported():
    code = f"import torch; assert len(torch.load({str(FORMAT_1)!r}, weights_only=False)['modules']) == {len(KINDS)}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=FORMAT_1.parents[2])
