"""Read any Arrow stream, or a pandas frame, as a source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from .._arrow.lists import child
from .._arrow.vectors import from_objects, holds_ml_vectors
from .._base.errors import ConversionError
from .._convert.spec import Entry, Image, Spec, entries_of, source_columns
from .route import BatchStream, Task
from .source import ArrowStream, Batches, Explanation, Paths

if TYPE_CHECKING:
    import pandas as pd


class ArrowSource:
    """A `Source` that reads an Arrow stream once, in this process. It is also its own `Batches`."""

    def __init__(self, stream: ArrowStream) -> None:
        self._reader = _reader_of(stream)
        self._paths: Paths = ()
        self.schema: pa.Schema = self._reader.schema

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        self._paths = paths
        return self

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        return [task(self.read(paths), None)]

    def explain(self, paths: Paths) -> Explanation:
        return Explanation("arrow", "The source is an Arrow stream already, and Spark has no part in it.")

    def __iter__(self) -> BatchStream:
        for batch in self._reader:
            arrays = []
            for first, *fields in self._paths:
                arrays.append(batch.column(first))
                for index in fields:
                    arrays[-1] = child(arrays[-1], index)
            yield pa.record_batch(arrays, names=[""] * len(arrays))

    def cancel(self) -> None:
        """Do nothing, because an Arrow stream does no work in the background."""


def _reader_of(stream: ArrowStream) -> pa.RecordBatchReader:
    if isinstance(stream, pa.RecordBatchReader):
        return stream
    try:
        if hasattr(pa.RecordBatchReader, "from_stream"):
            return pa.RecordBatchReader.from_stream(stream)
        return pa.RecordBatchReader._import_from_c_capsule(stream.__arrow_c_stream__())  # pyarrow 14
    except pa.ArrowInvalid as error:
        if "format string" not in str(error):
            raise
        raise ConversionError(
            f"pyarrow {pa.__version__} doesn't know a type in this source ({error}).\n"
            "Upgrade pyarrow, or convert the source to a pyarrow table first, as Polars' to_arrow does."
        ) from None


def from_pandas(frame: pd.DataFrame, spec: Spec) -> pa.Table:
    """Convert a pandas frame to Arrow without its index. Columns that the spec doesn't use become all null."""
    names = [str(name) for name in frame.columns]
    used = set(names) if spec is None else _columns_named_in(spec)
    arrays = []
    for index, name in enumerate(names):
        is_used = name in used or any(other.startswith(name + ".") for other in used)
        arrays.append(_from_series(frame.iloc[:, index], name) if is_used else pa.nulls(len(frame)))
    return pa.Table.from_arrays(arrays, names=names)


def _columns_named_in(spec: Mapping[str, Entry] | Sequence[str]) -> set[str]:
    entries = entries_of(spec)
    named = {column for name, entry in entries for column in source_columns(name, entry)}
    return named | {"content" for _, entry in entries if isinstance(entry, Image) and entry.column is None}


def _from_series(series: pd.Series, name: str) -> pa.Array:
    try:
        if series.dtype == object and holds_ml_vectors(series):
            return from_objects(series)
        # A NumPy float column can't hold nulls, so its NaN stays NaN, as from any other source.
        return pa.array(series, from_pandas=series.dtype.kind != "f" or not isinstance(series.dtype, np.dtype))
    except (pa.ArrowException, OverflowError) as error:
        raise ConversionError(
            f"column {name!r} has no single Arrow type: {error}.\nCast it in pandas, or leave it out of the spec."
        ) from None
