"""`prepare` beside Spark ML's indexer and scaler, on ten times the rows, on a wide table, and from a cold start.

    python benchmarks/etl.py [PART ...] [--case CASE]... [--rounds N] [--peer FOLDER]

The parts are compare, growth, wide and cold. compare runs all rows of its table, or those that --case names, such as
parquet-zipf. For the last two parts, FOLDER holds another version of the package `tensorspan`, which takes turns with
this one. cold needs the bank file in TENSORSPAN_TEST_DATA.
"""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from _criteo import CATEGORIES, NUMBERS, criteo_shaped, spark_ml_pipeline
from _report import fresh, table
from _tables import peak_growth, race, session

from tensorspan import jobs

CONFIG = {"data": {"label": "label"}}
FILE_ROWS = 125_000
WIDTH = 2000
INPUTS = {
    "parquet": ("Parquet", 1_000_000),
    "csv": ("CSV", 1_000_000),
    "quoted": ("quoted CSV", 1_000_000),
    "small": ("Parquet", 10_000),
}
CASES = [f"{name}-{values}" for name in INPUTS for values in ("zipf", "uniform")]


def tables(rows: int, zipf: bool) -> Iterator[pa.Table]:
    for seed in range(-(-rows // FILE_ROWS)):
        yield criteo_shaped(min(rows, FILE_ROWS), np.random.default_rng(seed), zipf)


def written(folder: str, format: str, rows: int, zipf: bool) -> str:
    """A folder of Parquet files, or one CSV file. Quotes stand around all text, as R writes it."""
    path = Path(tempfile.mkdtemp(dir=folder))
    if format == "Parquet":
        for number, part in enumerate(tables(rows, zipf)):
            pyarrow.parquet.write_table(part, path / f"{number}.parquet")
        return str(path)
    quoting = "needed" if format == "quoted CSV" else "none"
    with open(path / "log.csv", "wb") as file:
        file.write(",".join(["label", *NUMBERS, *CATEGORIES]).encode() + b"\n")
        for part in tables(rows, zipf):
            pyarrow.csv.write_csv(part, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting))
    return str(path / "log.csv")


def ours(path: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        jobs.prepare(path, out, CONFIG)


def spark_ml(spark: Any, path: str) -> None:
    is_csv = path.endswith(".csv")
    frame = spark.read.csv(path, header=True, inferSchema=True) if is_csv else spark.read.parquet(path)
    with tempfile.TemporaryDirectory() as out:
        spark_ml_pipeline().fit(frame).transform(frame).select("label", "features").write.parquet(f"{out}/rows")


def compare(cases: list[str], rounds: int | None) -> None:
    """Both sides take turns in one session. Each gets one untimed round for each input format."""
    results = []
    warmed_up = set()
    with session() as (spark, folder):
        for case in cases:
            name, values = case.split("-")
            format, rows = INPUTS[name]
            path = written(folder, format, rows, zipf=values == "zipf")
            sides = {"ours": functools.partial(ours, path), "theirs": functools.partial(spark_ml, spark, path)}
            default_rounds = 2 if rows > FILE_ROWS else 5
            seconds = race(sides, rounds or default_rounds, warm_up=name not in warmed_up)
            warmed_up.add(name)
            title = f"{rows:,} rows of {format}, {'Zipf' if values == 'zipf' else 'uniform'}"
            results.append([title, seconds["ours"], seconds["theirs"], seconds["theirs"] / seconds["ours"]])
    table(["seconds", "`prepare`", "Spark ML", "speed-up"], results)


def at_size(rows: int, zipf: bool) -> tuple[float, float, float]:
    """Seconds, the rise of the driver's memory in MB, and the vocabularies' MB."""
    with session() as (_, folder):
        ours(written(folder, "Parquet", 250_000, zipf))
        path = written(folder, "Parquet", rows, zipf)
        started = time.perf_counter()
        peak, _ = peak_growth(lambda: jobs.prepare(path, f"{folder}/out", CONFIG))
        seconds = time.perf_counter() - started
        return seconds, peak / 1e6, sum(file.stat().st_size for file in Path(folder, "out/features").iterdir()) / 1e6


def growth() -> None:
    results = []
    for name, zipf in (("Zipf", True), ("uniform", False)):
        small, large = (fresh(at_size, rows, zipf) for rows in (1_000_000, 10_000_000))
        results += [[f"1M rows, {name}", *small, ""], [f"10M rows, {name}", *large, large[0] / small[0]]]
    table(["", "seconds", "extra driver memory, MB", "vocabularies' MB", "relative to 1M rows"], results)


def commands(title: str, arguments: list[str], peer: str | None, rounds: int) -> None:
    """Each in a new process, with its own JVM."""
    seconds: dict[str | None, list[float]] = {package: [] for package in (None, peer)}
    with tempfile.TemporaryDirectory() as folder:
        for package in [*seconds] * rounds:
            environment = os.environ | ({"PYTHONPATH": os.path.abspath(package)} if package else {})
            command = [sys.executable, "-m", "tensorspan.jobs", *arguments, "--out=out"]
            started = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            seconds[package].append(time.perf_counter() - started)
            shutil.rmtree(f"{folder}/out")
    own, other = (statistics.median(seconds[package]) for package in (None, peer))
    table(["", "seconds", "the peer's", "share"], [[title, own, *((other, own / other) if peer else ("", ""))]])


def wide(peer: str | None) -> None:
    rng = np.random.default_rng(0)
    numbers = {f"x{index}": rng.standard_normal(WIDTH) for index in range(WIDTH // 2)}
    texts = {f"c{index}": rng.choice(list("abcdefghij"), WIDTH) for index in range(WIDTH // 2)}
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.parquet.write_table(pa.table(numbers | texts | {"y": rng.random(WIDTH) < 0.3}), f"{folder}/in.parquet")
        commands("2,000 columns of 2,000 rows", ["prepare", f"{folder}/in.parquet", "--label=y"], peer, rounds=1)


def cold(peer: str | None) -> None:
    if not (data := os.environ.get("TENSORSPAN_TEST_DATA")):
        print("For the cold start, set TENSORSPAN_TEST_DATA to a folder with bank-additional-full.csv.gz.")
        return
    bank = os.path.abspath(f"{data}/bank-additional-full.csv.gz")
    commands("`train` on the bank file", ["train", bank, "--label=y", "--drop=duration"], peer, rounds=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--peer")
    given = parser.parse_args()
    parts = {
        "compare": functools.partial(compare, given.case or CASES, given.rounds),
        "growth": growth,
        "wide": functools.partial(wide, given.peer),
        "cold": functools.partial(cold, given.peer),
    }
    for name in given.parts or (["compare"] if given.case else parts):
        parts[name]()
