"""What a float array teaches, beside the same numbers as columns, and what 768 floats a row cost.

python benchmarks/vectors.py
"""

from __future__ import annotations

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from _report import table
from _tables import race, session, write_parquet

from tensorspan import bridge, jobs

CONFIG = {"data": {"label": "y"}, "model": {"name": "deepfm"}}
ROWS = 100_000
WIDTHS = (192, 768)


def embedded(width: int, rows: int, rng: np.random.Generator) -> pa.Table:
    """The label follows one direction, and the product of two places."""
    x = rng.standard_normal((rows, width), np.float32)
    logits = 2 * x.sum(axis=1) / width**0.5 + x[:, 0] * x[:, 1]
    vectors = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * width, x.ravel())
    return pa.table({"x": vectors, "y": logits + rng.logistic(size=rows) > 0})


def learning(spark: Any, folder: str) -> None:
    frame = spark.read.parquet(*write_parquet(folder, "narrow", functools.partial(embedded, 32), 20_000))
    as_columns = frame.selectExpr("y", *(f"x[{place}] AS x{place}" for place in range(32)))
    later = embedded(32, 20_000, np.random.default_rng(2026))
    places = np.stack(later["x"].to_numpy()).T
    later = pa.table({"y": later["y"], "x": later["x"]} | {f"x{place}": own for place, own in enumerate(places)})
    results = []
    for name, source in (("one array", frame), ("32 columns", as_columns)):
        run = jobs.train(source, f"{folder}/{name}", CONFIG)
        results.append([name, run.evaluate(later)["auc"], run.metrics["examples_per_second"]])
    table(["20,000 rows of 32 floats", "AUC on new rows", "examples a second"], results)


def cost(spark: Any, folder: str, width: int) -> list[object]:
    paths = write_parquet(folder, f"wide{width}", functools.partial(embedded, width), ROWS)

    def into_a_new_folder(write: Any) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            write(spark.read.parquet(*paths), f"{out}/rows")

    writers = {
        "prepare": functools.partial(jobs.prepare, config=CONFIG),
        "copy": lambda frame, out: frame.write.parquet(out),
        "materialize": bridge.materialize,
    }
    seconds = race({name: functools.partial(into_a_new_folder, write) for name, write in writers.items()}, rounds=3)
    out = Path(folder, f"run{width}")
    run = jobs.train(spark.read.parquet(*paths), out, CONFIG | {"train": {"epochs": 1}})
    stored = sum(file.stat().st_size for file in out.glob("data/**/*.arrow"))
    return [width, *seconds.values(), stored / (ROWS * width * 4), run.metrics["examples_per_second"]]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with session() as (spark, folder):
        learning(spark, folder)
        header = ["floats a row", "`prepare`, s", "Spark's copy to Parquet, s", "`materialize`, s"]
        table([*header, "bytes stored / floats'", "examples a second"], [cost(spark, folder, n) for n in WIDTHS])
