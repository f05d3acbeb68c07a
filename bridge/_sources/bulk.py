"""The route `bulk`: Spark runs any plan, and small Java classes copy its batches or rows into Arrow's buffers."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyspark
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from .._base.errors import Declined
from .bulk_format import Decoder
from .jvm import classes_of, decline_on_error
from .ordered_jobs import explain_limit_errors, messages_in_order
from .partition_server import PartitionServer
from .query import Query
from .rdd_tasks import run_on_rdd
from .route import BatchStream, Mapper, Task, slice_batches

# A message holds rows of about this many bytes, measured in Spark's row format. Small messages stay in the CPU's cache,
# but each column of each message has a fixed cost in Python.
BYTES_PER_NODE = 256 << 10
MIN_MESSAGE_BYTES = 4 << 20
MAX_MESSAGE_BYTES = 32 << 20
SMALL_RESULT_BYTES = 1 << 20

LOAD_FAILURES = "ClassNotFoundException|NoClassDefFoundError|LinkageError|SecurityException|AccessControlException"
# Java reports a class that failed to load inside a lambda with this message.
MASKED_FAILURE = "cannot assign instance of java.lang.invoke.SerializedLambda"


class BulkRoute:
    shares_plan = True

    def __init__(self, query: Query) -> None:
        query.require_jvm()
        if sys.byteorder != "little":
            raise Declined("this processor is big-endian")
        self._query = query
        self._classes = classes_of(query.context)
        self._decoder = Decoder(query.schema)
        message_bytes = min(max(BYTES_PER_NODE * self._decoder.nodes, MIN_MESSAGE_BYTES), MAX_MESSAGE_BYTES)
        with decline_on_error("the driver's JVM can't run its Java classes"):
            self._bulk = self._classes.new(
                "Bulk", query.frame._jdf.queryExecution(), self._decoder.layout, message_bytes
            )
            if self._bulk.isObserved():
                raise Declined("the DataFrame is observed, and only Spark's own actions report to observers")
            self._classes.send_to_executors(query.context)

    def check(self) -> str:
        self._start_server().close()
        with decline_on_error("Spark's plan can't be read"):
            return "Spark's columnar batches are copied as they are." if self._bulk.readsBatches() else ""

    def batches(self) -> BatchStream:
        with contextlib.closing(self._start_server()) as server, explain_limit_errors():
            # An adaptive plan runs its shuffles here.
            started = self._query.run_job(self._bulk.start, server.port, server.client_secret, server.server_secret)
            partitions, offset, limit, estimated_bytes = map(int, started.split())
            has_limit = limit >= 0
            job = functools.partial(self._job, server)
            messages = messages_in_order(
                self._query, job, partitions, has_limit=has_limit, is_small=estimated_bytes < SMALL_RESULT_BYTES
            )
            with contextlib.closing(messages):
                yield from slice_batches(self._decoded(messages), offset, limit if has_limit else None)

    def run_in_tasks(self, task: Task) -> list[str]:
        with self._decline_on_load_failure():
            java_rdd = self._query.run_job(self._bulk.messages)
            messages: pyspark.RDD[bytes] = pyspark.RDD(java_rdd, self._query.context, NoOpSerializer())
            return run_on_rdd(self._query, messages, functools.partial(_decode_all, self._decoder), task)

    def map_partitions(self, mapper: Mapper, schema: StructType | str) -> DataFrame:
        raise Declined("its rows can't go back into a DataFrame")

    def _start_server(self) -> PartitionServer:
        with decline_on_error("the driver's JVM can't reach Python on loopback"), contextlib.ExitStack() as on_failure:
            server = on_failure.enter_context(contextlib.closing(PartitionServer()))
            self._bulk.connect(server.port, server.client_secret, server.server_secret)
            on_failure.pop_all()
        return server

    def _job(self, server: PartitionServer, partitions: range) -> Iterable[pa.Buffer]:
        """Run a Spark job on the partitions, and return the messages of the attempts that Spark accepted."""
        try:
            attempts = self._bulk.runJob(partitions.start, partitions.stop).split()
        except Exception:
            server.raise_if_spill_failed()
            raise
        accepted = zip(partitions, map(int, attempts), strict=True)
        return (message for partition, attempt in accepted for message in server.take(partition, attempt))

    def _decoded(self, messages: Iterator[pa.Buffer]) -> BatchStream:
        # Only the first message may decline. After that no other route can take over, because a second run of the plan
        # may give different rows.
        with self._decline_on_load_failure():
            message = next(messages, None)
        while message is not None:
            yield self._decoder.decode(message)
            message = next(messages, None)

    @contextlib.contextmanager
    def _decline_on_load_failure(self) -> Iterator[None]:
        """Turn an executor's failure to load the Java classes into `Declined`."""
        try:
            yield
        except Exception as error:
            if match := re.search(f"({LOAD_FAILURES}).*{self._classes.package}.*|{MASKED_FAILURE}", str(error)):
                raise Declined(f"the executors can't load its Java classes ({match[0]})") from error
            raise


def _decode_all(decoder: Decoder, messages: Iterable[bytes]) -> Iterator[pa.RecordBatch]:
    for message in messages:
        yield decoder.decode(pa.py_buffer(message))
