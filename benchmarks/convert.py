"""Ways out of Spark, from Parquet to NumPy. All that one table shows ran in one session, in turns.

python benchmarks/convert.py [tabular] [arrays] [images] [mixed] [small] [cluster] [connect]
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from _report import fresh, table
from _tables import CASES, Case, race, session, write_parquet

from tensorspan import bridge
from tensorspan.jobs._io.session import JVM_OPTIONS

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # which has the servers

PEER = "`toArrow`, then NumPy"
ROUTES = "spark.tensorspan.routes"
ONLY_SPARK_KNOWS = "spark_partition_id() >= 0"  # a filter that keeps every row, at next to no cost
SMALL_ROWS = 1000

Calls = dict[str, Callable[[], object]]


def our_calls(frame: Any, case: Case, folder: str) -> Calls:
    def materialize() -> None:
        bridge.materialize(frame, f"{folder}/dataset", case.spec)
        shutil.rmtree(f"{folder}/dataset")

    ours = bridge.to_numpy(frame, case.spec)
    theirs = case.from_arrow(frame.toArrow())
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    return {
        "`to_numpy`": lambda: bridge.to_numpy(frame, case.spec),
        "`stream`": lambda: collections.deque(bridge.stream(frame, case.spec, batch_size=4096), 0),
        "`materialize`": materialize,
    }


def local_seconds(name: str) -> dict[str, float]:
    case = CASES[name]
    with session() as (spark, folder):
        paths = write_parquet(folder, name, case.make, case.rows)
        scanned = spark.read.parquet(*paths)
        calls: Calls = {
            "pyarrow's `read_table`": lambda: pq.read_table(paths),
            "Spark's `noop` sink": lambda: scanned.write.format("noop").mode("overwrite").save(),
            "`toPandas`, then NumPy": lambda: case.from_pandas(scanned.toPandas()),
            PEER: lambda: case.from_arrow(scanned.toArrow()),
        }
        for route, frame in (("scan", scanned), ("bulk", scanned.where(ONLY_SPARK_KNOWS))):
            assert bridge.explain(frame, case.spec).route == route
            calls |= {f"{call}, by {route}": run for call, run in our_calls(frame, case, folder).items()}
        return race(calls)


def small_milliseconds() -> list[list[object]]:
    with session() as (spark, folder):
        case = CASES["tabular"]
        paths = write_parquet(folder, "small", case.make, SMALL_ROWS)
        pandas_frame = pq.read_table(paths).to_pandas()
        large = write_parquet(folder, "large", case.make, 100 * SMALL_ROWS)
        makers = {
            "Parquet": lambda: spark.read.parquet(*paths),
            "Parquet, with a filter that only Spark knows": lambda: spark.read.parquet(*paths).where(ONLY_SPARK_KNOWS),
            "`limit`": lambda: spark.read.parquet(*large).limit(SMALL_ROWS),
            "`createDataFrame`": lambda: spark.createDataFrame(pandas_frame),
            "`range`": lambda: spark.range(SMALL_ROWS),
            "an aggregate": lambda: spark.range(10 * SMALL_ROWS).selectExpr(f"id % {SMALL_ROWS}").distinct(),
        }
        return [[name, *_race_on_new_frames(make)] for name, make in makers.items()]


def _race_on_new_frames(make: Callable[[], Any], rounds: int = 60) -> list[float]:
    """A DataFrame that has run keeps its plan and its shuffles, so each call gets a new one."""
    frames = [make() for _ in range(2 * (rounds + 1))]
    seconds = race({"theirs": lambda: frames.pop().toPandas(), "ours": lambda: bridge.to_numpy(frames.pop())}, rounds)
    return [1000 * seconds["theirs"], 1000 * seconds["ours"], seconds["theirs"] / seconds["ours"]]


@contextlib.contextmanager
def remote_session(kind: str, folder: Path) -> Iterator[Any]:
    from servers import connect_session, standalone
    from support import start_spark

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.memory": "4g",
        "spark.driver.maxResultSize": "2g",
        "spark.driver.extraJavaOptions": JVM_OPTIONS,
        "spark.executor.extraJavaOptions": JVM_OPTIONS,
        "spark.executor.memory": "2g",
        "spark.sql.files.openCostInBytes": str(128 << 20),
    }
    if kind == "connect":
        with connect_session(folder, settings) as spark:
            yield spark
    else:
        with standalone(folder, [{"SPARK_LOCAL_IP": "127.0.0.2"}]) as url, start_spark(url, settings) as spark:
            yield spark


def remote_speeds(kind: str) -> list[float]:
    """On the tabular table. The cluster's executors count as another host, so their rows pass the driver's JVM."""
    case = CASES["tabular"]
    with tempfile.TemporaryDirectory() as folder, remote_session(kind, Path(folder)) as spark:
        frame = spark.read.parquet(*write_parquet(folder, "tabular", case.make, case.rows)).where(ONLY_SPARK_KNOWS)
        ours = our_calls(frame, case, folder)

        def by_arrow(call: str) -> None:
            spark.conf.set(ROUTES, "arrow")
            ours[call]()
            spark.conf.unset(ROUTES)

        held = {f"{call} by arrow": functools.partial(by_arrow, call) for call in ("`to_numpy`", "`materialize`")}
        seconds = race({PEER: lambda: case.from_arrow(frame.toArrow())} | ours | held)
    return [seconds[PEER] / seconds[call] for call in [*ours, *held]]


def main(parts: list[str]) -> None:
    seconds = {name: fresh(local_seconds, name) for name in parts if name in CASES}
    if seconds:
        rows = [
            [call, *(f"{times[call]:.2f} ({times[PEER] / times[call]:.2f}x)" for times in seconds.values())]
            for call in next(iter(seconds.values()))
        ]
        table(["seconds (times the speed of `toArrow`)", *seconds], rows)
    if "small" in parts:
        table(["1,000 rows, in ms", "`toPandas`", "`to_numpy`", "speed-up"], fresh(small_milliseconds))
    if kinds := [kind for kind in ("cluster", "connect") if kind in parts]:
        calls = ["`to_numpy`", "`stream`", "`materialize`", "`to_numpy` by arrow", "`materialize` by arrow"]
        table(["times the speed of `toArrow`", *calls], [[kind, *fresh(remote_speeds, kind)] for kind in kinds])


if __name__ == "__main__":
    main(sys.argv[1:] or [*CASES, "small", "cluster", "connect"])
