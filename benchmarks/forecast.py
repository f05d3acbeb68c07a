"""Forecast ETTh1's next 96 hours from the last 336, with a linear model, a GRU and an LSTM.

    python benchmarks/forecast.py ETTh1.csv

Each model's loss is chosen on the validation windows, with the first seed. Only that one meets the test windows.
"""

from __future__ import annotations

import functools
import sys
import tempfile
import time
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.csv
from _report import table

from tensorspan import bridge, jobs, models

PAST = 336
FUTURE = 96
DAY = 24
HIDDEN = 64
ENDS = {"train": 8640, "valid": 11520, "test": 14400}
PENALTIES = {"squared": jnp.square, "absolute": jnp.abs}
SEEDS = (0, 1, 2)


class Forecaster(eqx.Module):
    """Forecasts each series by itself, in units of its window's own mean and spread. A recurrent step reads a day."""

    recurrent: models.Recurrent | None
    head: models.MLP

    def __init__(self, cell: str, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.recurrent = None if cell == "linear" else models.Recurrent(DAY, HIDDEN, cell, key=first)
        self.head = models.MLP(PAST if cell == "linear" else HIDDEN, [], FUTURE, key=second)

    def __call__(self, batch: dict[str, Any]) -> jax.Array:
        past = batch["past"].swapaxes(1, 2)  # (n, series, hours)
        mean = past.mean(axis=2, keepdims=True)
        spread = jnp.sqrt(past.var(axis=2, keepdims=True) + 1e-5)
        features = ((past - mean) / spread).reshape(-1, PAST)
        if self.recurrent is not None:
            _, features = self.recurrent(features.reshape(-1, PAST // DAY, DAY))
        return (self.head(features).reshape(len(past), -1, FUTURE) * spread + mean).swapaxes(1, 2)


def loss(penalty: Any, model: Forecaster, batch: dict[str, Any], key: Any) -> jax.Array:
    return penalty(model(batch) - batch["future"]).mean(axis=(1, 2))


def mse(labels: np.ndarray, outputs: np.ndarray) -> float:
    return float(np.square(labels - outputs).mean(dtype="float64"))


def window_sets(file: str, folder: str) -> dict[str, bridge.Dataset]:
    """A set's forecasts lie within its own rows, and their inputs may reach back into the set before."""
    values = np.stack([column.to_numpy() for column in pyarrow.csv.read_csv(file).drop(["date"]).columns], axis=1)
    training = values[: ENDS["train"]]
    scaled = ((values - training.mean(axis=0)) / training.std(axis=0)).astype(np.float32)
    hours = bridge.materialize(pa.table({"x": list(scaled)}), folder)
    starts = [0, ENDS["train"] - PAST, ENDS["valid"] - PAST]
    return {
        name: hours.select(slice(start, end))
        .windows(PAST + FUTURE)
        .map(lambda batch, rng: {"past": batch["x"][:, :PAST], "future": batch["x"][:, PAST:]})
        for start, (name, end) in zip(starts, ENDS.items(), strict=True)
    }


def train(sets: dict[str, bridge.Dataset], cell: str, penalty: str, seed: int) -> jobs.Fitted:
    validation = {"valid": sets["valid"], "label": "future", "metrics": {"mse": mse}, "monitor": "mse", "mode": "min"}
    settings = {"epochs": 15, "patience": 3, "plateau_factor": 0.3, "batch_size": 128, "seed": seed}
    model = Forecaster(cell, jax.random.key(seed))
    optimizer = models.optimizer("adam", 0.003)
    return jobs.fit(
        model, functools.partial(loss, PENALTIES[penalty]), sets["train"], optimizer, **validation, **settings
    )


def valid_error(fitted: jobs.Fitted) -> float:
    return min(epoch["valid"]["mse"] for epoch in fitted.history)


def main(file: str) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        sets = window_sets(file, folder)
        for cell in ("linear", "gru", "lstm"):
            start = time.perf_counter()
            tried = {penalty: train(sets, cell, penalty, SEEDS[0]) for penalty in PENALTIES}
            penalty = min(tried, key=lambda name: valid_error(tried[name]))
            print(cell, {name: round(valid_error(fitted), 4) for name, fitted in tried.items()}, file=sys.stderr)
            fits = [tried[penalty], *(train(sets, cell, penalty, seed) for seed in SEEDS[1:])]
            seconds = (time.perf_counter() - start) / (len(PENALTIES) + len(SEEDS) - 1)
            errors = [mse(sets["test"][:]["future"], fitted.predict(sets["test"])) for fitted in fits]
            valid = np.mean(list(map(valid_error, fits)))
            by_seed = ", ".join(f"{error:.4f}" for error in errors)
            rows.append([cell, penalty, f"{valid:.4f}", f"{np.mean(errors):.4f}", by_seed, f"{seconds:.0f}"])
    table(["model", "loss", "validation MSE", "test MSE", "by seed", "seconds a fit"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
