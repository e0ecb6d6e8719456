"""Ranking whole blocks, and removing the least important."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.edits import remove, replace
from graphsurgeon._edit.edits.layers import Skipped, first_input
from graphsurgeon._edit.edits.rules import vocabulary_of
from graphsurgeon._edit.edits.undo import undone_on_error
from graphsurgeon._edit.pruning.channels import is_share
from graphsurgeon._edit.pruning.importance import Criterion, gradients, wide
from graphsurgeon._edit.surgery.apply import apply
from graphsurgeon._edit.surgery.evidence import agree
from graphsurgeon._edit.surgery.rehearsal import ModelCall, first_path
from graphsurgeon._edit.surgery.surgery_report import measure, report
from graphsurgeon._graphs.tape.grammar import Site, select_modules, short
from graphsurgeon._graphs.tape.names import names_in


def blocks_at(model: nn.Module, site: Site) -> dict[str, nn.Module]:
    """The outermost matches, without those that are removed already."""
    names = names_in(model)
    found = [each.owner for each in select_modules(site, vocabulary_of(model, names))]
    inner = {part for block in found for part in block.modules() if part is not block}
    return {names.path(block): block for block in found if block not in inner and not isinstance(block, nn.Identity)}


def block_scores(blocks: dict[str, nn.Module], criterion: Criterion) -> dict[str, float]:
    kind = criterion.importance
    if isinstance(kind, Mapping):
        if missing := [path for path in blocks if path not in kind]:
            raise GraphSurgeonError(f"`importance` has no score for `{missing[0]}`. Give one number for each block.")
        scores = {path: float(kind[path]) for path in blocks}
    elif kind == "magnitude":
        sums = {path: [(wide(w).square().sum(), w.numel()) for w in each.parameters()] for path, each in blocks.items()}
        scores = {path: float(sum(s for s, _ in x) / max(1, sum(n for _, n in x))) ** 0.5 for path, x in sums.items()}
    else:
        scores = _on_batches(blocks, criterion)
    for path in (path for path, score in scores.items() if not abs(score) < torch.inf):
        raise GraphSurgeonError(f"The score of `{path}` is not finite. Check the batches, or give your own scores.")
    return scores


def _on_batches(blocks: dict[str, nn.Module], criterion: Criterion) -> dict[str, float]:
    """What a block adds to its input: its size beside that input, or its effect on the loss to first order."""
    paths, scores = {block: path for path, block in blocks.items()}, dict.fromkeys(blocks, 0.0)
    inputs: dict[nn.Module, Tensor] = {}
    found: list[tuple[str, Tensor]] = []  # Of one call. What a hook holds is put back after each.

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs[block] = wide(tree.flatten((args, kwargs))[1][0]).clone()

    def after(block: nn.Module, _: object, output: Any) -> Any:
        (template, (new, *rest)), old = tree.flatten(output), inputs.pop(block)
        if new.shape != old.shape:
            _refuse(paths[block], f"it turns the shape {tuple(old.shape)} into {tuple(new.shape)}")
        if criterion.importance == "activation":
            found.append((paths[block], (wide(new) - old).norm() / old.norm().clamp(min=1e-30)))
            return output
        found.append((paths[block], gate := old.new_zeros((), requires_grad=True)))
        return tree.build(template, [new + (gate * (wide(new) - old)).to(new.dtype), *rest])

    with ExitStack() as stack:
        for block in paths:
            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(after))
        for result in criterion.results():
            terms: Sequence[Tensor] = [term for _, term in found]
            terms = gradients(result, terms) if terms and criterion.importance == "taylor" else terms
            for (path, _), term in zip(found, terms, strict=True):
                scores[path] += abs(float(term))
            found.clear()
    return scores


def _refuse(path: str, reason: str) -> NoReturn:
    raise GraphSurgeonError(f"Cannot do without `{path}`: {reason}. Name only blocks whose input can pass through.")


def remove_blocks(shares: object, criterion: Criterion) -> None:
    if not isinstance(shares, Mapping) or not shares:
        raise GraphSurgeonError('`blocks` takes shares by site, as in blocks={"model.layers.*": 0.25}.')
    model, example = criterion.example.model, criterion.example.in_mode(False)
    found = {site: blocks_at(model, site) for site, share in shares.items() if is_share(site, share)}
    if len(found) < len(shares):
        raise GraphSurgeonError("`blocks` takes shares, such as 0.25. To name the blocks that go, use gs.remove.")
    before = measure(model, first_path("gs.prune", example).recording)
    scores, gone = block_scores({k: v for each in found.values() for k, v in each.items()}, criterion), []
    for site, blocks in found.items():
        if not (count := min(int(shares[site] * len(blocks) + 0.5), len(blocks) - 1)) > 0:
            raise GraphSurgeonError(
                f"A share of {shares[site]} of the {len(blocks)} blocks at `{short(site)}` rounds to nothing, and one "
                "has to stay. Give a larger share, or name more blocks."
            )
        gone += sorted(blocks, key=scores.__getitem__)[:count]
    gone = list(dict.fromkeys(gone))
    with undone_on_error(model.modules()):
        with _refusing(gone):
            stand_ins, expected = _passed_by(example, gone)
        apply(model, *(replace(path, stand_ins[path]) if path in stand_ins else remove(path) for path in gone))
        with _refusing(gone):
            recording = criterion.example.in_mode(False).recorded()
        for new, old in zip(measure(model, recording).outputs, expected, strict=False) if stand_ins else ():
            if not agree(new, old, None):
                _refuse("`, `".join(stand_ins), "later layers read more of a block's results than the first")
        report(model, before, recording, removed=gone)


@contextmanager
def _refusing(paths: list[str]) -> Iterator[None]:
    try:
        yield
    except GraphSurgeonError:
        raise
    except Exception as error:
        _refuse("`, `".join(paths), f"the example then fails with `{str(error).partition(chr(10))[0]}`")


def _passed_by(example: ModelCall, gone: list[str]) -> tuple[dict[str, Skipped], list[Tensor]]:
    """A stand-in for each block that gives a tuple, and the first output if the blocks run but give their inputs."""
    paths = {example.model.get_submodule(path): path for path in gone}
    inputs: dict[nn.Module, Any] = {}
    found: dict[str, Skipped] = {}

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs[block] = tree.map_tensors(Tensor.clone, first_input(*args, **kwargs))

    def after(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        old = inputs.pop(block)
        is_tuple = isinstance(old, Tensor) and isinstance(output, (tuple, list))
        new, *rest = output if is_tuple else [output]
        if isinstance(old, Tensor) and isinstance(new, Tensor) and new.shape != old.shape:
            _refuse(paths[block], f"it turns the shape {tuple(old.shape)} into {tuple(new.shape)}")
        if not is_tuple:
            return old
        given: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
        keys = {id(each): key for key, each in given if each is not None}
        found[paths[block]] = Skipped([keys.get(id(each)) for each in rest])
        return old, *rest

    with ExitStack() as stack:
        for block in paths:
            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(after, with_kwargs=True))
        with example.made() as output:
            return dict(found), tree.flatten(output)[1][:1]
