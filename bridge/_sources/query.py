"""Run a conversion's Spark jobs in background threads, with the caller's settings and a way to cancel them."""

from __future__ import annotations

import contextlib
import functools
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyspark

from .._base.errors import Declined
from .._base.spark import is_connect, is_known_version

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark.sql import DataFrame

T = TypeVar("T")

LARGE_TYPES = "spark.sql.execution.arrow.useLargeVarTypes"
MOST_JOBS = 64
POLL_SECONDS = 0.02


def uses_large_types(frame: DataFrame) -> bool:
    return str(frame.sparkSession.conf.get(LARGE_TYPES)).lower() == "true"


class Query:
    """The DataFrame that one call reads, with the tag by which its Spark jobs are cancelled.

    Create it in the caller's thread, whose job group, scheduler pool and tags carry over to the threads that read it.
    `schema` has the types of `frame`'s columns, and its names are ignored. `read_whole` says that the reader gains
    nothing from getting the first rows early.
    """

    def __init__(self, frame: DataFrame, schema: pa.Schema, read_whole: bool) -> None:
        self.frame = frame
        self.read_whole = read_whole
        self.schema = schema
        self.session = frame.sparkSession
        self.tag = f"tensorspan-{uuid.uuid4().hex}"
        self._cancelled = threading.Event()
        if is_connect(self.session):
            self.connect_tags = {*self.session.getTags(), self.tag}
        elif is_known_version():
            self.context = self.session.sparkContext
            self._properties = self._job_properties()

    def require_jvm(self) -> None:
        """Raise `Declined` unless this is a batch query on classic Spark, of a version that has been checked."""
        if is_connect(self.session):
            raise Declined("Spark Connect keeps its plans and rows on the server")
        if self.frame.isStreaming:
            raise Declined("the DataFrame is a stream")
        if not is_known_version():
            raise Declined(f"it has not been checked against Spark {pyspark.__version__}")

    def cancel(self) -> None:
        """Make the reading thread stop. Any thread may call this."""
        self._cancelled.set()
        if is_connect(self.session):
            with contextlib.suppress(Exception):  # the session may be gone
                self.session.interruptTag(self.tag)

    def check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise InterruptedError("the conversion was cancelled")

    @contextlib.contextmanager
    def job_threads(self) -> Iterator[JobThreads]:
        """Yield threads for calls that run jobs on classic Spark. Leaving the block cancels the unfinished jobs."""
        with ThreadPoolExecutor(MOST_JOBS, "tensorspan-job", self._enter_thread) as pool:
            threads = JobThreads(self, pool)
            try:
                yield threads
            finally:
                threads.stop()

    def _job_properties(self) -> JavaObject:
        # Executors read the session's SQL settings from these properties, which Spark fills only in an action.
        properties = self._scala_context.getLocalProperties().clone()
        settings = self.session._jsparkSession.sessionState().conf().getAllConfs()
        properties.putAll(getattr(self.context._jvm, "scala.collection.JavaConverters").mapAsJavaMap(settings))
        return properties

    @functools.cached_property
    def _scala_context(self) -> JavaObject:
        return self.context._jsc.sc()

    def _enter_thread(self) -> None:
        """Give a new thread the caller's session and job properties, and the query's tag."""
        getattr(self.context._jvm, "org.apache.spark.sql.SparkSession").setActiveSession(self.session._jsparkSession)
        self._scala_context.setLocalProperties(self._properties.clone())
        self.context.addJobTag(self.tag)
        self.context.setInterruptOnCancel(True)


class JobThreads:
    """Runs blocking JVM calls in other threads, so that the reader can still cancel them."""

    def __init__(self, query: Query, pool: ThreadPoolExecutor) -> None:
        self._query = query
        self._pool = pool
        self._running: set[Future[Any]] = set()

    def submit(self, call: Callable[..., T], *arguments: object) -> Future[T]:
        future = self._pool.submit(call, *arguments)
        self._running.add(future)
        return future

    def result(self, future: Future[T]) -> T:
        """Wait for a call's result. Raises `InterruptedError` if the query is cancelled in the meantime."""
        while not wait([future], POLL_SECONDS).done:
            self._query.check_cancelled()
        self._running.discard(future)
        return future.result()

    def run(self, call: Callable[..., T], *arguments: object) -> T:
        return self.result(self.submit(call, *arguments))

    def stop(self) -> None:
        # A job may reach the scheduler just after a cancellation, so repeat until all have ended.
        while not _all_done(self._running):
            with contextlib.suppress(Exception):  # the session may be gone
                self._query.context.cancelJobsWithTag(self._query.tag)
            wait(self._running, POLL_SECONDS)
        self._running.clear()


def _all_done(futures: Iterable[Future[Any]]) -> bool:
    return all(future.done() for future in futures)
