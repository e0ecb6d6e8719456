"""What users stored with an earlier release still opens."""

import base64
import marshal
import pickle
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import graphsurgeon as gs
from graphsurgeon._base import bytecode
from tests.stored import models
from tests.stored.bare_code import BARE_CODE

FILES = [Path(models.__file__).with_name(f"format_{number}.pt") for number in (1, 2)]
KINDS = list(models.modules())
IS_THEIR_PYTHON = sys.version_info[:2] == (3, 11)
every_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@pytest.fixture(scope="module", params=FILES, ids=lambda file: file.stem)
def stored(request):
    with pytest.MonkeyPatch.context() as patch:
        for home in () if IS_THEIR_PYTHON else ("_portable", "_rewrite.portable"):  # Leave the closure out.
            patch.setattr(sys.modules[f"graphsurgeon.{home}"], "_make", lambda *_: None)
        return torch.load(request.param, weights_only=False)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if IS_THEIR_PYTHON or kind != "closure"])
def test_a_pickled_module_gives_what_it_gave(stored, kind):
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


@pytest.mark.skipif(not IS_THEIR_PYTHON, reason="the files hold bytecode of Python 3.11")
@every_file
def test_a_pickle_opens_before_the_library_is_imported(file):
    code = f"import torch; assert len(torch.load({str(file)!r}, weights_only=False)['modules']) == {len(KINDS)}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=file.parents[2])


@pytest.mark.skipif(IS_THEIR_PYTHON, reason="the files hold bytecode of this Python")
@every_file
def test_an_old_closure_of_another_python_is_refused(file):
    with pytest.raises(gs.GraphSurgeonError, match=r"test_stored.py:\d+: .* bytecode of another Python.*state_dict"):
        torch.load(file, weights_only=False)


def test_a_closure_of_another_python_is_refused(monkeypatch):
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    module = gs.optimize(lambda x: layer(x) * layer(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), module(x))
    with monkeypatch.context() as patch:
        patch.setattr(bytecode, "MAGIC_NUMBER", b"\0\0\r\n")
        patch.setattr(bytecode, "_PYTHON", "Python 3.0")
        data = pickle.dumps(module)
    with pytest.raises(gs.GraphSurgeonError, match=r"function at test_stored.py:\d+ as bytecode of Python 3.0, and"):
        pickle.loads(data)


def test_bare_code_of_this_python_loads():
    codes = [compile(file.read_text(), file, "exec") for file in Path(gs.__file__).parent.glob("_[bc]*/*.py")]
    assert len(codes) > 20
    while codes:
        code = codes.pop()
        assert bytecode.load_code(marshal.dumps(code)) == code
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


@pytest.mark.parametrize("minor", [minor for minor in BARE_CODE if minor != sys.version_info.minor])
def test_bare_code_of_another_python_is_never_unmarshalled(minor, monkeypatch):
    monkeypatch.setattr(bytecode, "marshal", None)
    for text in BARE_CODE[minor]:
        with pytest.raises(gs.GraphSurgeonError, match="bytecode of another Python"):
            bytecode.load_code(base64.b64decode(text))
