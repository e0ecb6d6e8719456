"""Formats 1 and 2 named private paths. Each of those leads to today's object of the same name."""

import sys
import types
from typing import Any

from graphsurgeon._base.errors import Source
from graphsurgeon._graphs.tape.tape import Place
from graphsurgeon.stored import format_3

_PATHS = """
_errors _portable _autograd.check_writes _autograd.live_graph _autograd.rewirable _autograd.shims _autograd.state
_capture.boundaries _compile.compile _debug.compare _debug.no_grad _debug.nonfinite _dependence.assertions
_dependence.queries _edits.apply _edits.edits _edits.fold _edits.layers _edits.prune _edits.rules _gradients.concepts
_gradients.layers _gradients.per_sample _graph.sites _graph.tape _memory.checkpoint _report.benchmark _report.draw
_report.profile _reuse.run _rewrite.edited _rewrite.edits _rewrite.module _rewrite.optimize _rewrite.partial
_rewrite.portable _rewrite.rewrite _rewrite.rules _rewrite.runtime.module _rewrite.split _run.run _sparse.derivatives
_tape.grammar _tape.tape
""".split()
_RENAMED = {
    "_Back": "BackEngine",
    "_Bind": "PartialEngine",
    "_Checkpoint": "CheckpointEngine",
    "_Compile": "CompileEngine",
    "_Examples": "SplitExamples",
    "_Front": "FrontEngine",
    "_Optimize": "OptimizeEngine",
    "_Partial": "PartialEngine",
    "_Rewrite": "RewriteEngine",
    "_blank": "blank_like",
    "_make": "make_function",
}


def _todays(name: str) -> Any:
    today = _RENAMED.get(name, name.lstrip("_"))
    for home in ({"Place": Place, "Source": Source}, vars(format_3), vars(sys.modules["graphsurgeon"])):
        if today in home:
            return home[today]
    raise AttributeError(name)


for _path in _PATHS:
    while _path:
        _module = sys.modules[f"graphsurgeon.{_path}"] = types.ModuleType(f"graphsurgeon.{_path}")
        vars(_module)["__getattr__"] = _todays
        _path = _path.rpartition(".")[0]
