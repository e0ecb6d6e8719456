"""The one form in which reruns, rewrites, shared rows, budgets and surgery say what they saved."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsurgeon._base.tables import Table, Tabular, percent, scaled

MAX_ROWS = 12


class Total(NamedTuple):
    """An amount without the library, and with it."""

    name: str
    before: float
    after: float
    unit: str = ""

    def cells(self) -> list[str]:
        amounts = [scaled(amount, self.unit) for amount in (self.before, self.after)]
        return [self.name, *amounts, percent(1 - self.after / self.before)]


class Report(Tabular):
    """What was saved, and why not more. Each kind prints its totals before and after, then notes and details.

    Attributes:
        fallback: Why your code ran in full instead, or None.
    """

    fallback: str | None = None

    def _title(self) -> str:
        raise NotImplementedError

    def _totals(self) -> list[Total]:
        """One that is zero before is left out."""
        raise NotImplementedError

    def _notes(self) -> list[str]:
        return []

    def _details(self) -> list[Table]:
        """One without rows is left out."""
        return []

    def _tables(self) -> list[Table]:
        rows = [total.cells() for total in self._totals() if total.before]
        notes = [f"Fallback: {self.fallback}"] * (self.fallback is not None) + self._notes()
        first = Table(self._title(), ("", ">Before", ">After", ">Saved") if rows else (), rows, "\n".join(notes))
        return [first, *(table for table in self._details() if table.rows)]


def first_rows(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], attribute: str) -> Table:
    """A table of details, which points to the report's `attribute` for those that do not fit."""
    more = f"{len(rows) - MAX_ROWS} more are in `.{attribute}`." if len(rows) > MAX_ROWS else ""
    return Table(title, headings, rows[:MAX_ROWS], more)
