"""Arrow batches out of Spark, in order, as they are computed.

Spark has no public call for that, so every private call of the project is in this file. Versions that
it doesn't know take the public route, through Python workers, which is slower.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import struct
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import pyarrow as pa
import pyspark

from .._base.errors import ConversionError
from .ship import executor_errors
from .source import Batches

KNOWN_VERSIONS = ("3.5.", "4.")
LARGE_TYPES = "spark.sql.execution.arrow.useLargeVarTypes"
JOB_BYTES = 16 << 20  # small partitions share a job up to this size, since a job costs some 20 ms
MOST_JOBS, MOST_PARTITIONS = 64, 256
LIMITS = {
    "maxResultSize": "spark.driver.maxResultSize",
    "OversizedAllocation": "2 GiB for a batch of spark.sql.execution.arrow.maxRecordsPerBatch rows",
    "OutOfMemory": "the JVM's memory",
}


def arrow_batches(frame: Any, schema: pa.Schema) -> Batches:
    connect, large = "connect" in type(frame).__module__, frame.sparkSession.conf.get(LARGE_TYPES).lower() == "true"
    # Spark 3.5's own stream ignores that setting, and its Connect client has never been tried.
    if not pyspark.__version__.startswith(KNOWN_VERSIONS) or (pyspark.__version__ < "4" and (connect or large)):
        return PublicBatches(frame)
    return ConnectBatches(frame) if connect else ClassicBatches(frame, schema)


def task_slots(spark: Any) -> int | None:
    """How many tasks can run at once, counting cores and GPUs as Spark's check of a barrier stage does, if known."""
    if "connect" in type(spark).__module__ or not pyspark.__version__.startswith(KNOWN_VERSIONS):
        return None
    context = spark.sparkContext._jsc.sc()
    return int(context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile()))


