"""Run a conversion's Spark jobs in background threads, with the caller's settings and a way to cancel them."""

from __future__ import annotations

import contextlib
import functools
import threading
import uuid
from collections.abc import Callable, Container, Generator, Iterable
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa
import pyspark

from .._base.errors import Declined
from .._base.prefetch import read_ahead
from .._base.spark import is_connect, is_known_version, session_setting
from .jvm import decline_on_error

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark.sql import DataFrame

T = TypeVar("T")

LARGE_TYPES = "spark.sql.execution.arrow.useLargeVarTypes"
MAX_JOBS = 64


def uses_large_types(frame: DataFrame) -> bool | None:
    """Return whether Spark's Arrow batches have 64-bit offsets, or None if the session doesn't tell."""
    setting = session_setting(frame.sparkSession, LARGE_TYPES)
    return None if setting is None else setting.lower() == "true"


class Query:
    """The DataFrame that one call reads, with the tag by which its Spark jobs are cancelled.

    Create it in the caller's thread, whose job group, scheduler pool and tags carry over to the threads that read it.
    `schema` has the types of `frame`'s columns, and its names are ignored. `read_whole` says that the reader gains
    nothing from getting the first rows early.
    """

    def __init__(self, frame: DataFrame, schema: pa.Schema, read_whole: bool, allowed_routes: Container[str]) -> None:
        self.frame = frame
        self.read_whole = read_whole
        self.schema = schema
        self.allowed_routes = allowed_routes
        self.session = frame.sparkSession
        self.tag = f"tensorspan-{uuid.uuid4().hex}"
        self._cancelled = threading.Event()
        self._thread_state = threading.local()
        self.jvm_refusal: str | None = None  # why the driver's JVM can't be used, on classic Spark
        if is_connect(self.session):
            self.connect_tags = {*self.session.getTags(), self.tag}
        elif is_known_version():
            try:
                with decline_on_error("the driver's JVM refuses its calls"):
                    self.context = self.session.sparkContext
                    self._properties = self._job_properties()
            except Declined as reason:
                self.jvm_refusal = str(reason)

    def require_jvm(self) -> None:
        """Raise `Declined` unless this is a batch query on classic Spark, of a version that has been checked."""
        if is_connect(self.session):
            raise Declined("Spark Connect keeps its plans and rows on the server")
        if self.frame.isStreaming:
            raise Declined("the DataFrame is a stream")
        if not is_known_version():
            raise Declined(f"it has not been checked against Spark {pyspark.__version__}")
        if self.jvm_refusal:
            raise Declined(self.jvm_refusal)

    def cancel(self) -> None:
        """Make the reading thread stop. Any thread may call this."""
        self._cancelled.set()
        # The garbage collector may call this in the middle of a py4j call, so it needs another thread's connection.
        canceller = threading.Thread(target=self.cancel_jobs, name="tensorspan-cancel")
        canceller.start()
        canceller.join()

    def cancel_jobs(self) -> None:
        """Cancel the Spark jobs that are running now. One that is about to start needs another call."""
        with contextlib.suppress(Exception):  # The session may be gone.
            if is_connect(self.session):
                self.session.interruptTag(self.tag)
            elif is_known_version():
                self.context.cancelJobsWithTag(self.tag)

    def check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise InterruptedError("the conversion was cancelled")

    def run_jobs(self, calls: Iterable[Callable[[], T]], concurrency: Callable[[], int]) -> Generator[T, None, None]:
        """Yield the results of calls that run jobs on classic Spark, while `concurrency()` of them run ahead.

        Closing the generator, or pressing Ctrl-C, cancels the unfinished jobs.
        """
        streams = (map(self._call_in_job_thread, [call]) for call in calls)
        return read_ahead(streams, threads=MAX_JOBS, window=concurrency, cancel=self.cancel_jobs)

    def run_job(self, call: Callable[..., T], *arguments: object) -> T:
        [result] = self.run_jobs([functools.partial(call, *arguments)], concurrency=lambda: 1)
        return result

    def _call_in_job_thread(self, call: Callable[[], T]) -> T:
        self.check_cancelled()
        if not hasattr(self._thread_state, "is_set_up"):
            self._set_up_thread()
            self._thread_state.is_set_up = True
        try:
            return call()
        finally:
            self.check_cancelled()  # A cancelled job's own error must not make the next route start.

    def _job_properties(self) -> JavaObject:
        # Executors read the session's SQL settings from these properties, which Spark fills only in an action.
        properties = self._scala_context.getLocalProperties().clone()
        settings = self.session._jsparkSession.sessionState().conf().getAllConfs()
        properties.putAll(getattr(self.context._jvm, "scala.collection.JavaConverters").mapAsJavaMap(settings))
        return properties

    @functools.cached_property
    def _scala_context(self) -> JavaObject:
        return self.context._jsc.sc()

    def _set_up_thread(self) -> None:
        """Give a new thread the caller's session and job properties, and the query's tag."""
        getattr(self.context._jvm, "org.apache.spark.sql.SparkSession").setActiveSession(self.session._jsparkSession)
        self._scala_context.setLocalProperties(self._properties.clone())
        self.context.addJobTag(self.tag)
        self.context.setInterruptOnCancel(True)
