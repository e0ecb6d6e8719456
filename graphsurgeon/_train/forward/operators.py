"""Differential operators with constant coefficients, and the few of them that have to be carried."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

Partial = tuple[int, ...]  # Sorted directions, so that u_xy and u_yx are one.
Operator = Mapping[Partial, Fraction]
Key = int  # An operator that is carried, by its place in `Basis.operators`.

_ONE = Fraction(1)


def composed(first: Operator, second: Operator) -> Operator:
    found: dict[Partial, Fraction] = defaultdict(Fraction)
    for (a, p), (b, q) in itertools.product(first.items(), second.items()):
        found[tuple(sorted(a + b))] += p * q
    return found


class Basis:
    """Writes any operator as a sum of those that are carried. A Laplacian can be one of them."""

    def __init__(self, single: Iterable[Partial] = (), by_order: bool = False) -> None:
        """`single` are carried on their own anyway. With `by_order`, no sum mixes orders."""
        self.single, self.by_order = frozenset(single), by_order
        self.operators: list[Operator] = []
        self._keys: dict[tuple[tuple[Partial, Fraction], ...], Key] = {}
        self._pairs: dict[Key, list[tuple[float, Key, Key]]] = {}

    def order(self, key: Key) -> int:
        return max(map(len, self.operators[key]))

    def split(self, operator: Operator) -> list[tuple[float, Key]]:
        groups: dict[Partial | int, list[tuple[Partial, Fraction]]] = defaultdict(list)
        for partial, factor in sorted(operator.items()):
            if factor:
                groups[partial if partial in self.single else len(partial) * self.by_order].append((partial, factor))
        return [self._scaled(terms) for terms in groups.values()]

    def _scaled(self, terms: list[tuple[Partial, Fraction]]) -> tuple[float, Key]:
        lead = max([factor for _, factor in terms], key=abs)
        unit = tuple([(partial, factor / lead) for partial, factor in terms])
        key = self._keys.setdefault(unit, len(self._keys))
        if key == len(self.operators):
            self.operators.append(dict(unit))
        return float(lead), key

    def pairs(self, key: Key) -> list[tuple[float, Key, Key]]:
        """Leibniz's rule: P(fg) is P(f) g + f P(g), and then c A(f) B(g) for each (c, A, B) of these."""
        if key not in self._pairs:
            # The part of lower order is a single partial, and all that goes with it is summed.
            others: dict[tuple[Partial, bool], dict[Partial, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
            for partial, factor in self.operators[key].items():
                for (a, b), times in _cuts(partial).items():
                    is_left = len(a) <= len(b)
                    others[a if is_left else b, is_left][b if is_left else a] += factor * times
            found = self._pairs[key] = []
            for (partial, is_left), other in others.items():
                _, low = self._scaled([(partial, _ONE)])
                found += [(c, low, high) if is_left else (c, high, low) for c, high in self.split(other)]
        return self._pairs[key]

    def closed(self, wanted: Sequence[Operator], limit: int) -> bool:
        """Adds all that is needed to carry `wanted` through a product. False once that is more than `limit`."""
        for operator in wanted:
            self.split(operator)
        key = 0
        while key < len(self.operators) <= limit:
            self.pairs(key)
            key += 1
        return len(self.operators) <= limit


def _cuts(partial: Partial) -> Counter[tuple[Partial, Partial]]:
    """The ways to deal its directions to two factors, so that each gets some."""
    found = Counter[tuple[Partial, Partial]]({((), ()): 1})
    for direction in partial:
        earlier, found = found, Counter()
        for (a, b), times in earlier.items():
            found[(*a, direction), b] += times
            found[a, (*b, direction)] += times
    return Counter({cut: times for cut, times in found.items() if all(cut)})


def smallest_basis(wanted: Sequence[Operator], limit: int) -> Basis | None:
    """The way to carry `wanted` with the fewest operators, unless that takes more than `limit`."""
    every = {partial for operator in wanted for partial in operator}
    found = [_settled(basis, wanted, limit) for basis in (Basis(every), Basis(by_order=True), Basis())]
    return min(filter(None, found), key=lambda basis: len(basis.operators), default=None)


def _settled(basis: Basis, wanted: Sequence[Operator], limit: int) -> Basis | None:
    """Takes out of the sums each partial that turns out to be carried on its own."""
    while basis.closed(wanted, 4 * limit):
        single = {partial for operator in basis.operators if len(operator) == 1 for partial in operator}
        if single <= basis.single:
            return basis if len(basis.operators) <= limit else None
        basis = Basis(single | basis.single, basis.by_order)
    return None
