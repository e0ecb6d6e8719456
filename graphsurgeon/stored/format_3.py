"""All that a pickle of a rewritten or edited module may name, besides the public API.

Each takes this file as its `__module__`, so the file that defines it can move. A name here, and what its objects
store, must never change. A change needs a new format, and this file then migrates to that.
"""

from graphsurgeon._base.tree import Attr, Box, Ref
from graphsurgeon._edit.edits.caches import Vacancy, fill_own_slots
from graphsurgeon._edit.edits.closures import Closure, drop_key
from graphsurgeon._edit.edits.edits import Edit, check_removable
from graphsurgeon._edit.edits.layers import Followed, FunctionLayer, Removed, Skipped, first_input
from graphsurgeon._edit.edits.owners import EditedForward, Tally, WatchedChildren
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._edit.edits.swaps import Covered, Shown
from graphsurgeon._edit.portable import make_function
from graphsurgeon._edit.surgery.saving import Saver, open_keys
from graphsurgeon._graphs.tape.grammar import InputOf, Op, Selector
from graphsurgeon._train.compile.compile import CompileEngine
from graphsurgeon._train.memory.checkpoint import CheckpointEngine
from graphsurgeon._train.rewrite.edited import RewriteEngine
from graphsurgeon._train.rewrite.optimize import OptimizeEngine
from graphsurgeon._train.rewrite.partial import Partial, PartialEngine
from graphsurgeon._train.rewrite.runtime.module import Rewritten, blank_like
from graphsurgeon._train.rewrite.runtime.state_keys import drop_repeats, forgive_repeats
from graphsurgeon._train.rewrite.split import BackEngine, FrontEngine, SplitExamples
from graphsurgeon._train.share.share import ShareEngine

for _each in (
    *(Rewritten, Partial, blank_like, drop_repeats, forgive_repeats),
    *(CheckpointEngine, CompileEngine, OptimizeEngine, PartialEngine, RewriteEngine, ShareEngine),
    *(FrontEngine, BackEngine, SplitExamples, Attr, Box, Ref),
    *(Edit, InputOf, Op, Rule, Selector, Covered, Shown, check_removable, first_input),
    *(Followed, FunctionLayer, Removed, Skipped, Closure, drop_key, make_function),
    *(EditedForward, Tally, WatchedChildren, Vacancy, fill_own_slots, Saver, open_keys),
):
    _each.__module__ = __name__
