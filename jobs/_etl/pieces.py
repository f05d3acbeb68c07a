"""Spill a table's rows to scratch files, called pieces, so that the input is computed only once.

Any task can read any piece. A piece holds each column dictionary-encoded: its distinct values, their 64-bit keys, and
each row's index into them.
"""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.categories import value_keys
from tensorspan.bridge._arrow.dictionary import DictionaryColumn, dictionary_encoded
from tensorspan.bridge._arrow.vector_rows import vector_keys
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.spark import is_this_machine
from tensorspan.bridge._base.storage import Folder, folder_at
from tensorspan.bridge._exchange.pipeline import LocalShufflePipeline, Report, ShufflePipeline, StepOutput
from tensorspan.bridge._exchange.spark_pipeline import pipeline_from_items

from .._io.scratch import scratch_name

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

T = TypeVar("T")
Result = TypeVar("Result")

PROBE = "probe"
# Up to this size, the driver processes the pieces sooner than Spark would have started its tasks.
LOCAL_BYTES = 32 << 20
MIN_BUCKETS = 256
BUCKET_BYTES = 4 << 20
CELL_BYTES = 8


class Piece(NamedTuple):
    """One scratch file of rows.

    `bytes` is the size of its rows, and `list_bytes` the size of the columns that may give several values for a row.
    `start` locates its first row in the input.
    """

    file: str
    rows: int
    bytes: int
    list_bytes: int
    start: RowLocation


@dataclass(frozen=True)
class SpilledTable:
    """The pieces of one table, which hold the columns `names`. Those in `vectors` are keyed by `vector_keys`."""

    folder: Folder
    names: tuple[str, ...]
    vectors: frozenset[str]
    pieces: tuple[Piece, ...] = ()

    def write(self, arrays: Sequence[pa.Array]) -> tuple[str, dict[str, DictionaryColumn]]:
        """Write the arrays as a new piece. Return its file's name, and its dictionary-encoded columns."""
        columns = [dictionary_encoded(array) for array in arrays]
        stored = {}
        for index, column in enumerate(columns):
            stored[f"values{index}"] = column.values
            stored[f"keys{index}"] = (vector_keys if self.names[index] in self.vectors else value_keys)(column.values)
            if column.codes is not None:
                stored[f"codes{index}"] = pa.array(column.codes.astype(np.min_scalar_type(len(column.values))))
        batch = pa.RecordBatch.from_pydict({name: _as_one_cell(array) for name, array in stored.items()})
        file = f"{uuid.uuid4().hex}.arrow"
        with self.folder.create(file) as sink, pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return file, dict(zip(self.names, columns, strict=True))

    def read(self, piece: Piece) -> dict[str, DictionaryColumn]:
        if self.folder.local:
            source = self.folder.attempt("read", piece.file, lambda: pa.memory_map(self.folder.path(piece.file)))
        else:
            source = pa.BufferReader(self.folder.read(piece.file))
        with source:
            batch = pa.ipc.open_file(source).get_batch(0)
        stored = {name: cell.values for name, cell in zip(batch.schema.names, batch.columns, strict=True)}
        columns = {}
        for index, name in enumerate(self.names):
            codes = stored[f"codes{index}"].to_numpy() if f"codes{index}" in stored else None
            columns[name] = DictionaryColumn(stored[f"values{index}"], codes, stored[f"keys{index}"])
        return columns


def _as_one_cell(array: pa.Array) -> pa.Array:
    """Wrap an array as a list array of one row, so that arrays of different lengths fit in one record batch."""
    return pa.LargeListArray.from_arrays(np.array([0, len(array)]), array)


def size_of(columns: Mapping[str, pa.Array]) -> int:
    return sum(max(array.nbytes, CELL_BYTES * len(array)) for array in columns.values())


@dataclass(frozen=True)
class Engine:
    """Runs steps over pieces: on the driver if their total size, `bytes`, is small, and in Spark's tasks otherwise."""

    session: SparkSession
    bytes: int

    @property
    def buckets(self) -> int:
        return max(MIN_BUCKETS, self.bytes // BUCKET_BYTES)

    def pipeline(self, items: Sequence[T], step: Callable[[T], Iterable[StepOutput]]) -> ShufflePipeline:
        """Start a pipeline that runs `step` on each item."""
        if self.bytes <= LOCAL_BYTES:
            return LocalShufflePipeline(output for item in items for output in step(item))
        return pipeline_from_items(self.session, items, step, self.bytes)

    def map(self, items: Sequence[T], function: Callable[[T], Result]) -> list[Result]:
        """Return each item's result, in no particular order. A result must be fit to be the value of a `Report`."""
        return self.pipeline(items, functools.partial(_report_result, function)).collect_reports()["result"]


def _report_result(function: Callable[[T], object], item: T) -> list[Report]:
    return [Report("result", function(item))]


def engine_for(session: SparkSession, tables: Iterable[SpilledTable]) -> Engine:
    return Engine(session, sum(piece.bytes for table in tables for piece in table.pieces))


@contextlib.contextmanager
def folder_for_pieces(session: SparkSession, out: Folder, scratch: str) -> Iterator[Folder]:
    """Yield a temporary folder that all executors can reach: in `scratch` if they are local, and else in `out`."""
    folder = (folder_at(scratch) if is_this_machine(session) else out).child(scratch_name())
    folder.make("")
    try:
        folder.publish(PROBE, b"")
        yield folder
    finally:
        folder.discard("", folder=True)
