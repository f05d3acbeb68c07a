"""Ways out of Spark to NumPy. The calls that a ratio compares run in one session, in turns.

    python benchmarks/convert.py [PART ...] [--table NAME]... [--rounds N]

The parts local, hdfs, small and connect run on the installed Spark. The parts parquet, delta, iceberg, orc, s3 and
cluster need Spark 4.0 with its connectors, which `make benchmark-connectors` sets up.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _storage
import pyarrow.parquet as pq
from _calls import PEER, Calls, our_calls, peer_call
from _report import fresh, table
from _tables import CASES, race, session, write_parquet

from tensorspan import bridge

ROUTES = "spark.tensorspan.routes"
ONLY_SPARK_KNOWS = "spark_partition_id() >= 0"  # keeps every row at next to no cost, and makes `bulk` go by rows
SMALL_ROWS = 1000
LAKES = ("parquet", "delta", "iceberg", "orc")
STORAGES = (*LAKES, "s3", "hdfs")


def storage_speeds(names: list[str], kinds: list[str], rounds: int) -> dict[str, dict[str, list[str]]]:
    """For each storage and table, give each call's speed as a multiple of the peer's on that same table."""
    cells: dict[str, dict[str, list[str]]] = {}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {} if kinds == ["hdfs"] else _storage.connector_settings(folder)
        spark = stack.enter_context(_storage.start("local[2]", settings))
        stores = {}
        if "s3" in kinds:
            stores["Parquet on S3"] = stack.enter_context(_storage.s3(Path(tempfile.mkdtemp(dir=folder)), spark))
        if "hdfs" in kinds:
            stores["Parquet on HDFS"] = stack.enter_context(_storage.hdfs(Path(tempfile.mkdtemp(dir=folder))))
        for name in names:
            case = CASES[name]
            paths = write_parquet(folder, name, case.make, case.rows)
            copies = ((title, _storage.uploaded(spark, paths, f"{uri}/{name}")) for title, uri in stores.items())
            for frames in (_storage.lake_frames(spark, name, paths, kinds), copies):
                for title, frame in frames:
                    calls = our_calls(frame, case, folder, is_ordered="Iceberg" not in title)
                    if title not in ("Delta", "Iceberg"):
                        del calls["`materialize`"]
                    for call in list(calls.values())[1:]:  # The check has warmed the peer and `to_numpy` up.
                        call()
                    seconds = race({PEER: peer_call(frame, case)} | calls, rounds, warm_up=False)
                    row = f"{title}, by {bridge.explain(frame, case.spec).route}"
                    cells.setdefault(row, {})[name] = [f"{seconds[PEER] / seconds[call]:.1f}" for call in calls]
                    print(name, row, *(f"{time:.2f}" for time in seconds.values()), file=sys.stderr)
    return cells


def local_seconds(name: str, rounds: int) -> dict[str, float]:
    case = CASES[name]
    with session() as (spark, folder):
        paths = write_parquet(folder, name, case.make, case.rows)
        scanned = spark.read.parquet(*paths)
        calls: Calls = {
            "pyarrow's `read_table`": lambda: pq.read_table(paths),
            "Spark's `noop` sink": lambda: scanned.write.format("noop").mode("overwrite").save(),
            "`toPandas`, then NumPy": lambda: case.from_pandas(scanned.toPandas()),
            PEER: peer_call(scanned, case),
        }
        for route, frame in (("scan", scanned), ("bulk", scanned.where(ONLY_SPARK_KNOWS))):
            assert bridge.explain(frame, case.spec).route == route
            calls |= {f"{call}, by {route}": run for call, run in our_calls(frame, case, folder).items()}
        return race(calls, rounds)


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


def cluster_speeds(rounds: int) -> list[list[object]]:
    """The tabular table as Delta, on a standalone cluster whose executor counts as another host."""
    from servers import standalone

    case = CASES["tabular"]
    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as folder, standalone(Path(folder), [{"SPARK_LOCAL_IP": "127.0.0.2"}]) as url:
        settings = _storage.connector_settings(folder)
        settings["spark.executor.extraClassPath"] = settings["spark.driver.extraClassPath"]
        with _storage.start(url, settings) as spark:
            paths = write_parquet(folder, "tabular", case.make, case.rows)
            _, frame = next(_storage.lake_frames(spark, "tabular", paths, ["delta"]))
            ours = our_calls(frame, case, folder)
            by_bulk = {f"{call} by bulk": functools.partial(_by_bulk, spark, run) for call, run in ours.items()}
            seconds = race({PEER: peer_call(frame, case)} | ours | by_bulk, rounds)
    for title, calls in (("Delta on a cluster, by scan", ours), ("the same, by bulk", by_bulk)):
        rows.append([title, *(seconds[PEER] / seconds[call] for call in calls)])
    return rows


def _by_bulk(spark: Any, call: Callable[[], object]) -> None:
    spark.conf.set(ROUTES, "bulk")
    call()
    spark.conf.unset(ROUTES)


def connect_speeds(rounds: int) -> list[list[object]]:
    from servers import connect_session

    case = CASES["tabular"]
    with tempfile.TemporaryDirectory() as folder, connect_session(Path(folder), _storage.SETTINGS) as spark:
        frame = spark.read.parquet(*write_parquet(folder, "tabular", case.make, case.rows))
        ours = our_calls(frame, case, folder)
        seconds = race({PEER: peer_call(frame, case)} | ours, rounds)
    return [["Parquet over Connect, by arrow", *(seconds[PEER] / seconds[call] for call in ours)]]


def main(parts: list[str], names: list[str], rounds: int) -> None:
    if "local" in parts:
        seconds = {name: fresh(local_seconds, name, rounds) for name in names}
        rows = [
            [call, *(f"{times[call]:.2f} ({times[PEER] / times[call]:.2f}x)" for times in seconds.values())]
            for call in next(iter(seconds.values()))
        ]
        table(["seconds (times the speed of `toArrow`)", *seconds], rows)
    if kinds := [kind for kind in STORAGES if kind in parts]:
        speeds = fresh(storage_speeds, names, kinds, rounds)
        rows = [[title, *(", ".join(cells.get(name, [])) for name in names)] for title, cells in speeds.items()]
        table(["`to_numpy`, `stream`, `materialize`", *names], rows)
    if "small" in parts:
        table(["1,000 rows, in ms", "`toPandas`", "`to_numpy`", "speed-up"], fresh(small_milliseconds))
    for part, measure in (("cluster", cluster_speeds), ("connect", connect_speeds)):
        if part in parts:
            table(["times the speed of `toArrow`", "`to_numpy`", "`stream`", "`materialize`"], fresh(measure, rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["local", "hdfs", "small", "connect"])
    parser.add_argument("--table", action="append", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    main(given.parts, given.table or list(CASES), given.rounds)
