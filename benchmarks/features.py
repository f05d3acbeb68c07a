"""Fitting and applying features beside Spark ML, a column of ten million values, and the time to score one record.

python benchmarks/features.py
"""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any

import numpy as np
from _criteo import CATEGORIES, NUMBERS, criteo_shaped, spark_ml_pipeline
from _report import table
from _tables import peak_growth, race, session, write_parquet

from tensorspan import jobs
from tensorspan.bridge import features

ROWS = 500_000
WANTED = {name: features.Numeric() for name in NUMBERS} | {name: features.Vocabulary() for name in CATEGORIES}


def drain(frame: Any) -> None:
    frame.write.format("noop").mode("overwrite").save()


def beside_spark_ml(frame: Any, title: str) -> None:
    pipeline = spark_ml_pipeline()
    fitted: dict[str, Any] = {}
    seconds = race(
        {
            "our fit": lambda: fitted.update(ours=features.fit(frame, WANTED)),
            "our transform": lambda: drain(fitted["ours"].apply(frame, keep=["label"])),
            "their fit": lambda: fitted.update(theirs=pipeline.fit(frame)),
            "their transform": lambda: drain(fitted["theirs"].transform(frame).select("label", "features")),
        },
        rounds=3,
    )
    ours, theirs = ([seconds[f"{side} fit"], seconds[f"{side} transform"]] for side in ("our", "their"))
    ours, theirs = [*ours, sum(ours)], [*theirs, sum(theirs)]
    speed_up = [b / a for a, b in zip(ours, theirs, strict=True)]
    table(
        [f"seconds, {title}", "fit", "transform", "both"],
        [["tensorspan", *ours], ["Spark ML", *theirs], ["speed-up", *speed_up]],
    )


def ten_million_values(spark: Any) -> None:
    frame, rows = spark.range(0, 11_000_000, 1, 8).selectExpr("hex(xxhash64(id % 10000000)) AS user"), []
    for title, feature in (("`min_count=2`", features.Vocabulary(min_count=2)), ("all", features.Vocabulary())):
        start = time.perf_counter()
        peak, transform = peak_growth(lambda feature=feature: features.fit(frame, {"user": feature}))
        rows.append([title, f"{transform.sizes['user'] - 3:,}", time.perf_counter() - start, peak / 1e6])
    table(["10M distinct values", "kept", "seconds", "driver's peak MB"], rows)


def one_record(frame: Any, folder: str) -> None:
    run = jobs.train(
        frame.limit(20_000),
        folder,
        {"data": {"label": "label"}, "features": WANTED, "model": {"name": "deepfm"}, "train": {"epochs": 1}},
    )
    times = []
    for record in criteo_shaped(1000, np.random.default_rng(99)).to_pylist():
        start = time.perf_counter()
        run.predict(record)
        times.append((time.perf_counter() - start) * 1000)
    table(
        ["one record", "median", "99th percentile"],
        [["ms", statistics.median(times[1:]), float(np.percentile(times[1:], 99))]],
    )


if __name__ == "__main__":
    with session() as (spark, folder):
        for title in ("Zipf", "uniform"):
            make = functools.partial(criteo_shaped, zipf=title == "Zipf")
            frame = spark.read.parquet(*write_parquet(folder, title, make, ROWS))
            beside_spark_ml(frame, title)
        ten_million_values(spark)
        one_record(frame, f"{folder}/run")
