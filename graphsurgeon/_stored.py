"""The private paths that pickles of earlier releases name, and where those things are now.

When something that a rewritten module pickles moves, add its old path here. "Old=New" is for one that was renamed.
"""

import importlib
import sys
import types

_REPEATS = {"_rewrite.runtime.repeats": "_drop_repeats=drop_repeats _forgive_repeats=forgive_repeats"}
_MOVED = {
    "_graph.sites": {"_tape.grammar": "InputOf Op input_of op"},
    "_graph.tape": {"_tape.tape": "Place"},
    "_reuse.run": {"_run.run": "Run trace"},
    "_rewrite.edits": {
        "_edits.edits": "Edit extract insert_after replace wrap",
        "_rewrite.rewrite": "rewrite",
        "_rewrite.edited": "_Rewrite",
    },
    "_rewrite.module": {"_rewrite.runtime.module": "Rewritten", **_REPEATS},
    "_rewrite.runtime.module": _REPEATS,
    "_rewrite.partial": {"_rewrite.partial": "_Partial=_Bind"},
    "_rewrite.portable": {"_portable": "_make"},
    "_rewrite.rules": {"_edits.rules": "Rule"},
}


def _module(path: str) -> types.ModuleType:
    name = f"graphsurgeon.{path}"
    return sys.modules.setdefault(name, types.ModuleType(name))


for _old, _homes in _MOVED.items():
    for _home, _names in _homes.items():
        _now = importlib.import_module(f"graphsurgeon.{_home}")
        for _name in _names.split():
            setattr(_module(_old), _name.partition("=")[0], getattr(_now, _name.rpartition("=")[2]))
    _module(_old.partition(".")[0])
