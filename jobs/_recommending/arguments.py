"""Refuse arguments of `recommend` that have the wrong form."""

from __future__ import annotations

import os
from collections.abc import Mapping

import pyarrow as pa

from tensorspan.bridge._arrow.schema import is_list
from tensorspan.bridge._base.spark import is_dataframe

from .._base.errors import JobError

CONTENTS = {
    "users": "a row for each user",
    "items": "a row for each item",
    "exclude": "rows of a user's and an item's id",
}
FORMS = "a DataFrame, a pandas frame, an Arrow table, a dict of columns or a list of records"


def check_rows(role: str, source: object) -> None:
    """Raise `JobError` unless `source` is a table of a supported form. `role` is the argument's name."""
    description = _wrong_form(source)
    if description is not None:
        advice = f"Give {FORMS}."
        if isinstance(source, str | os.PathLike):
            advice = "Read a file with Spark or pandas first, or use the command `tensorspan recommend`."
        elif role == "exclude" and isinstance(source, bool):
            advice = "On events, `repeats` under [data] events says whether a user's earlier items are left out."
        raise JobError(
            f"{role} must be a table with {CONTENTS.get(role, 'named columns')}, not {description}. {advice}"
        )
    if is_dataframe(source) and source.isStreaming and role != "users":
        raise JobError(f"{role} is a stream, which has no end. Store its rows first.")


def check_single_ids(role: str, name: str, type: pa.DataType) -> None:
    if pa.types.is_nested(type):
        raise JobError(f"the column {name!r} of {role} must hold one id in each row, and is {type}. Explode it.")


def check_history(name: str, type: pa.DataType) -> None:
    if not pa.types.is_null(type) and (not is_list(type) or pa.types.is_nested(type.value_type)):
        raise JobError(
            f"the column {name!r} of users must hold a list of items in each row, and is {type}. Give it as in "
            f"{{{name!r}: [[41, 42], [7]]}}. A file with lists must be Parquet or JSON Lines."
        )


def _wrong_form(source: object) -> str | None:
    """Describe `source` for an error message if it is not a table, and otherwise return None."""
    if isinstance(source, list | tuple):
        wrong_rows = (f"a list of {type(row).__name__}" for row in source if not isinstance(row, Mapping))
        return next(wrong_rows, None)
    if isinstance(source, Mapping):
        wrong_keys = (f"a dict with the key {key!r}" for key in source if not isinstance(key, str))
        return next(wrong_keys, None)
    if source is None or isinstance(source, str | int | float):
        return f"{source!r:.80}"
    is_pandas = hasattr(source, "iloc")
    is_column = isinstance(source, pa.ChunkedArray) or (is_pandas and not hasattr(source, "columns"))
    is_table = is_dataframe(source) or is_pandas or hasattr(source, "__arrow_c_stream__")
    if is_table and not is_column:
        return None
    return f"an object of the type {type(source).__name__}"
