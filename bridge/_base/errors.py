"""The bridge's exceptions, and helpers for their messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NamedTuple, SupportsInt


class ConversionError(ValueError):
    """A schema or a value has no exact tensor form. The message names the column, the row and the fix."""


class DatasetError(OSError):
    """A stored dataset can't be written or read. The message names the file."""


class DamagedError(DatasetError):
    """A stored file is missing or differs from what was written. `problem` is the message without its advice."""

    problem = ""

    @classmethod
    def of(cls, problem: str, advice: str) -> DamagedError:
        error = cls(f"{problem}. {advice}")
        error.problem = problem
        return error


class FeatureError(ValueError):
    """A feature's definition, or the data given to it, is unusable. The message names it and the fix."""


class PaddingWarning(UserWarning):
    """A few long lists make the padded form of all other rows much larger."""


class Declined(Exception):
    """A route can't guarantee the rows that Spark would give, so the next route is tried. The message says why."""


class RowLocation(NamedTuple):
    """A row's number within the whole source or, on an executor, within one partition."""

    row: int
    partition: int | None = None

    def __str__(self) -> str:
        return f"row {self.row}" + ("" if self.partition is None else f" of partition {self.partition}")


class ElementError(Exception):
    """An element of a flat array is invalid. The code that raises this knows neither its column nor its row."""

    def __init__(self, index: SupportsInt, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.index = int(index)
        self.problem = problem
        self.fix = fix

    def at(self, column: str, location: RowLocation) -> ConversionError:
        """Return the error to show to the user, which names the column and the row."""
        return ConversionError(f"column {column!r} {self.problem} at {location}.\n{self.fix}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name or, if none is close, lists the first 30."""
    names = list(dict.fromkeys(known))
    folded = {candidate.casefold(): candidate for candidate in names}
    if near := difflib.get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[near[0]]!r}?"
    return f"Choose from: {', '.join(map(repr, names[:30]))}{', ...' if len(names) > 30 else '.'}"
