"""The route `arrow`: Spark's own Arrow writer, which serves every plan and every kind of session.

Spark has no public call that streams those batches. Versions whose private ones are unknown take a public way,
through Python workers, which is slower.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyspark
from py4j.java_gateway import JavaObject
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from .._base.ship import executor_errors, ship_task
from .._base.spark import is_connect, is_known_version, with_numbered_columns
from .ordered_jobs import explain_limit_errors, messages_in_order
from .packing import ColumnGroups, pack_sql, plan_packs, unpacked
from .query import Query, uses_large_types
from .route import BatchStream, Mapper, Route, Task


def arrow_route(query: Query) -> Route:
    if not is_known_version():
        return PublicRoute(query)
    # Spark 3.5's own stream ignores the setting for large types, and its Connect client has never been tried.
    if pyspark.__version__ < "4" and (is_connect(query.session) or uses_large_types(query.frame)):
        return PublicRoute(query)
    return ConnectRoute(query) if is_connect(query.session) else ClassicRoute(query)


class PublicRoute:
    """Python workers turn batches into bytes, and the driver fetches one partition after another."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._frame = with_numbered_columns(query.frame)

    def check(self) -> None:
        """This route never declines."""

    def batches(self) -> BatchStream:
        def encode(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                yield pa.record_batch({"batch": pa.array([sink.getvalue().to_pybytes()], pa.binary())})

        with explain_limit_errors():
            for (data,) in self._frame.mapInArrow(encode, "batch binary").toLocalIterator():
                yield from pa.ipc.open_stream(data)

    def run_in_tasks(self, task: Task) -> list[str]:
        with executor_errors():
            rows = self.mapped(functools.partial(_report_as_batch, task), "report string").collect()
        return [report for (report,) in rows]

    def mapped(self, mapper: Mapper, schema: StructType | str) -> DataFrame:
        packs = plan_packs(self._query.schema.types)
        function = ship_task(functools.partial(_on_unpacked, mapper, packs))
        return self._frame.selectExpr(*pack_sql(packs)).mapInArrow(function, schema)


def _on_unpacked(mapper: Mapper, packs: ColumnGroups, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return mapper(unpacked(batches, packs))


def _report_as_batch(task: Task, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    yield pa.record_batch({"report": [task(batches, context.partitionId())]})


class ClassicRoute(PublicRoute):
    """Finished partitions wait in the driver's JVM until they are read."""

    def batches(self) -> BatchStream:
        with explain_limit_errors(), self._query.job_threads() as threads:
            rdd, partitions = threads.run(self._rdd)  # adaptive plans run their shuffles here
            job = functools.partial(self._job, rdd)
            for message in messages_in_order(self._query, threads, job, partitions):
                yield pa.ipc.read_record_batch(message, self._query.schema)

    def _rdd(self) -> tuple[JavaObject, int]:
        rdd = self._frame._jdf.toArrowBatchRdd().toJavaRDD()
        return rdd, rdd.getNumPartitions()

    def _job(self, rdd: JavaObject, partitions: range) -> _ServedMessages:
        context: Any = self._query.context
        home = importlib.import_module("pyspark.java_gateway" if pyspark.__version__ < "4" else "pyspark.util")
        address, secret, server = context._jvm.PythonRDD.runJob(context._jsc.sc(), rdd, list(partitions))
        file, socket = home.local_connect_and_auth(address, secret)
        socket.settimeout(None)
        socket.close()  # the file keeps the connection
        return _ServedMessages(file, server)


class _ServedMessages:
    """What a finished job left with the driver's JVM. Dropping this closes the connection, and so frees it."""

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
    """The server's own stream of batches."""

    def batches(self) -> BatchStream:
        session = self._query.session
        client: Any = session.client
        plan: Any = self._frame._plan
        observations = [plan.observations] if hasattr(plan, "observations") else []
        added = self._query.connect_tags - session.getTags()  # tags belong to a thread, and another one reads
        for tag in added:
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
            for tag in added:
                session.removeTag(tag)
