"""Which units go: a share of each layer or of the model, or as few as meet a budget."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from graphsurgeon._base.errors import GraphSurgeonError, require_count
from graphsurgeon._edit.pruning.coupling import Axis
from graphsurgeon._edit.pruning.importance import Criterion, Scores, scores_of
from graphsurgeon._edit.pruning.pruning import Pruning
from graphsurgeon._edit.pruning.ties import Group, groups_of
from graphsurgeon._edit.surgery.surgery_report import ModelMeasure
from graphsurgeon._graphs.elements.relations import Mask
from graphsurgeon._graphs.tape.grammar import Site


@dataclass
class Quota:
    """The options of `prune` that say how much goes, and where."""

    across: Literal["layer", "model"]
    flops: float | None
    weights: float | None
    multiple_of: int

    def __post_init__(self) -> None:
        require_count(multiple_of=self.multiple_of)
        if self.across not in ("layer", "model"):
            raise GraphSurgeonError(f'`across` is {self.across!r}. Give "layer" or "model".')
        for name, budget in self.budgets.items():
            if isinstance(budget, bool) or not isinstance(budget, (int, float)) or not budget > 0:
                raise GraphSurgeonError(f"`{name}` is {budget!r}. Give the share that may stay, as 0.5, or a count.")

    @property
    def budgets(self) -> dict[str, float]:
        return {name: each for name, each in (("weights", self.weights), ("flops", self.flops)) if each is not None}


class _Ladder:
    """A group's units from the least important, and the numbers of them that may go."""

    def __init__(self, group: Group, scores: Scores, multiple: int, is_relative: bool) -> None:
        scores = scores / group.widths
        self.group, self.order = group, np.argsort(scores, kind="stable")
        self.scores = scores[self.order] / ((scores.mean() or 1) if is_relative else 1)
        self.lost = np.concatenate([[0], group.widths[self.order].cumsum()])  # Channels, by the number of units.
        self.size = int(self.lost[-1])
        self.rungs = [n for n in range(len(scores)) if group.share and (self.size - self.lost[n]) % multiple == 0] or [
            0
        ]
        self.nearest = min(reversed(self.rungs), key=lambda n: abs(self.lost[n] - group.share * self.size))

    def chosen(self, count: int) -> tuple[Axis, Mask]:
        return self.group.axis, np.isin(self.group.labels[self.group.axis], self.order[:count])


class _Move(NamedTuple):
    """One more rung of a ladder."""

    cost: float
    ladder: _Ladder
    units: int
    channels: int


def prunable(pruning: Pruning, shares: Mapping[Site, float], exact: bool) -> tuple[list[Group], dict[str, str]]:
    """The groups at these sites, and the reason for each layer that a site with several matches has to leave."""
    axes = [pruning.axes(site) for site in shares]
    named = [(*each, share, i) for i, share in enumerate(shares.values()) for each in axes[i]]
    named.sort(key=lambda each: pruning.order(each[1]))  # A layer comes before a concatenation that it is part of.
    is_wide = [len(dict(each)) > 1 for each in axes]
    groups = groups_of(named, lambda axis, mask: pruning.probe(axis, mask, exact))
    left = {group.label: group.obstacle for group in groups if group.obstacle and is_wide[group.site]}
    groups = [group for group in groups if not (group.obstacle and is_wide[group.site])]
    if not groups:
        label, reason = next(iter(left.items()))
        raise GraphSurgeonError(f"Cannot prune `{label}`, or the other layers named: {reason}. Name other layers.")
    return groups, left


def choose(
    pruning: Pruning, groups: list[Group], criterion: Criterion, goal: Quota, before: ModelMeasure
) -> list[tuple[Axis, Mask]]:
    is_relative = criterion.importance in ("magnitude", "activation")  # Their scales differ from layer to layer.
    scores = scores_of(pruning, groups, criterion)
    ladders = [_Ladder(group, scores[group], goal.multiple_of, is_relative) for group in groups]
    if goal.budgets:
        return _within_budget(pruning, ladders, goal, before)
    if goal.across == "layer":
        found = [ladder.chosen(ladder.nearest) for ladder in ladders]
    else:
        found = []
        for site in {group.site for group in groups}:
            rivals = [ladder for ladder in ladders if ladder.group.site == site]
            moves = _moves(rivals, goal, is_capped=False)
            wanted = sum(each.group.share * each.size - each.lost[each.rungs[0]] for each in rivals)
            count = np.abs(np.cumsum([0, *(move.channels for move in moves)]) - wanted).argmin()
            found += _after(rivals, moves[:count])
    if not any(mask.any() for _, mask in found) and (group := next((g for g in groups if g.share), None)):
        raise GraphSurgeonError(
            f"A share of {group.share} rounds to nothing: `{group.label}` has {group.widths.sum()} channels, which go "
            f"{group.widths[0]} at a time, and a multiple of {goal.multiple_of} has to stay. Give a larger share."
        )
    return found


def _moves(ladders: list[_Ladder], goal: Quota, is_capped: bool) -> list[_Move]:
    moves = []
    for ladder in ladders:
        rungs = [count for count in ladder.rungs if count <= ladder.nearest or not is_capped]
        for last, count in itertools.pairwise(rungs):
            if goal.across == "model":
                cost = ladder.scores[last:count].mean()
            else:
                cost = ladder.lost[count] / (ladder.size * ladder.group.share)
            moves.append(_Move(float(cost), ladder, count, int(ladder.lost[count] - ladder.lost[last])))
    return sorted(moves, key=lambda move: move.cost)


def _after(ladders: list[_Ladder], moves: list[_Move]) -> list[tuple[Axis, Mask]]:
    counts = {ladder: ladder.rungs[0] for ladder in ladders}
    for move in moves:
        counts[move.ladder] = max(counts[move.ladder], move.units)
    return [ladder.chosen(count) for ladder, count in counts.items()]


def _within_budget(
    pruning: Pruning, ladders: list[_Ladder], goal: Quota, before: ModelMeasure
) -> list[tuple[Axis, Mask]]:
    moves, totals = _moves(ladders, goal, is_capped=True), {"weights": before.weights, "flops": before.flops}
    limits = {name: each * totals[name].total() if each <= 1 else each for name, each in goal.budgets.items()}

    def excess(count: int) -> dict[str, int]:
        saved = pruning.savings(_after(ladders, moves[:count]))
        return {name: n for name, limit in limits.items() if (n := totals[name].total() - saved[name]) > limit}

    for name, least in excess(len(moves)).items():
        raise GraphSurgeonError(
            f"Cannot meet `{name}={goal.budgets[name]}`: with the whole share gone from `{ladders[0].group.label}` and "
            f"each other layer named, {least:,} of {totals[name].total():,} stay. Give larger shares, or more layers."
        )
    count = bisect.bisect_left(range(len(moves)), True, key=lambda count: not excess(count))
    taken = moves[:count]
    if goal.across == "layer":  # Layers that had one size end with one size, which a config can state.
        steps = {(move.ladder.size, move.cost) for move in taken}
        taken = [move for move in moves if (move.ladder.size, move.cost) in steps]
    return _after(ladders, taken)
