"""Ways out of Spark, from Parquet to NumPy, in one session with the same settings.

python benchmarks/convert.py [tabular] [arrays] [images]
"""

from __future__ import annotations

import collections
import shutil
import sys
from typing import Any

import numpy as np
from _report import table
from _tables import CASES, Case, race, session, write_parquet

from tensorspan import bridge


def measure(frame: Any, case: Case, folder: str) -> dict[str, float]:
    def materialize() -> None:
        collections.deque(bridge.materialize(frame, f"{folder}/dataset", case.spec).batches(4096), 0)
        shutil.rmtree(f"{folder}/dataset")

    ours, theirs = bridge.to_numpy(frame, case.spec), case.from_arrow(frame.toArrow())
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    del ours, theirs
    return race(
        {
            "Spark's `noop` scan": lambda: frame.write.format("noop").mode("overwrite").save(),
            "`toPandas`": lambda: case.from_pandas(frame.toPandas()),
            "`toArrow`, then NumPy": lambda: case.from_arrow(frame.toArrow()),
            "`to_numpy`": lambda: bridge.to_numpy(frame, case.spec),
            "`stream`": lambda: collections.deque(bridge.stream(frame, case.spec, batch_size=4096), 0),
            "`materialize` and one full read": materialize,
        }
    )


def main(names: list[str]) -> None:
    seconds = {}
    with session() as (spark, folder):
        for name in names:
            paths = write_parquet(folder, name, CASES[name].make, CASES[name].rows)
            seconds[name] = measure(spark.read.parquet(*paths), CASES[name], folder)

    def cell(name: str, route: str) -> str:
        times = seconds[name]
        return f"{CASES[name].rows / times[route] / 1e6:.3f} ({times['`toArrow`, then NumPy'] / times[route]:.2f}x)"

    table(
        ["million rows a second", *names],
        [[route, *(cell(name, route) for name in names)] for route in seconds[names[0]]],
    )


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
