"""Whether following a call, or building a program, is worth another try. No clock decides that."""

from collections import Counter
from collections.abc import Hashable

from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.runtime.program import Program

_FREE_CALLS = 8  # That are followed although no program serves them.
_FREE_BUILDS = 16  # Later, new ops have to come back once.
_FREE_SHAPES, _QUICK = 3, 200  # Of the same ops, if they are fewer than `_QUICK`. More ops have one free shape.
_FRUITLESS = 64  # How often a shape has to come back if the same ops had nothing to save at another.
# Seconds for each op that is put off, and for each stretch, on the rough machine that savings are priced for.
# They are twice what is measured, since a priced saving can be that far off.
_AN_OP, _A_STRETCH = 6e-5, 2e-3
_ON_TRIAL = 32  # A program that saves less than following costs serves so many calls, for those who try it out small.


class Backoff:
    """The first few tries are free. After those, each try doubles the wait before the next."""

    def __init__(self) -> None:
        self.idle = 0  # The calls since a program served one.
        self.builds = 0
        self.sightings: Counter[Hashable] = Counter()  # Of the stretches that had no program.

    @property
    def rests(self) -> bool:
        """Whether the next call is not to be followed. Two in a row are, so that their ops can come back."""
        return self.idle >= _FREE_CALLS and (self.idle // 2 + 1).bit_count() > 1

    def may_build(self, stretch: Stretch, place: Hashable, kin: list[Program], is_general: bool = False) -> bool:
        """It counts a sighting of the program's `place`. `kin` has the programs for the same ops at other shapes."""
        self.sightings[stretch.at, place] += 1
        if kin and kin[-1].run is None:
            wait = _FRUITLESS
        elif is_general:  # No shape needs to come back for it to pay.
            wait = 1
        else:
            free = _FREE_SHAPES if len(stretch.ops) < _QUICK else 1
            wait = max(2 ** (len(kin) + 1 - free), 1 if self.builds < _FREE_BUILDS else 2)
        return self.sightings[stretch.at, place] >= wait

    @staticmethod
    def may_serve(program: Program, stretch: Stretch) -> bool:
        """It counts a call of the program."""
        program.calls += 1
        return program.calls <= _ON_TRIAL or program.saves_at(stretch.sizes) >= _A_STRETCH + _AN_OP * len(stretch.ops)
