"""The synthetic tables that the Spark benchmarks share, and the session that they run in."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tensorspan.bridge import Tensor
from tensorspan.jobs._io.session import spark_for

PARTITIONS = 8
FLOATS, INTS = [f"f{i}" for i in range(13)], [f"c{i}" for i in range(26)]


def tabular(rows: int, rng: np.random.Generator) -> pa.Table:
    floats = {name: rng.standard_normal(rows, np.float32) for name in FLOATS}
    ints = {name: rng.integers(0, 10 ** (1 + i % 6), rows, np.int32) for i, name in enumerate(INTS)}
    return pa.table({"label": rng.integers(0, 2, rows, np.int32)} | floats | ints)


def arrays(rows: int, rng: np.random.Generator) -> pa.Table:
    return pa.table(
        {"x": pa.ListArray.from_arrays(np.arange(rows + 1) * 128, rng.standard_normal(rows * 128, np.float32))}
    )


def images(rows: int, rng: np.random.Generator) -> pa.Table:
    fixed = pa.Array.from_buffers(pa.binary(3072), rows, [None, pa.py_buffer(rng.bytes(rows * 3072))])
    return pa.table({"x": fixed.cast(pa.binary())})


def mixed(rows: int, rng: np.random.Generator) -> pa.Table:
    """A tenth of every column is null."""

    def nulls() -> np.ndarray:
        return rng.random(rows) < 0.1

    def words(distinct: int) -> pa.Array:
        vocabulary = pa.array([rng.bytes(rng.integers(2, 13)).hex() for _ in range(distinct)])
        return vocabulary.take(pa.array(rng.integers(0, distinct, rows), mask=nulls()))

    def lists(longest: int, dtype: str) -> pa.Array:
        missing = nulls()
        offsets = np.append(0, np.cumsum(np.where(missing, 0, rng.integers(0, longest + 1, rows)))).astype(np.int32)
        return pa.ListArray.from_arrays(
            offsets, rng.integers(0, 10**5, offsets[-1]).astype(dtype), mask=pa.array(missing)
        )

    floats = {name: pa.array(rng.standard_normal(rows, np.float32), mask=nulls()) for name in FLOATS[:4]}
    ints = {name: pa.array(rng.integers(0, 10**6, rows), mask=nulls()) for name in INTS[:4]}
    texts = {"city": words(1000), "query": words(50_000)}
    return pa.table(floats | ints | texts | {"history": lists(40, "int32"), "weights": lists(10, "float32")})


MIXED_SPEC = {name: Tensor(fill=0) for name in (*FLOATS[:4], *INTS[:4])} | {
    "city": Tensor(ragged=True, fill=""),
    "query": Tensor(ragged=True, fill=""),
    "history": Tensor(ragged=True),
    "weights": Tensor(ragged=True),
}


def mixed_by_hand(table: pa.Table) -> dict[str, np.ndarray]:
    out = {name: table[name].fill_null(0).to_numpy() for name in (*FLOATS[:4], *INTS[:4])}
    for name in ("city", "query"):
        text = table[name].combine_chunks()
        offsets = np.frombuffer(text.buffers()[1], np.int32, len(text) + 1)
        out[name] = np.frombuffer(text.buffers()[2], np.uint8, offsets[-1])
        out[f"{name}_offsets"] = offsets
    for name in ("history", "weights"):
        lists = table[name].combine_chunks()
        out[name] = lists.flatten().to_numpy()
        out[f"{name}_offsets"] = lists.offsets.to_numpy()
    return out


def tabular_by_hand(table: pa.Table) -> dict[str, np.ndarray]:
    out = {"label": table["label"].to_numpy()}
    for key, names in (("numbers", FLOATS), ("ids", INTS)):
        out[key] = np.concatenate([np.asarray(batch.to_tensor()) for batch in table.select(names).to_batches()])
    return out


def arrays_by_hand(table: pa.Table) -> dict[str, np.ndarray]:
    return {"x": np.concatenate([chunk.flatten().to_numpy() for chunk in table["x"].chunks]).reshape(-1, 128)}


def images_by_hand(table: pa.Table) -> dict[str, np.ndarray]:
    chunks = [np.frombuffer(chunk.buffers()[2], np.uint8, len(chunk) * 3072) for chunk in table["x"].chunks]
    return {"x": np.concatenate(chunks).reshape(-1, 32, 32, 3)}


class Case(NamedTuple):
    make: Callable[[int, np.random.Generator], pa.Table]
    rows: int
    spec: Any
    from_arrow: Callable[[pa.Table], dict[str, np.ndarray]]
    from_pandas: Callable[[Any], dict[str, np.ndarray]]


CASES = {
    "tabular": Case(
        tabular,
        2_000_000,
        {"label": Tensor(), "numbers": Tensor(FLOATS), "ids": Tensor(INTS)},
        tabular_by_hand,
        lambda df: {"label": df["label"].to_numpy(), "numbers": df[FLOATS].to_numpy(), "ids": df[INTS].to_numpy()},
    ),
    "arrays": Case(arrays, 600_000, None, arrays_by_hand, lambda df: {"x": np.stack(df["x"].to_numpy())}),
    "images": Case(
        images,
        160_000,
        {"x": Tensor(shape=(32, 32, 3))},
        images_by_hand,
        lambda df: {"x": np.frombuffer(b"".join(df["x"]), np.uint8).reshape(-1, 32, 32, 3)},
    ),
    "mixed": Case(mixed, 1_500_000, MIXED_SPEC, mixed_by_hand, lambda df: mixed_by_hand(pa.Table.from_pandas(df))),
}


@contextlib.contextmanager
def session() -> Iterator[tuple[Any, str]]:
    """The session that the commands start, on two cores, and a scratch folder."""
    warnings.filterwarnings("ignore", module="pyspark")
    with spark_for([], "local[2]") as spark, tempfile.TemporaryDirectory() as folder:
        spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
        spark.conf.set("spark.sql.files.openCostInBytes", 128 << 20)  # a partition for each file
        yield spark, folder


def write_parquet(folder: str, name: str, make: Callable[[int, np.random.Generator], pa.Table], rows: int) -> list[str]:
    paths = [f"{folder}/{name}-{part}.parquet" for part in range(PARTITIONS)]
    for part, path in enumerate(paths):
        pq.write_table(make(rows // PARTITIONS, np.random.default_rng(part)), path)
    return paths


def race(routes: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: bool = True) -> dict[str, float]:
    """Median seconds. The routes take turns, forwards and backwards, after a round that warms the JIT."""
    times: dict[str, list[float]] = {name: [] for name in routes}
    for number in range(warm_up + rounds):
        for name in reversed(list(routes)) if number % 2 else routes:
            start = time.perf_counter()
            routes[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[-rounds:]) for name, values in times.items()}


def peak_growth(action: Callable[[], object]) -> tuple[int, Any]:
    """How far this process's own memory, without the page cache, rose during `action`, and its result."""
    process, done = psutil.Process(), threading.Event()

    def own() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    peak = before = own()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, own())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = action()
        return max(peak, own()) - before, result
    finally:
        done.set()
        watcher.join()
