"""Peak memory of the Python process, and tensors past 2 GiB. Each figure comes from a fresh process.

python benchmarks/memory.py [--delta]

With --delta the tables are Delta, which needs what `make benchmark-connectors` sets up.
"""

from __future__ import annotations

import collections
import functools
import sys
import time
from typing import Any

import _storage
import numpy as np
from _report import fresh, table
from _tables import CASES, peak_growth, session, write_parquet

from tensorspan import bridge

MB = 1e6
ROUTES = ("scan", "bulk", "arrow")
SIDE = 512  # the large tensors are images of 512 x 512 x 3 bytes


def in_memory(route: str, name: str, rows: int) -> float:
    case = CASES[name]
    with session() as (spark, folder):
        frame = spark.read.parquet(*write_parquet(folder, name, case.make, rows))
        bridge.to_numpy(frame.limit(1), case.spec)  # imports
        spark.conf.set("spark.tensorspan.routes", route)
        release()
        peak, arrays = peak_growth(lambda: bridge.to_numpy(frame, case.spec))
    return peak / sum(array.nbytes for array in arrays.values())


def streamed(route: str, times: int) -> float:
    case = CASES["arrays"]
    with session() as (spark, folder):
        frame = spark.read.parquet(*write_parquet(folder, "arrays", case.make, case.rows // 2) * times)
        bridge.to_numpy(frame.limit(1))
        spark.conf.set("spark.tensorspan.routes", route)
        return streaming_peak(frame)


def from_delta() -> list[list[Any]]:
    """Measure tables with 1% of their rows deleted. Delta starts slowly, so they share one process."""
    peaks: dict[str, list[Any]] = {route: [route] for route in ("scan", "bulk")}
    with _storage.connector_session() as (spark, folder):
        for name, case in CASES.items():
            *_, (_, frame) = _storage.lake_frames(
                spark, name, write_parquet(folder, name, case.make, case.rows), ["delta"]
            )
            for route, row in peaks.items():
                spark.conf.set("spark.tensorspan.routes", route)
                release()
                peak, arrays = peak_growth(functools.partial(bridge.to_numpy, frame, case.spec))
                row.append(peak / sum(array.nbytes for array in arrays.values()))
                del arrays
        paths = write_parquet(folder, "short", CASES["arrays"].make, CASES["arrays"].rows // 4)
        for times in (1, 10):
            *_, (_, frame) = _storage.lake_frames(spark, f"times_{times}", paths * times, ["delta"])
            for route, row in peaks.items():
                spark.conf.set("spark.tensorspan.routes", route)
                row.append(streaming_peak(frame))
    return list(peaks.values())


def streaming_peak(frame: Any) -> float:
    release()
    return peak_growth(lambda: collections.deque(bridge.stream(frame, batch_size=4096), 0))[0] / MB


def large(rows: int, whole: bool) -> list[Any]:
    """Image `i` is the byte `i % 100` throughout, and every byte is checked."""
    spec, seen = {"id": bridge.Tensor(), "image": bridge.Tensor(shape=(SIDE, SIDE, 3))}, 0

    def check(arrays: dict[str, np.ndarray]) -> None:
        nonlocal seen
        flat = arrays["image"].reshape(len(arrays["id"]), -1)
        expected = np.arange(seen, seen + len(flat)) % 100
        assert (flat.min(1) == expected).all() and (flat.max(1) == expected).all()
        seen += len(flat)

    with session() as (spark, _):
        image = f"CAST(repeat(char(id % 100), {SIDE * SIDE * 3}) AS BINARY) AS image"
        frame, start = spark.range(0, rows, 1, rows // 100).selectExpr("id", image), time.perf_counter()
        if whole:
            peak, _ = peak_growth(lambda: check(bridge.to_numpy(frame, spec)))
        else:
            peak, _ = peak_growth(lambda: collections.deque(map(check, bridge.stream(frame, spec, batch_size=32)), 0))
        assert seen == rows
        return [rows * SIDE * SIDE * 3 / 1e9, time.perf_counter() - start, peak / MB]


def release() -> None:
    """Memory that the allocators kept from writing the files would hide growth."""
    import ctypes

    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)


def main() -> None:
    trials = [(route, route, 1) for route in ROUTES] + [("scan, on half the rows", "scan", 2)]
    peaks = [
        [title, *(fresh(in_memory, route, name, case.rows // divisor) for name, case in CASES.items())]
        for title, route, divisor in trials
    ]
    table(["`to_numpy`, peak / result", *CASES], peaks)
    peaks = [[route, fresh(streamed, route, 1), fresh(streamed, route, 10)] for route in ROUTES]
    table(["`stream` of arrays, peak MB", "8 partitions", "80 partitions"], peaks)
    rows = [["`stream`", *fresh(large, 8000, False)], ["`to_numpy`", *fresh(large, 3000, True)]]
    table(["byte tensor", "GB", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    if "--delta" in sys.argv:
        table(["from Delta", *CASES, "`stream`, MB", "ten times the rows"], fresh(from_delta))
    else:
        main()
