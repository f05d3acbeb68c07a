"""The interface that every route out of Spark implements."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType

BatchStream = Generator[pa.RecordBatch, None, None]

# Takes one partition's batches and that partition's number, and returns a short report.
Task = Callable[[Iterable[pa.RecordBatch], int | None], str]

# Turns one partition's batches into other batches.
Mapper = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


class Route(Protocol):
    """A way to read one query's rows. The constructor and every method may raise `Declined`."""

    # Whether `batches` runs the query's own physical plan. A new plan may see a newer table, or files in another order.
    shares_plan: bool

    def check(self) -> str:
        """Make every check that needs no Spark job, and return a sentence on how the rows would be read, or none."""

    def batches(self) -> BatchStream:
        """Yield all rows on the driver, in the order of `collect()`."""

    def run_in_tasks(self, task: Task) -> list[str]:
        """Run `task` on each partition, and return the reports in order. Only one attempt's report counts."""

    def map_partitions(self, mapper: Mapper, schema: StructType | str) -> DataFrame:
        """Return the output of `mapper` as a lazy DataFrame. No other route can take over once it runs."""


def slice_batches(batches: BatchStream, start: int, stop: int | None = None) -> BatchStream:
    """Yield rows `start` to `stop` of the batches, and close the stream without reading further."""
    position = 0
    with contextlib.closing(batches):
        for batch in batches:
            first = max(start - position, 0)
            position += batch.num_rows
            if stop is not None and position >= stop:
                yield batch[first : batch.num_rows - (position - stop)]
                return
            if first < batch.num_rows:
                yield batch[first:] if first else batch
