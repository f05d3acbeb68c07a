"""The route `scan`: Spark plans, and pyarrow reads its splits of a Parquet, Delta or Iceberg table, in its order."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from .._base.errors import ConversionError, Declined
from .._base.prefetch import read_ahead
from .._base.ship import ship_task
from .._base.spark import task_slots
from .jvm import classes_of, decline_on_error
from .parquet.files import Reader, read_partition
from .parquet.jvm_file import JvmFile
from .parquet.plan import Scan, Split, plan_scan
from .parquet.stores import Stores
from .query import Query
from .rdd_tasks import run_on_rdd
from .route import BatchStream, Mapper, Task
from .scan_cost import estimate_workload

T = TypeVar("T")

MAX_SPLITS_CHECKED_ON_DRIVER = 256
MAX_THREADS = 8  # A single thread converts what these read, so more of them would only wait for it.
AHEAD_BYTES_PER_THREAD = 16 << 20
PIECE_BYTES = 8 << 20  # A thread reads consecutive row groups together, up to about this size.


class ScanRoute:
    shares_plan = True

    def __init__(self, query: Query) -> None:
        query.require_jvm()
        self._query = query
        classes = classes_of(query.context)
        with decline_on_error("Spark's plan can't be read"):
            describer = classes.new("PlanDescriber", query.frame._jdf.queryExecution())
            self._scan = plan_scan(_parse_reply(describer.steps()))
            self._partitions = [[Split(*split) for split in splits] for splits in _parse_reply(describer.partitions())]
            self._splits = [split for splits in self._partitions for split in splits]
            uris = [split.uri for split in self._splits]
            uris += [uri for split in self._splits for _, uri, _ in split.deletes if uri]
            open_in_jvm = functools.partial(JvmFile, describer.sendFile)
            self._stores = Stores(uris, lambda prefix: _parse_reply(describer.hadoopSettings(prefix)), open_in_jvm)
        self._reader = Reader(self._scan, self._stores)
        self._threads = min(pa.cpu_count(), MAX_THREADS)

    def check(self) -> str:
        self._check_is_fastest()
        self._for_each_split(self._reader.row_groups)
        how = "The plan only selects and filters from Parquet files."
        if reason := self._stores.jvm_reason:
            return f"{how} The driver's JVM fetches their bytes, and materialize takes the next route: {reason}."
        return how

    def batches(self) -> BatchStream:
        self._check_is_fastest()
        pieces = list(self._piece_streams())  # This checks every footer before the first row is yielded.
        if self._query.read_whole:
            last = min(math.ceil(len(pieces) / 4), 2 * self._threads)
            pieces[-last:] = map(_with_memory_release, pieces[-last:])
        capacity = self._threads * AHEAD_BYTES_PER_THREAD
        batches = read_ahead(
            pieces, threads=self._threads, capacity=capacity, size_of=pa.RecordBatch.get_total_buffer_size
        )
        with contextlib.closing(batches):
            for batch in batches:
                self._query.check_cancelled()
                yield batch

    def run_in_tasks(self, task: Task) -> list[str]:
        self._check_footers()
        return self._run_on_partitions(functools.partial(read_partition, self._scan, self._stores), task)

    def map_partitions(self, mapper: Mapper, schema: StructType | str) -> DataFrame:
        if self._check_footers():
            raise Declined("only their values show whether pyarrow reads times and decimals as Spark does")
        # Each partition is a JSON text of its own, so that a task parses only its own splits.
        partitions = [json.dumps(splits) for splits in self._partitions]
        function = ship_task(functools.partial(_map_splits, mapper, self._scan, self._stores, partitions))
        return self._query.session.range(0, len(partitions), 1, max(len(partitions), 1)).mapInArrow(function, schema)

    @functools.cached_property
    def _tasks(self) -> int:
        """How many of the table's partitions Spark could read at once."""
        return min(task_slots(self._query.session) or 0, len(self._partitions))

    def _check_is_fastest(self) -> None:
        """Raise `Declined` if `bulk` would bring the rows to the driver sooner."""
        if "bulk" not in self._query.allowed_routes or len(self._partitions) <= self._threads:
            return
        if self._tasks <= self._threads:
            return
        workload = estimate_workload(self._reader, self._splits)
        if workload.bulk_seconds(self._tasks) < workload.scan_seconds(self._threads):
            raise Declined(
                f"{self._tasks} tasks read these {len(self._splits):,} splits sooner than the driver alone, "
                f"since about {workload.passing_share:.0%} of their rows are needed"
            )

    def _check_footers(self) -> bool:
        """Check that tasks can read all files, by their footers. Return whether some values may still decline."""
        if self._stores.jvm_reason:
            raise Declined(self._stores.jvm_reason)
        if len(self._splits) <= MAX_SPLITS_CHECKED_ON_DRIVER or self._tasks <= self._threads:
            return any(self._for_each_split(self._reader.has_unchecked_values))
        return any(self._run_on_partitions(functools.partial(_check_partition, self._scan, self._stores), _join_flags))

    def _for_each_split(self, function: Callable[[Split], T]) -> list[T]:
        def call(split: Split) -> T:
            self._query.check_cancelled()
            return function(split)

        with ThreadPoolExecutor(self._threads, "tensorspan-scan") as pool:
            return list(pool.map(call, self._splits))

    def _run_on_partitions(self, reader: Callable[[Any], Iterable[Any]], task: Callable[..., str]) -> list[str]:
        if not self._partitions:
            return []
        # Splits are sent as plain tuples, because executors may lack the class.
        plain = [list(map(tuple, splits)) for splits in self._partitions]
        return run_on_rdd(self._query, self._query.context.parallelize(plain, len(plain)), reader, task)

    def _piece_streams(self) -> Iterator[Iterator[pa.RecordBatch]]:
        """Yield a lazy stream for each unit of a thread's work, which reads about `PIECE_BYTES` of one split."""
        for split, groups in zip(self._splits, self._for_each_split(self._reader.row_groups), strict=True):
            piece: list[int] = []
            size = 0
            for number, group_bytes in groups:
                piece.append(number)
                size += group_bytes
                if size >= PIECE_BYTES or number == groups[-1][0]:
                    yield self._reader.batches(split, piece)
                    piece = []
                    size = 0


