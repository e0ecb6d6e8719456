"""What users stored with an earlier release still opens."""

import base64
import functools
import marshal
import pickle
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import graphsurgeon as gs
from graphsurgeon._edit import pickled_code
from graphsurgeon.stored import format_3
from tests.stored import models
from tests.stored.bare_code import BARE_CODE


@functools.cache
def new_modules(file):
    return models.made_in(file.stem)


FILES = [Path(models.__file__).with_name(f"{name}.pt") for name in models.KINDS]
CASES = [(file, kind) for file in FILES for kind in new_modules(file)]
IS_THEIR_PYTHON = sys.version_info[:2] == (3, 11)
pytestmark = pytest.mark.filterwarnings("ignore:gs.checkpoint cannot stay within")  # These models are too small.
every_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


def case_id(value):
    return getattr(value, "stem", value)


@functools.cache
def opened(file):
    with pytest.MonkeyPatch.context() as patch:
        if not IS_THEIR_PYTHON:  # Leave the closures out.
            patch.setattr(format_3, "make_function", lambda *_: None)
        return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    ("file", "kind"), [case for case in CASES if IS_THEIR_PYTHON or "closure" not in case[1]], ids=case_id
)
def test_a_pickled_module_gives_what_it_gave(file, kind):
    stored = opened(file)
    module, x = stored["modules"][kind], stored["x"]
    with torch.no_grad():
        torch.testing.assert_close(module(x), stored["outputs"][kind])
    torch.testing.assert_close(module(x), stored["outputs"][kind])
    torch.testing.assert_close(module.state_dict(), stored["states"][kind])


@pytest.mark.parametrize(("file", "kind"), CASES, ids=case_id)
def test_a_checkpoint_loads_into_a_new_module(file, kind):
    stored, module = opened(file), new_modules(file)[kind]
    module.load_state_dict(stored["states"][kind])
    assert list(module.state_dict()) == list(stored["states"][kind])
    with torch.no_grad():
        torch.testing.assert_close(module(stored["x"]), stored["outputs"][kind])


@every_file
def test_pickled_sites_edits_and_functions_are_todays(file):
    assert opened(file)["values"] == models.values_in(file.stem)


def test_a_new_pickle_names_no_private_path():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=3, n_embd=8, n_head=2, vocab_size=20)
    shortened = gs.apply(transformers.GPT2LMHeadModel(config), gs.remove("transformer.h.0"), gs.remove("lm_head"))
    made = models.made_in("format_3")
    for module in made.values():
        module(torch.ones(2, 3))
    data = pickle.dumps([made, shortened, gs.share(shortened), [getattr(gs, n) for n in gs.__all__ if n != "types"]])
    assert b"graphsurgeon.stored.format_3" in data
    assert re.findall(rb"graphsurgeon\._[\w.]+", data) == []


@pytest.mark.parametrize("kind", ["removed", "applied function", "applied to ops"])
def test_surgery_from_an_old_pickle_is_not_lost_by_save_and_load(kind, tmp_path):
    gs.save(opened(FILES[2])["modules"][kind], tmp_path)
    with pytest.raises(gs.GraphSurgeonError, match="does not fit"):
        gs.load(models.Nested() if kind == "removed" else models.Net(), tmp_path)


@pytest.mark.skipif(not IS_THEIR_PYTHON, reason="the files hold bytecode of Python 3.11")
def test_a_pickle_opens_before_the_library_is_imported():
    file = FILES[0]
    count = len(models.made_in(file.stem))
    code = f"import torch; assert len(torch.load({str(file)!r}, weights_only=False)['modules']) == {count}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=file.parents[2])


@pytest.mark.skipif(IS_THEIR_PYTHON, reason="the files hold bytecode of this Python")
@every_file
def test_an_old_closure_of_another_python_is_refused(file):
    with pytest.raises(gs.GraphSurgeonError, match=r"test_stored.py:\d+: .* bytecode of (another )?Python.*state_dict"):
        torch.load(file, weights_only=False)


def test_a_closure_of_another_python_is_refused(monkeypatch):
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    module = gs.optimize(lambda x: layer(x) * layer(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), module(x))
    with monkeypatch.context() as patch:
        patch.setattr(pickled_code, "MAGIC_NUMBER", b"\0\0\r\n")
        patch.setattr(pickled_code, "_PYTHON", "Python 3.0")
        data = pickle.dumps(module)
    with pytest.raises(gs.GraphSurgeonError, match=r"function at test_stored.py:\d+ as bytecode of Python 3.0, and"):
        pickle.loads(data)


def test_bare_code_of_this_python_loads():
    codes = [compile(file.read_text(), file, "exec") for file in Path(gs.__file__).parent.glob("_[be]*/**/*.py")]
    assert len(codes) > 20
    while codes:
        code = codes.pop()
        assert pickled_code.load_code(marshal.dumps(code)) == code
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


@pytest.mark.parametrize("minor", [minor for minor in BARE_CODE if minor != sys.version_info.minor])
def test_bare_code_of_another_python_is_never_unmarshalled(minor, monkeypatch):
    monkeypatch.setattr(pickled_code, "marshal", None)
    for text in BARE_CODE[minor]:
        with pytest.raises(gs.GraphSurgeonError, match="bytecode of another Python"):
            pickled_code.load_code(base64.b64decode(text))