class ClassicBatches:
    """A job per partition, a few at a time. Finished ones wait in the driver's JVM until they are read."""

    def __init__(self, frame: Any, schema: pa.Schema) -> None:
        self._frame, self._schema, self._context = frame, schema, frame.sparkSession.sparkContext
        self._tag, self._cancelled = _new_tag(), threading.Event()
        # The caller's job group and pool carry over. Executors read the session's SQL settings from these
        # properties too, and outside an action nothing else would put them there.
        self._properties = self._context._jsc.sc().getLocalProperties().clone()
        settings = frame.sparkSession._jsparkSession.sessionState().conf().getAllConfs()
        self._properties.putAll(self._context._jvm.scala.collection.JavaConverters.mapAsJavaMap(settings))

    def cancel(self) -> None:
        self._cancelled.set()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        running: deque[tuple[range, Future[Any]]] = deque()
        with ThreadPoolExecutor(MOST_JOBS, "tensorspan-job", self._enter_thread) as pool, _explained():
            try:
                running.append((range(0), pool.submit(self._rdd)))  # adaptive plans run their shuffles here
                rdd, count = self._result(running[0][1])
                running.clear()
                yield from self._run(pool, running, rdd, count)
            finally:
                self._stop([job for _, job in running])

    def _run(
        self, pool: ThreadPoolExecutor, running: deque[tuple[range, Future[Any]]], rdd: Any, count: int
    ) -> Iterator[pa.RecordBatch]:
        cores, heap = self._context.defaultParallelism, self._context._jvm.Runtime.getRuntime().maxMemory()
        jobs, width, widest, started, largest = min(cores, 4) + 1, 1, MOST_PARTITIONS, 0, 1
        while running or started < count:
            while started < count and len(running) < jobs:
                partitions = range(started, min(started + width, count))
                running.append((partitions, pool.submit(self._job, rdd, partitions)))
                started = partitions.stop
            partitions, job = running[0]
            try:
                connection = self._result(job)
            except Exception as error:
                if len(partitions) == 1 or "maxResultSize" not in str(error):
                    raise
                self._stop([job for _, job in running])  # small partitions were followed by large ones
                running.clear()
                started, width, widest = partitions.start, 1, 1
                continue
            size = 0
            for message in _messages(*connection):
                size += message.size
                yield pa.ipc.read_record_batch(message, self._schema)
            running.popleft()
            largest = max(largest, size // len(partitions))
            width = max(1, min(2 * width, JOB_BYTES // largest, widest))
            jobs = max(2, min(cores + 1, MOST_JOBS, heap // (4 * largest * width)))

    def _enter_thread(self) -> None:
        session = self._frame.sparkSession._jsparkSession
        self._context._jvm.org.apache.spark.sql.SparkSession.setActiveSession(session)
        self._context._jsc.sc().setLocalProperties(self._properties.clone())
        self._context.addJobTag(self._tag)
        self._context.setInterruptOnCancel(True)

    def _rdd(self) -> tuple[Any, int]:
        rdd = self._frame._jdf.toArrowBatchRdd().toJavaRDD()
        return rdd, rdd.getNumPartitions()

    def _job(self, rdd: Any, partitions: range) -> tuple[Any, Any]:
        home = importlib.import_module("pyspark.java_gateway" if pyspark.__version__ < "4" else "pyspark.util")
        address, secret, server = self._context._jvm.PythonRDD.runJob(self._context._jsc.sc(), rdd, list(partitions))
        file, socket = home.local_connect_and_auth(address, secret)
        socket.settimeout(None)
        socket.close()  # the file keeps the connection
        return file, server

    def _result(self, job: Future[Any]) -> Any:
        while not wait([job], 0.1).done:
            if self._cancelled.is_set():
                raise InterruptedError("the conversion was cancelled")
        return job.result()

    def _stop(self, jobs: list[Future[Any]]) -> None:
        # A job may reach the scheduler just after a cancellation, so repeat until all have ended.
        while not all(job.done() for job in jobs):
            with contextlib.suppress(Exception):  # the session may be gone
                self._context.cancelJobsWithTag(self._tag)
            wait(jobs, 0.1)
        for job in jobs:
            if job.exception() is None and isinstance(file := job.result()[0], io.IOBase):
                file.close()


def _messages(file: Any, server: Any) -> Iterator[pa.Buffer]:
    with file:
        while len(header := file.read(4)) == 4:
            message = pa.allocate_buffer(struct.unpack("!i", header)[0])
            if file.readinto(memoryview(message)) != message.size:
                raise ConnectionError("Spark's driver stopped in the middle of a batch. Its log has the cause.")
            yield message
    server.getResult()  # The stream has no end mark. This raises unless the JVM sent all of it.


class ConnectBatches:
    """The server's own stream of batches."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._session, self._tag = frame, frame.sparkSession, _new_tag()
        self._tags = {*self._session.getTags(), self._tag}  # tags belong to a thread, and another one reads

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        client, plan = self._session.client, self._frame._plan
        observations = [plan.observations] if hasattr(plan, "observations") else []
        added = self._tags - self._session.getTags()
        for tag in added:
            self._session.addTag(tag)
        try:
            with (
                _explained(),
                contextlib.closing(client.to_table_as_iterator(plan.to_proto(client), *observations)) as parts,
            ):
                for part in parts:
                    if isinstance(part, pa.Table):
                        yield from part.to_batches()
        except BaseException:
            self.cancel()
            raise
        finally:
            for tag in added:
                self._session.removeTag(tag)

    def cancel(self) -> None:
        with contextlib.suppress(Exception):  # the session may be gone
            self._session.interruptTag(self._tag)


class PublicBatches:
    """Python workers turn batches into bytes, and the driver fetches one partition after another."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        def encode(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                yield pa.record_batch({"batch": pa.array([sink.getvalue().to_pybytes()], pa.binary())})

        with _explained():
            for (data,) in self._frame.mapInArrow(encode, "batch binary").toLocalIterator():
                yield from pa.ipc.open_stream(data)

    def cancel(self) -> None:
        """No partition is computed ahead, so the one in progress is the last."""


def _new_tag() -> str:
    return f"tensorspan-{uuid.uuid4().hex}"


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        with executor_errors():
            yield
    except Exception as error:
        for sign, setting in LIMITS.items():
            if sign in str(error):
                raise ConversionError(
                    f"Spark could not hand the rows to the driver within {setting}.\n"
                    "Change that setting, make the partitions smaller with df.repartition(n), or use "
                    "bridge.materialize, which sends no rows to the driver."
                ) from error
        raise
