"""Tell a column that was added to later files from one that was renamed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from .._base.errors import JobError
from .table import ReadRequest


def check_same_columns(columns: Mapping[Path | str, Iterable[str]], request: ReadRequest) -> None:
    """Raise `JobError` if two files each have a column that the other lacks. Warn if one file only lacks some."""
    first_with: dict[frozenset[str], Path | str] = {}
    for file, names in columns.items():
        first_with.setdefault(frozenset(name.lower() for name in names if name not in request.options.drop), file)
    by_size = sorted(first_with, key=len)
    for fewer, more in itertools.pairwise(by_size):
        if not fewer <= more:
            raise JobError(
                f"{first_with[fewer]} and {first_with[more]} have different columns: only the first has "
                f"{sorted(fewer - more)[:10]}, and only the second {sorted(more - fewer)[:10]}. "
                "If one was renamed, give it one name in all files. Otherwise --drop them."
            )
    if len(by_size) > 1:
        lacking = sorted(by_size[-1] - by_size[0])
        request.console.warn(f"{first_with[by_size[0]]} lacks {lacking[:10]}, which its rows get as missing values.")