def _map_splits(
    mapper: Mapper, scan: Scan, stores: Stores, partitions: Sequence[str], numbers: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """In a task, read the partitions whose numbers arrive in `numbers`, and pass their batches to `mapper`."""
    task_partitions = (json.loads(partitions[number]) for batch in numbers for number in batch.column(0).to_pylist())
    try:
        yield from mapper(read_partition(scan, stores, task_partitions))
    except Declined as reason:
        raise ConversionError(f"{reason}. If Spark can read it, set spark.tensorspan.routes to arrow.") from None


def _check_partition(scan: Scan, stores: Stores, partitions: Iterable[Sequence[tuple]]) -> list[bool]:
    """In a task, check the splits' footers, and return whether each has values that are still unchecked."""
    reader = Reader(scan, stores)
    return [reader.has_unchecked_values(Split._make(split)) for splits in partitions for split in splits]


def _join_flags(flags: Iterable[bool], partition: int) -> str:
    return "unchecked" if any(flags) else ""


def _with_memory_release(piece: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Read a piece, and release Arrow's unused memory after each batch.

    Arrow normally keeps freed memory for reuse, which is faster. Near the end of a read, that memory would come on top
    of the whole result.
    """
    for batch in piece:
        pa.default_memory_pool().release_unused()
        yield batch


def _parse_reply(reply: bytes) -> Any:
    """Decode a reply from java/PlanDescriber.java, which is compressed JSON. Raises `Declined`."""
    value = json.loads(zlib.decompress(reply))
    if isinstance(value, str):
        raise Declined(value)
    return value
