"""What `assume_equal` claims about a call, and the check of each claim."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.equality import difference, differs
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Sites, Target

Tolerance = tuple[float | None, float | None]


class FalseClaim(GraphSurgeonError):
    """Two values that `assume_equal` names are not equal."""


@dataclass(frozen=True)
class Check:
    """Raises unless two tensors are equal up to rounding."""

    failure: str
    rtol: float | None
    atol: float | None
    precision: torch.dtype | None

    def __call__(self, new: Tensor, old: Tensor) -> None:
        if (problem := difference(new, old, self.rtol, self.atol, self.precision)) is not None:
            raise FalseClaim(
                f"{self.failure}: {problem}. Take it out of `assume_equal=`, or widen `rtol=` and `atol=` if it is "
                "only rounding."
            )

    def flag(self, new: Tensor, old: Tensor) -> Tensor:
        """Whether it may raise. Making this does not wait for the device."""
        if new.shape != old.shape or not (_torch.is_dense(new) and _torch.is_dense(old)):
            return torch.ones((), dtype=torch.bool, device=new.device)
        return differs(new, old, self.rtol, self.atol, self.precision)


class Unverified:
    """The answer to some checks, which stays on the device until it is called for."""

    def __init__(self, checks: Sequence[Check], tensors: Sequence[Tensor]) -> None:
        """`tensors` has a new and an old one for each check. Nothing may write to them before the call."""
        self._claims = list(zip(checks, tensors[::2], tensors[1::2], strict=True))
        flags = [check.flag(new.detach(), old.detach()) for check, new, old in self._claims]
        self._flag = flags[0] if len(flags) == 1 else torch.stack([flag.to(flags[0].device) for flag in flags]).any()

    def __call__(self) -> None:
        claims, self._claims = self._claims, []
        if claims and bool(self._flag):
            for check, new, old in claims:
                check(new, old)


class Claim(NamedTuple):
    """At `target`, `slot` has the value that `first` had at `first_target`."""

    slot: int
    target: Target
    first: int
    first_target: Target
    check: Check


def claims_of(sites: Sites, assumed: Sequence[Site]) -> list[Claim]:
    """In a recording of the whole call. Each site occurs several times there."""
    return [claim for site in assumed for claim in claims_among(sites.all(site), (None, None), sites.tape.precision)]


def claims_among(targets: Sequence[Target], tolerance: Tolerance, precision: torch.dtype | None) -> list[Claim]:
    """That the later ones equal the first."""
    found = []
    for first, other in itertools.product(targets[:1], targets[1:]):
        check = Check(f"`{other.label}` ({other.node.source}) is not equal to `{first.label}`", *tolerance, precision)
        found += [Claim(s, other, f, first, check) for s, f in zip(other.slots, first.slots, strict=True)]
    return found
