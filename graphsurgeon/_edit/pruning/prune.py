"""`prune` and `rank`: remove channels or blocks, and see which matter."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError, require_call, warn_fallback
from graphsurgeon._edit.edits.undo import undone_on_error
from graphsurgeon._edit.pruning.channels import mask_at, positions_by_site
from graphsurgeon._edit.pruning.choosing import Quota, choose, prunable
from graphsurgeon._edit.pruning.importance import Criterion, Importance, Loss, scores_of
from graphsurgeon._edit.pruning.pruning import Pruning
from graphsurgeon._edit.pruning.ties import groups_of
from graphsurgeon._edit.pruning.whole_blocks import block_scores, blocks_at, remove_blocks
from graphsurgeon._edit.surgery.apply import Model, require_model
from graphsurgeon._edit.surgery.notes import note_example
from graphsurgeon._edit.surgery.rehearsal import ModelCall, operating
from graphsurgeon._edit.surgery.surgery_report import measure, report
from graphsurgeon._graphs.tape.grammar import Site


def prune(
    model: Model,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    channels: Mapping[Any, Any] | None = None,
    blocks: Mapping[Any, float] | None = None,
    importance: Importance = "magnitude",
    batches: Iterable[Any] | None = None,
    loss: Loss | None = None,
    across: Literal["layer", "model"] = "layer",
    flops: float | None = None,
    weights: float | None = None,
    multiple_of: int = 1,
    exact: bool = True,
) -> Model:
    """Remove some output channels of some layers, in place, with all that is coupled to them. Returns the model.

    The result equals the original with those channels cut off from their readers. That is checked in train and eval
    mode, with and without grad, and on random values for an example of zeros. If no such model exists, it raises and
    changes nothing. The state of existing optimizers is pruned too, and `model.gs_report` says what changed.

    Args:
        model: A module.
        args: An example: a tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        channels: For each layer, the channels or features to remove: a float for that share of the least important,
            or their positions, a slice or a Boolean mask.
        blocks: In place of `channels`: for a site that matches several blocks, the share of them to remove.
        importance: "magnitude", "activation", "taylor", or a dict with a score for each channel of some layers.
        batches: What "activation" and "taylor" run on, by default the example. Each is a tensor, a tuple of arguments
            or a dict of keyword arguments, or whatever `loss` takes.
        loss: Called as `loss(model, batch)`. By default "taylor" takes the model's output, or its `loss`.
        across: With "model", the layers that a site matches compete, and its share is of all their channels.
        flops: A budget: the share of the example's FLOPs that may stay, or above 1 their count. As few channels go as
            meet it, and each share in `channels` is the most that a layer may lose.
        weights: Likewise for the model's parameters.
        multiple_of: The channels that stay in a layer with a share are a multiple of this.
        exact: If False, go on with a warning where the result differs, as it does behind a layer norm.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> gs.prune(net, torch.ones(1, 2), channels={"0": 0.25})[2]
        Linear(in_features=6, out_features=1, bias=True)
    """
    example = _example("gs.prune", model, args, kwargs, channels, blocks)
    criterion, goal = Criterion(example, importance, batches, loss), Quota(across, flops, weights, multiple_of)
    given = positions_by_site(channels) if blocks is None else {}
    shares = {site: each for site, each in given.items() if isinstance(each, float)}
    if not shares and (goal.budgets or multiple_of > 1):
        raise GraphSurgeonError(
            '`flops`, `weights` and `multiple_of` need shares of channels, as in channels={"*.gate_proj": 0.5}.'
        )
    with operating("gs.prune", model):
        if blocks is not None:
            remove_blocks(blocks, criterion)
            return model
        pruning = Pruning(example)
        before, left = measure(model, pruning.recording), dict[str, str]()
        for site, each in given.items():
            if not isinstance(each, float):
                pruning.chosen += [(axis, mask_at(label, axis, each)) for label, axis in pruning.axes(site)]
        if shares:
            groups, left = prunable(pruning, shares, exact)
            pruning.chosen += choose(pruning, groups, criterion, goal, before)
        if left:
            lines = "\n".join(f"`{label}`: {reason}" for label, reason in left.items())
            warn_fallback(f"gs.prune leaves these layers, and those tied to them.\n{lines}")
        with undone_on_error(model.modules()):
            note_example(model, example.args, example.kwargs)
            recording = pruning.carry_out(exact)
            lost = {label: pruning.lost_at(axis) for site in given for label, axis in reversed(pruning.axes(site))}
            report(model, before, recording, channels=dict(reversed(lost.items())), left=left)
    return model


def rank(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    channels: Site | None = None,
    blocks: Site | None = None,
    importance: Importance = "magnitude",
    batches: Iterable[Any] | None = None,
    loss: Loss | None = None,
) -> dict[str, Tensor]:
    """The scores by which `gs.prune` chooses, for the layers at `channels` or the blocks at `blocks`.

    A layer gets a score for each channel. Channels that go together, as those of a head do, each get the whole's
    score. A block gets one number. The model is not changed, and the other arguments are those of `gs.prune`.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> gs.rank(net, torch.ones(1, 2), channels="0")["0"].shape
        torch.Size([8])
    """
    example = _example("gs.rank", model, args, kwargs, channels, blocks)
    criterion = Criterion(example, importance, batches, loss)
    with operating("gs.rank", model):
        if blocks is not None:
            return {path: torch.tensor(n) for path, n in block_scores(blocks_at(model, blocks), criterion).items()}
        assert channels is not None
        pruning = Pruning(example)
        axes = pruning.axes(channels)
        groups = groups_of([(*each, 0.0, 0) for each in axes], lambda axis, mask: pruning.probe(axis, mask, False))
        scores = scores_of(pruning, groups, criterion)
    found: dict[str, Tensor] = {}
    for label, axis in axes:
        parts = [np.append(scores[group], 0)[group.labels[axis]] for group in groups if axis in group.labels]
        found.setdefault(label, torch.from_numpy(np.sum(parts, 0)))
    return found


def _example(caller: str, model: nn.Module, args: Any, kwargs: Any, channels: object, blocks: object) -> ModelCall:
    require_model(caller, model)
    if (channels is None) == (blocks is None):
        raise GraphSurgeonError(f"{caller} takes either `channels` or `blocks`. For both, call it twice.")
    return ModelCall(model, *require_call(caller, model, args, kwargs), {})
