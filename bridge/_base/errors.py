"""The bridge's errors, and the wording they share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NamedTuple, SupportsInt


class ConversionError(ValueError):
    """A schema or a value has no exact tensor form. The message names the column, the row and the fix."""


class DatasetError(OSError):
    """A stored dataset can't be written or read. The message names the file."""


class DamagedError(DatasetError):
    """A stored file is missing, or isn't what was written. `problem` is the message without its advice."""

    problem = ""

    @classmethod
    def of(cls, problem: str, advice: str) -> DamagedError:
        error = cls(f"{problem}. {advice}")
        error.problem = problem
        return error


class FeatureError(ValueError):
    """A feature's definition, or the data given to it, is unusable. The message names it and the fix."""


class PaddingWarning(UserWarning):
    """A few long rows make all others much larger."""


class Declined(Exception):
    """A route out of Spark can't be sure of giving Spark's rows, and yields to the next. The message says why."""


class RowLocation(NamedTuple):
    """A row of the whole source or, on an executor, of one partition."""

    row: int
    partition: int | None = None

    def __str__(self) -> str:
        return f"row {self.row}" + ("" if self.partition is None else f" of partition {self.partition}")


class ElementError(Exception):
    """A bad item in a flat array, raised by code that knows neither the column nor the row."""

    def __init__(self, index: SupportsInt, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.index = int(index)
        self.problem = problem
        self.fix = fix

    def at(self, column: str, place: RowLocation) -> ConversionError:
        return ConversionError(f"column {column!r} {self.problem} at {place}.\n{self.fix}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name or, if none is near, the first few."""
    names = list(dict.fromkeys(known))
    folded = {candidate.casefold(): candidate for candidate in names}
    if near := difflib.get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[near[0]]!r}?"
    return f"Choose from: {', '.join(map(repr, names[:30]))}{', ...' if len(names) > 30 else '.'}"
