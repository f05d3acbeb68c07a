"""The route `arrow`, which uses Spark's own Arrow writer and works for every plan and every kind of session.

Spark has no public call that streams those batches, so this uses private ones. On versions where those have not been
checked, it goes through Python workers instead, which needs only public calls but is slower.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyspark
from py4j.java_gateway import JavaObject
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from .._base.ship import executor_errors, ship_task
from .._base.spark import is_connect, is_known_version, with_numbered_columns
from .ordered_jobs import explain_limit_errors, messages_in_order
from .packing import ColumnGroups, pack_sql, plan_packs, unpacked
from .query import Query, uses_large_types
from .route import BatchStream, Mapper, Route, Task


def arrow_route(query: Query) -> Route:
    """Choose the implementation of the route that suits the session and Spark's version."""
    if not is_known_version() or query.jvm_refusal:
        return PublicRoute(query)
    is_spark_3 = pyspark.__version__ < "4"
    if is_connect(query.session):
        return PublicRoute(query) if is_spark_3 else ConnectRoute(query)  # Spark 3.5's client has never been tried.
    # The classic stream comes without a schema, and that of Spark 3.5 ignores the setting for large types.
    large_types = uses_large_types(query.frame)
    if large_types is None or (large_types and is_spark_3):
        return PublicRoute(query)
    return ClassicRoute(query)


class PublicRoute:
    """Uses only public calls: Python workers serialize the batches, and the driver fetches one partition at a time."""

    shares_plan = False

    def __init__(self, query: Query) -> None:
        self._query = query
        self._frame = with_numbered_columns(query.frame)

    def check(self) -> str:
        """This route never declines."""
        return ""

    def batches(self) -> BatchStream:
        def encode(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                yield pa.RecordBatch.from_pydict({"batch": pa.array([sink.getvalue().to_pybytes()], pa.binary())})

        with explain_limit_errors():
            for (data,) in self._frame.mapInArrow(encode, "batch binary").toLocalIterator():
                yield from pa.ipc.open_stream(data)

    def run_in_tasks(self, task: Task) -> list[str]:
        with executor_errors():
            rows = self.map_partitions(functools.partial(_report_as_batch, task), "report string").collect()
        return [report for (report,) in rows]

    def map_partitions(self, mapper: Mapper, schema: StructType | str) -> DataFrame:
        packs = plan_packs(self._query.schema.types)
        function = ship_task(functools.partial(_map_unpacked, mapper, packs))
        return self._frame.selectExpr(*pack_sql(packs)).mapInArrow(function, schema)


def _map_unpacked(mapper: Mapper, packs: ColumnGroups, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return mapper(unpacked(batches, packs))


def _report_as_batch(task: Task, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    yield pa.RecordBatch.from_pydict({"report": [task(batches, context.partitionId())]})


class ClassicRoute(PublicRoute):
    """Runs jobs on classic Spark's RDD of Arrow batches. Finished partitions wait in the driver's JVM until read."""

    shares_plan = True

    def batches(self) -> BatchStream:
        with contextlib.closing(self._batches_from_jvm()) as batches:
            try:
                first = list(itertools.islice(batches, 1))
            except Py4JError as error:
                if isinstance(error, Py4JJavaError):  # The JVM took the call, and the query failed.
                    raise
                yield from super().batches()
                return
            yield from first
            yield from batches

    def _batches_from_jvm(self) -> BatchStream:
        with explain_limit_errors():
            rdd, partitions = self._query.run_job(self._rdd)  # An adaptive plan runs its shuffles here.
            job = functools.partial(self._job, rdd)
            with contextlib.closing(messages_in_order(self._query, job, partitions)) as messages:
                for message in messages:
                    yield pa.ipc.read_record_batch(message, self._query.schema)

    def _rdd(self) -> tuple[JavaObject, int]:
        rdd = self._query.frame._jdf.toArrowBatchRdd().toJavaRDD()
        return rdd, rdd.getNumPartitions()

    def _job(self, rdd: JavaObject, partitions: range) -> _ServedMessages:
        """Run a Spark job on the partitions, and connect to the socket on which the JVM serves its results."""
        context: Any = self._query.context
        auth_module = importlib.import_module("pyspark.java_gateway" if pyspark.__version__ < "4" else "pyspark.util")
        address, secret, server = context._jvm.PythonRDD.runJob(context._jsc.sc(), rdd, list(partitions))
        file, socket = auth_module.local_connect_and_auth(address, secret)
        socket.settimeout(None)
        socket.close()  # The file object keeps the connection open.
        return _ServedMessages(file, server)


class _ServedMessages:
    """A finished job's Arrow messages in the driver's JVM. Dropping this closes the connection, which frees them."""

    def __init__(self, file: io.BufferedRWPair, server: JavaObject) -> None:
        self._file = file
        self._server = server

    def __del__(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[pa.Buffer]:
        while len(header := self._file.read(4)) == 4:
            message = pa.allocate_buffer(struct.unpack("!i", header)[0])
            if self._file.readinto(memoryview(message)) != message.size:
                raise ConnectionError("Spark's driver stopped in the middle of a batch. Its log has the cause.")
            yield message
        self._server.getResult()  # The stream has no end mark. This raises unless the JVM sent all of it.


class ConnectRoute(PublicRoute):
    """Reads the stream of Arrow batches that a Spark Connect server sends."""

    def batches(self) -> BatchStream:
        session = self._query.session
        client: Any = session.client
        plan: Any = self._frame._plan
        observations = [plan.observations] if hasattr(plan, "observations") else []
        # Tags are thread-local, and this may not be the thread that made the query.
        missing_tags = self._query.connect_tags - session.getTags()
        for tag in missing_tags:
            session.addTag(tag)
        try:
            with (
                explain_limit_errors(),
                contextlib.closing(client.to_table_as_iterator(plan.to_proto(client), *observations)) as parts,
            ):
                for part in parts:
                    if isinstance(part, pa.Table):
                        yield from part.to_batches()
        except BaseException:
            self._query.cancel()
            raise
        finally:
            for tag in missing_tags:
                session.removeTag(tag)
