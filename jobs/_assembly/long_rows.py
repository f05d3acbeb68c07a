"""Detect a row with a very long list. Batches are padded to a set's longest list, so it makes every step costly."""

from __future__ import annotations

from .._artifacts.prepared import Prepared
from .._base.console import Console
from .._base.errors import JobError

MAX_PADDED_LENGTH = 1 << 15  # Beyond this length a step takes several GB, so the warning becomes an error.


def check_long_rows(prepared: Prepared, console: Console) -> None:
    for name, dataset in prepared.sets.items():
        if (outlier := dataset._outlier()) is None:
            continue
        message = (
            f"row {outlier.row} of the {name} set has {outlier.length:,} values of the feature {outlier.column!r}, "
            "far more than the others, and every row is padded to that. Keep a row's first values, with a length "
            f"for that feature under [features], such as length = 100."
        )
        if outlier.length > MAX_PADDED_LENGTH:
            raise JobError(message)
        console.warn(message)
