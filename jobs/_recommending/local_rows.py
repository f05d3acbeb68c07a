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
    is_stream = not isinstance(source, list | tuple | Mapping) and not hasattr(source, "iloc")
    return pa.table(source) if is_stream else select_columns(source, names_of(source), role)


def select_columns(source: Any, names: Sequence[str], role: str) -> pa.Table:
    """Return the columns `names` as a pyarrow table. `role` names the argument in a `JobError`."""
    check_rows(role, source)
    if not isinstance(source, list | tuple | Mapping) and not hasattr(source, "iloc"):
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
    is_list = {name for name in names if isinstance(source, Mapping) and not np.isscalar(source[name])}
    try:
        batches = list(column_batches(source, names, is_list if len(is_list) < len(names) else set()))
    except (ConversionError, FeatureError) as error:
        raise JobError(f"{role} can't be read: {error}") from None
    return pa.concat_tables(pa.table(arrays, names=names) for arrays in batches[len(batches) > 1 :])
