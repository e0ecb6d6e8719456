"""`rewrite`: a module that is another with edits."""

from collections.abc import Callable

from torch import fx, nn

from graphsurgeon._base.errors import GraphSurgeonError, require_callable
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.edits import Edit
from graphsurgeon._edit.edits.prepare import prepared
from graphsurgeon._edit.edits.rules import vocabulary_of
from graphsurgeon._graphs.tape.names import EDITS, names_in
from graphsurgeon._train.rewrite.edited import RewriteEngine
from graphsurgeon._train.rewrite.runtime.module import Rewritten


def rewrite(fn: Callable[..., Tree], *edits: Edit | Callable[[fx.GraphModule], fx.GraphModule]) -> Rewritten:
    """A module that is `fn` with `edits`. It shares `fn`'s parameters, and `fn` itself is unchanged.

    An edit comes from `gs.replace`, `gs.insert_after`, `gs.wrap`, `gs.remove` or `gs.extract`, or is an fx pass of
    your own. `extract` and passes apply after the others. New modules live under `gs_edits`.

    Example:
        >>> edited = gs.rewrite(lambda x: x.relu() + 1, gs.replace(gs.op("relu"), torch.abs))
        >>> edited(torch.tensor([-2.0]))
        tensor([3.])
    """
    require_callable("gs.rewrite", fn)
    names = names_in(fn)
    words = vocabulary_of(fn, names)
    for edit in edits:
        if not isinstance(edit, Edit) and (not callable(edit) or isinstance(edit, nn.Module)):
            raise GraphSurgeonError(f"A {type(edit).__name__} is no edit. Use gs.replace(site, new) or its kin.")
    local = [edit for edit in edits if isinstance(edit, Edit) and edit.kind != "extract"]
    found, new_modules = prepared(local, words), nn.Module()
    for number, (_, holder) in enumerate(found):
        new_modules.add_module(str(number), holder)
    new_modules.training = any(holder.training for _, holder in found)
    extracted = [site for edit in edits if isinstance(edit, Edit) and edit.kind == "extract" for site in edit.sites]
    passes = [edit for edit in edits if not isinstance(edit, Edit)]
    engine = RewriteEngine(fn, [rule for rules, _ in found for rule in rules], extracted, passes)
    rewritten = Rewritten.like_original(engine, edits=new_modules if local else None)
    if local:
        engine.show_in(rewritten.get_submodule(EDITS))
    return rewritten
