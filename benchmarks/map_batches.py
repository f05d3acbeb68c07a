"""A jitted function on executors: `map_batches` beside Spark's `predict_batch_udf`, in turns in one session.

python benchmarks/map_batches.py [arrays] [images] [--delta]

With --delta the table is Delta, which needs what `make benchmark-connectors` sets up.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import _storage
import numpy as np
from _report import table
from _tables import CASES, race, session, write_parquet
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import FloatType

from tensorspan import bridge

BATCH = 1024
HIDDEN = 32
IMAGE = (32, 32, 3)
ONLY_SPARK_KNOWS = "spark_partition_id() >= 0"


def network(name: str) -> Callable[[np.ndarray], Any]:
    """One hidden layer, so that the way to the function counts, and not the function."""
    import jax

    rng = np.random.default_rng(0)
    width = 128 if name == "arrays" else np.prod(IMAGE)
    scale = np.sqrt(width) * (1 if name == "arrays" else 255)
    first = jax.device_put((rng.standard_normal((width, HIDDEN)) / scale).astype("float32"))
    second = jax.device_put(rng.standard_normal(HIDDEN, np.float32))
    return jax.jit(lambda x: jax.nn.relu(x.reshape(len(x), -1).astype("float32") @ first) @ second)


def ours(frame: Any, name: str) -> Any:
    def score(model: Any, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"score": model(batch["x"])}

    setup = functools.partial(network, name)
    return bridge.map_batches(frame, score, CASES[name].spec, returns="score float", batch_size=BATCH, setup=setup)


def theirs(frame: Any, name: str) -> Any:
    """It hands bytes over as Python objects, which one join turns into images."""

    def make() -> Callable[[np.ndarray], np.ndarray]:
        model = network(name)
        if name == "arrays":
            return lambda x: np.asarray(model(x))
        return lambda x: np.asarray(model(np.frombuffer(b"".join(x), np.uint8).reshape(-1, *IMAGE)))

    shapes: Any = [[128]] if name == "arrays" else None
    udf = predict_batch_udf(make, return_type=FloatType(), batch_size=BATCH, input_tensor_shapes=shapes)
    return frame.withColumn("score", udf("x"))


def transfer(frame: Any) -> Any:
    """The rows only reach Python, through Spark's own Arrow writer, and nothing comes back."""
    return frame.select("x").mapInArrow(lambda batches: (batch for batch in batches if not len(batch)), "score float")


def drain(frame: Any) -> None:
    frame.write.format("noop").mode("overwrite").save()


def rows_of(spark: Any, folder: str, name: str, as_delta: bool) -> list[list[object]]:
    case = CASES[name]
    rows: list[list[object]] = []
    paths = write_parquet(folder, name, case.make, case.rows)
    files = spark.read.parquet(*paths)
    plans = [("Parquet", files), ("another plan", files.where(ONLY_SPARK_KNOWS))]
    if as_delta:
        # Delta can't plan a write to the `noop` sink from a table that may have deletion vectors.
        spark.conf.set("spark.databricks.delta.properties.defaults.enableDeletionVectors", "false")
        plans = [next(_storage.lake_frames(spark, name, paths, ["delta"]))]
    for plan, frame in plans:
        scored = {"ours": ours(frame, name), "theirs": theirs(frame, name)}
        scores = [bridge.to_numpy(each, ["score"])["score"] for each in scored.values()]
        np.testing.assert_allclose(scores[0], scores[1], atol=1e-4)
        for kept, columns in (("all columns", "*"), ("the score", "score")):
            frames = {key: each.select(columns) for key, each in scored.items()} | {"transfer": transfer(frame)}
            seconds = race({key: functools.partial(drain, each) for key, each in frames.items()}, rounds=3)
            speed_up = seconds["theirs"] / seconds["ours"]
            rows.append([name, plan, kept, seconds["ours"], seconds["theirs"], speed_up, seconds["transfer"]])
    return rows


def main(names: list[str], as_delta: bool) -> None:
    with _storage.connector_session() if as_delta else session() as (spark, folder):
        spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 8 * BATCH)  # so the peer's batches are whole
        rows = [row for name in names for row in rows_of(spark, folder, name, as_delta)]
    titles = ["table", "from", "written", "`map_batches`, s", "`predict_batch_udf`, s", "speed-up"]
    table([*titles, "transfer to Python alone, s"], rows)


if __name__ == "__main__":
    main([name for name in sys.argv if name in CASES] or ["arrays", "images"], "--delta" in sys.argv)
