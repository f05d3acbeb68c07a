"""Predictions for users that training never saw, and a warm start beside its parent, on MovieLens 100k.

    python benchmarks/unseen.py u.data [UNKNOWN_SHARE ...]

The label is a rating of 4 or more. By time, the first 60% of the ratings train the parent, the next 20% the warm start,
and the last 20% judge both. Figures are means of three seeds.
"""

from __future__ import annotations

import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
from _report import table
from pyspark.sql import SparkSession

from tensorspan import jobs

SEEDS = (0, 1, 2)


def measure(folder: str, later: pd.DataFrame, is_new: pd.Series, share: float | None, seed: int) -> list[float]:
    config = {"model": {"name": "deepfm"}, "train": {"seed": seed, "unknown_share": share}}
    parent = jobs.train(f"{folder}/first", f"{folder}/parent-{share}-{seed}", config)
    parent_folder = f"{folder}/parent-{share}-{seed}"
    child = jobs.train(f"{folder}/second.parquet", f"{folder}/child-{share}-{seed}", init_from=parent_folder)
    return [
        parent.metrics["test"]["auc"],
        parent.predict(later[is_new]).mean(),
        *(run.evaluate(later)[metric] for metric in ("auc", "logloss") for run in (parent, child)),
    ]


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    spark = SparkSession.builder.master("local[2]").config("spark.driver.host", "127.0.0.1").getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    log = pd.read_csv(sys.argv[1], sep="\t", comment="#", names=["user_id", "item_id", "rating", "at"])
    log = log.sort_values("at", kind="stable").assign(liked=lambda rows: rows["rating"] >= 4)
    first, second, later = (
        log[["user_id", "item_id", "liked"]][a:b] for a, b in ((0, 60_000), (60_000, 80_000), (80_000, None))
    )
    is_new = ~later["user_id"].isin(first["user_id"])
    print(f"{is_new.mean():.0%} of the last rows are of new users, who liked {later['liked'][is_new].mean():.3f}.")
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        first.to_parquet(f"{folder}/first.parquet", index=False)
        second.to_parquet(f"{folder}/second.parquet", index=False)
        jobs.prepare(f"{folder}/first.parquet", f"{folder}/first", {"data": {"label": "liked"}})
        for share in [*map(float, sys.argv[2:])] or [0.0, None]:
            found = np.array([measure(folder, later, is_new, share, seed) for seed in SEEDS])
            means = [f"{mean:.3f}" for mean in found.mean(axis=0)]
            means[1] += f" ({found[:, 1].min():.2f} to {found[:, 1].max():.2f})"
            lines.append(["default" if share is None else share, *means])
    header = [
        "`unknown_share`",
        "parent's test AUC",
        "its mean for new users",
        "last rows: parent's AUC",
        "warm start's",
    ]
    table([*header, "parent's log loss", "warm start's"], lines)
