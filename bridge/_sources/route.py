"""What every way out of Spark has in common."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType

BatchStream = Generator[pa.RecordBatch, None, None]

# Runs on one partition's batches, with that partition's number, and returns a short report.
Task = Callable[[Iterable[pa.RecordBatch], int | None], str]

# Turns one partition's batches into other batches.
Mapper = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


class Route(Protocol):
    """A way to one query's rows. Making one, and each of its methods, may raise `Declined`."""

    def check(self) -> None:
        """Find out all that can be known without reading a row."""

    def batches(self) -> BatchStream:
        """All rows on the driver, in the order of `collect()`."""

    def run_in_tasks(self, task: Task) -> list[str]:
        """The report of each partition, in order. Of several attempts at one partition, Spark returns one."""

    def mapped(self, mapper: Mapper, schema: StructType | str) -> DataFrame:
        """What `mapper` gives, as a DataFrame that hasn't run. So no other route can take over later."""


def slice_batches(batches: BatchStream, start: int, stop: int | None = None) -> BatchStream:
    """Rows `start` to `stop` of the batches. Nothing is asked for after those."""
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
