"""What `assume_equal` claims about a call, and the check of each claim."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base.compare import difference, differs
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._tape.grammar import short
from graphsurgeon._tape.sites import Sites, Target


@dataclass(frozen=True)
class Check:
    """Raises unless two tensors are equal up to rounding."""

    failure: str
    rtol: float | None
    atol: float | None
    precision: torch.dtype | None

    def __call__(self, new: Tensor, old: Tensor) -> None:
        if (problem := difference(new, old, self.rtol, self.atol, self.precision)) is not None:
            raise GraphSurgeonError(
                f"{self.failure}: {problem}. Take it out of `assume_equal=`, or widen `rtol=` and `atol=` if it is "
                "only rounding."
            )

    def flag(self, new: Tensor, old: Tensor) -> Tensor:
        """Whether it would raise. Making this does not wait for the device."""
        return differs(new, old, self.rtol, self.atol, self.precision)


class Claim(NamedTuple):
    """At `target`, `slot` has the value that `first` had at `first_target`."""

    slot: int
    target: Target
    first: int
    first_target: Target
    check: Check


def claims_of(
    sites: Sites, assumed: Sequence[Any], rtol: float | None = None, atol: float | None = None
) -> list[Claim]:
    found = []
    for site in assumed:
        first, *others = sites.all(site)
        if not others or any(len(other.slots) != len(first.slots) for other in others):
            raise GraphSurgeonError(
                f"`assume_equal` needs a site that occurs several times with one structure, and `{short(site)}` does "
                "not. To equate different sites, put them in a list of their own: `assume_equal=[[a, b]]`."
            )
        for other in others:
            failure = f"`{other.label}` ({other.node.source}) is not equal to `{first.label}`"
            check = Check(failure, rtol, atol, sites.tape.precision)
            found += [Claim(s, other, f, first, check) for s, f in zip(other.slots, first.slots, strict=True)]
    return found


def site_list(assume_equal: Any) -> list[Any]:
    return list(assume_equal) if isinstance(assume_equal, (list, tuple, set)) else [assume_equal]
