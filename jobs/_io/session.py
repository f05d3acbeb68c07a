"""Find or start the Spark session that a job runs in."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

from tensorspan.bridge._base.memory import GIB, available
from tensorspan.bridge._base.spark import is_dataframe, session_setting

from .._base.errors import JobError, require
from .files import is_sql
from .java import ADVICE, java_home
from .spark_errors import SHIP_ADVICE as SHIP_ADVICE
from .spark_errors import as_job_errors, first_line
from .staging import SMALL_BYTES

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Spark's generated code for a wide table is too long for the JIT's default limit, and would be interpreted.
JVM_OPTIONS = (
    "-XX:-DontCompileHugeMethods -XX:+UseParallelGC "
    "-Darrow.enable_unsafe_memory_access=true -Darrow.enable_null_check_for_get=false"
)


@contextlib.contextmanager
def spark_for(sources: Sequence[object], master: str | None, slots: int = 1) -> Iterator[SparkSession]:
    """Yield the session of a DataFrame in `sources`, else the active one, else a new one that ends with the block.

    Spark's errors in the block become `JobError`. Without a `master`, a new session has at least `slots` task slots.
    """
    require("spark")
    from pyspark.sql import SparkSession

    existing = next((source.sparkSession for source in sources if is_dataframe(source)), None)
    with contextlib.suppress(Exception):  # `active` raises if there is no session.
        existing = existing or SparkSession.active()
    with contextlib.ExitStack() as stack, as_job_errors():
        if existing is None:
            reads_tables = any(isinstance(source, str) and is_sql(source) for source in sources)
            if threading.current_thread() is threading.main_thread():  # pyspark never restores the Ctrl-C handler.
                stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
            existing = _start(master, reads_tables, slots)
            stack.callback(existing.stop)
        elif master is not None and master != session_setting(existing, "spark.master"):
            raise JobError(
                f"a Spark session is running, so master={master!r} can't apply. Stop it, or leave master out."
            )
        yield existing


def start_quickly_for(data: str | None) -> None:
    """If the data is a small file, turn off the JVM's optimizing compiler, which wouldn't pay off in time.

    This sets an environment variable, so it is for a process that runs only one job.
    """
    if data and os.path.isfile(data) and os.path.getsize(data) <= SMALL_BYTES:
        os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1")


def end_jvm() -> None:
    """Free the memory of a JVM that this process launched. No session can start afterwards."""
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    if process := getattr(getattr(context, "_gateway", None), "proc", None):
        process.stdin.close()  # The JVM exits when its stdin closes.
        process.wait()


def _start(master: str | None, reads_tables: bool, slots: int) -> SparkSession:
    from pyspark.sql import SparkSession

    builder = SparkSession.builder
    # Under spark-submit or Spark Connect, keep the settings that were given.
    if os.environ.keys() & {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"}:
        return (builder.master(master) if master else builder).getOrCreate()
    if master and master.startswith("sc://"):
        return builder.remote(master).getOrCreate()
    if (home := java_home()) is None:
        raise JobError(ADVICE)
    cores = os.cpu_count() or 1
    if not master:
        master = f"local[{max(slots, cores)}]" if slots > 1 else "local[*]"
    settings: dict[str, Any] = {"spark.driver.defaultJavaOptions": JVM_OPTIONS, "spark.ui.showConsoleProgress": "false"}
    environment = {"JAVA_HOME": str(home)}
    if master.startswith("local"):
        settings |= {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.sql.shuffle.partitions": str(4 * cores),
        }
        defaults = {
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_DRIVER_MEMORY": f"{int(min(max(available() / 3 / GIB, 1), 32))}g",
            "PYSPARK_PYTHON": sys.executable,
        }
        environment |= {name: value for name, value in defaults.items() if name not in os.environ}
    if reads_tables:  # Without a metastore, no table would outlive the process that made it.
        builder = builder.enableHiveSupport()
        settings["spark.driver.defaultJavaOptions"] += f" -Dderby.stream.error.file={os.devnull}"
    with _launching(environment) as log:
        try:
            return builder.master(master).appName("tensorspan").config(map=settings).getOrCreate()
        except Exception as error:
            log.seek(0)
            causes = re.findall(r"^.*(?:Exception|Error)\b.*$", log.read().decode(errors="replace"), re.MULTILINE)
            cause = causes[0] if causes else first_line(error)
            raise JobError(f"Spark didn't start with the master {master!r}: {cause}") from error


@contextlib.contextmanager
def _launching(environment: dict[str, str]) -> Iterator[IO[bytes]]:
    """Set environment variables for the JVM to inherit, and redirect its stderr to the log file that is yielded.

    Otherwise even the JVM's startup banner would go to the user's stderr.
    """
    before = {name: os.environ.get(name) for name in environment}
    path = os.environ.get("TENSORSPAN_SPARK_LOG")
    with open(path, "w+b") if path else tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.environ.update(environment)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
