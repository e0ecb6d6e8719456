"""`share`: compute each distinct row of a batch once."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError, require_callable
from graphsurgeon._base.tracing import local, make_ordinary
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.names import parameter_names
from graphsurgeon._train.rewrite.runtime.engine import Engine
from graphsurgeon._train.rewrite.runtime.forwards import signature_of
from graphsurgeon._train.rewrite.runtime.module import Rewritten
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.call import SharedCall
from graphsurgeon._train.share.custom_calls import during
from graphsurgeon._train.share.partitions import Labels, downloaded
from graphsurgeon._train.share.seeds import Seeds
from graphsurgeon._train.share.share_report import End, ShareReport, report_of

_DECODING = "calls that add one token to each sequence run as they are; the figures are those of the call before"
_PLAIN_DATA = (Tensor, bool, int, float, str, type(None), list, tuple, dict)


def share(fn: Callable[..., Tree], *, padding_mask: str | None = None) -> Rewritten:
    """A module that computes what `fn` does, but each distinct row of a batch only once, in forward and backward.

    Prompts with several answers, preference pairs and duplicate samples all repeat rows. It finds them by itself, at
    each call. Results and gradients are eager's up to rounding. It shares `fn`'s parameters.

    Args:
        fn: A module, or any callable.
        padding_mask: The name of the argument that is zero where the first argument is padding, such as
            "attention_mask". Those positions are not computed, and their outputs are zero.

    Example:
        >>> shared = gs.share(torch.nn.Linear(2, 1))
        >>> shared(torch.ones(6, 2)).sum().backward()
        >>> shared.gs_report.plain_rows, shared.gs_report.rows
        (6, 1)
    """
    require_callable("gs.share", fn)
    if padding_mask is not None:
        _check_name(fn, padding_mask)
    return Rewritten.like_original(ShareEngine(fn, padding_mask))


def _check_name(fn: Callable[..., Tree], name: object) -> None:
    if not isinstance(name, str):
        raise GraphSurgeonError(
            f'`padding_mask` is a {type(name).__name__}. Give the name of the argument, such as "attention_mask".'
        )
    parameters = signature.parameters if (signature := signature_of(fn)) else {}
    named = [key for key, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if named and name not in named and (len(named) == len(parameters) or any(["mask" in key for key in named])):
        raise GraphSurgeonError(f"`padding_mask` is {name!r}, which is no argument. Choose from: {', '.join(named)}.")


class ShareEngine(Engine):
    """It runs the user's code at every call, and keeps nothing of one call's batch for the next."""

    name = "gs.share"
    stored = ("_padding_mask",)
    serves_methods = True

    def __init__(self, fn: Callable[..., Tree], padding_mask: str | None) -> None:
        super().__init__(fn)
        self._padding_mask = padding_mask

    def _start(self) -> None:
        super()._start()
        self.report = ShareReport()
        self._plans: dict[Hashable, End] = {}  # The kinds of call that turned out to read their padding, and where.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if local.recorder is not None or local.sharing is not None or torch.jit.is_tracing():
            return self.fn(*args, **kwargs)
        if _is_decoding((*args, *kwargs.values())):
            if _DECODING not in self.report.refused:
                notes = [*self.report.refused, _DECODING]
                self.report = dataclasses.replace(self.report, served_by="original", refused=notes)
            return self.fn(*args, **kwargs)
        if _torch.in_func_transform() or _torch.in_forward_ad():
            return self._fall_back("it runs under `torch.func` or forward-mode AD", args, kwargs)
        if any([mode in local.editors for mode in _torch.mode_stacks()[0]]):
            return self._fall_back("an edit of ops is around it; write gs.share(gs.rewrite(...))", args, kwargs)
        make_ordinary(())
        batch = Batch()
        notes = []
        kind = len(args), frozenset(kwargs), getattr(self.fn, "training", None)
        padded = self._padded(dict(zip(parameter_names(self.fn), args, strict=False)) | kwargs, args, notes)
        if padded is not None and kind in self._plans:
            end, padded = self._plans[kind], None
            notes.append(f"padding is computed, since `{end.op}` ({end.source}) reads it")
        call = SharedCall(batch, Seeds(batch, tree.flatten((args, kwargs))[1], padded))
        try:
            return during(call, self.fn, args, kwargs)
        finally:
            batch.tally.is_open = False
            if (read := batch.tally.read_padding) is not None:
                self._plans[kind] = read
                notes.append(f"padding was computed after all, since `{read.op}` ({read.source}) reads it")
            self.report = report_of(batch.tally, notes)

    def _note_fallback(self, reason: str) -> None:
        super()._note_fallback(reason)
        self.report = ShareReport(fallback=reason)

    def _padded(
        self, given: Mapping[str, Any], args: tuple[Any, ...], notes: list[str]
    ) -> tuple[Tensor, Labels] | None:
        """The first argument, and which of its positions are real."""
        name = self._padding_mask
        if name is None:
            return None
        first = next((key for key in (*parameter_names(self.fn), *given) if key != name), "")
        mask, data = given.get(name), given.get(first) if first in given or not args else args[0]
        if mask is None or not isinstance(data, Tensor):
            notes.append(f"no padding is skipped, since the call has no `{name if mask is None else first}`")
            return None
        if twins := [key for key, each in given.items() if each is data and key not in (first, "labels")]:
            notes.append(f"no padding is skipped, since the same tensor is also `{twins[0]}`")
            return None
        if not isinstance(mask, Tensor):
            raise GraphSurgeonError(f"The padding mask `{name}` is a {type(mask).__name__}. Pass a tensor.")
        if mask.ndim == 2 <= data.ndim and len(mask) == len(data) and mask.shape[1] > data.shape[1]:
            mask = mask[:, mask.shape[1] - data.shape[1] :]  # The rest is for the tokens in a cache.
        if not mask.ndim or mask.shape != data.shape[: mask.ndim]:
            raise GraphSurgeonError(
                f"The padding mask `{name}` has the shape {list(mask.shape)}, and `{first}` has {list(data.shape)}. It "
                "needs one entry for each position. Without `padding_mask`, gs.share takes masks of any shape."
            )
        real = downloaded(mask != 0)
        return None if real.all() else (data, real)


def _is_decoding(values: tuple[Any, ...]) -> bool:
    """One id for each sequence, beside a cache. Its rows differ by what the cache holds."""
    if all([isinstance(value, _PLAIN_DATA) for value in values]):
        return False
    return any([isinstance(t, Tensor) and t.ndim == 2 and t.shape[1] == 1 and t.dtype == torch.long for t in values])
