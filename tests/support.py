"""Helpers that several test files use."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

TESTS = Path(__file__).parent
TOOLS = TESTS.parent / ".tools"

# Most of a short-lived JVM's time would go to its optimizing compiler, and to loading classes. `make test-slow` makes
# an archive of those. A JVM that doesn't find it, or finds it stale, goes on without.
QUICK_START = (
    "-XX:+IgnoreUnrecognizedVMOptions -XX:TieredStopAtLevel=1 "  # Java 8 doesn't know the options that follow.
    f"-XX:SharedArchiveFile={sys.prefix}/spark.jsa -Xshare:auto -Xlog:disable"
)


def child_environment(**changes):
    """This environment, less what the suite set for its own JAX: a test of equal bits must compile anew."""
    own = ("PJRT_NPROC", "XLA_FLAGS", "ONEDNN_MAX_CPU_ISA", "JAX_COMPILATION_CACHE_DIR")
    return {name: value for name, value in os.environ.items() if name not in own} | changes


def run_python(code, *prefix, path=(), **environment):
    """In a new process, which can import the tests' helpers, and looks in the folders of `path` first."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code)]
    folders = [*path, TESTS, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = child_environment(PYTHONPATH=os.pathsep.join(map(str, folders)), **environment)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def start_spark(master, changes):
    """A quiet session on loopback. A process has only one, so a test that needs its own takes `run_python`."""
    from pyspark.sql import SparkSession

    options = f"-XX:+UseParallelGC {QUICK_START}"
    common = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": options,
        "spark.executor.extraJavaOptions": options,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "4",
    }
    session = SparkSession.builder.master(master).config(map=common | changes).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    return session


def collected(frame):
    """Spark's own `toArrow`, which is private before Spark 4."""
    import pyarrow

    return frame.toArrow() if hasattr(type(frame), "toArrow") else pyarrow.Table.from_batches(frame._collect_as_arrow())


@contextlib.contextmanager
def settings(session, **changes):
    names = {name.replace("_", "."): value for name, value in changes.items()}
    for name, value in names.items():
        session.conf.set(name, value)
    try:
        yield
    finally:
        for name in names:
            session.conf.unset(name)


def routes(session, names):
    return settings(session, spark_tensorspan_routes=names)


def needs_spark_4(session):
    import pytest

    if session.version < "4":
        pytest.skip("pyspark 3.5 doesn't have this type")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
