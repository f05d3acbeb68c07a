"""Convert local rows, in any form that `predict` takes, to a pyarrow table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.errors import ConversionError, FeatureError, suggestion
from tensorspan.bridge.internal import column_batches

from .._base.errors import JobError
from .arguments import check_rows


def names_of(source: Any) -> list[str]:
    if isinstance(source, list | tuple):
        return list(source[0]) if source else []
    if isinstance(source, Mapping):
        return list(source)
    if isinstance(source, pa.Table | pa.RecordBatch):
        return list(source.schema.names)
    return list(map(str, source.columns))


def as_table(source: Any, role: str) -> pa.Table:
    if is_arrow_stream(source):
        return pa.table(source)
    return select_columns(source, names_of(source), role)


def select_columns(source: Any, names: Sequence[str], role: str) -> pa.Table:
    """Return the columns `names` as a pyarrow table. `role` names the argument in a `JobError`."""
    check_rows(role, source)
    if is_arrow_stream(source):
        source = pa.table(source)
    if not names:
        raise JobError(f"{role} has no columns. Give some.")
    for name in names:
        if name not in names_of(source):
            raise JobError(f"{role} has no column {name!r}. {suggestion(name, names_of(source))}")
        if names_of(source).count(name) > 1:
            raise JobError(f"{role} has several columns called {name!r}. Rename all but one.")
    if isinstance(source, pa.Table):
        return source.select(names)
    try:
        batches = list(column_batches(source, names, _lists_of_one_record(source, names)))
    except (ConversionError, FeatureError) as error:
        raise JobError(f"{role} can't be read: {error}") from None
    if len(batches) > 1:  # The first batch is an empty one, which only gives the types.
        del batches[0]
    return pa.concat_tables(pa.table(arrays, names=names) for arrays in batches)


def is_arrow_stream(source: Any) -> bool:
    return not isinstance(source, list | tuple | Mapping) and not hasattr(source, "iloc")


def _lists_of_one_record(source: Any, names: Sequence[str]) -> set[str]:
    """Return the keys that hold a list, if `source` is one record. A dict is one if any of its values is a scalar."""
    if not isinstance(source, Mapping):
        return set()
    lists = {name for name in names if not np.isscalar(source[name])}
    return lists if len(lists) < len(names) else set()
