"""Default jobs on events beside EASE and two ALS libraries, and the speed of `recommend`.

    python benchmarks/recommend.py speed
    python benchmarks/recommend.py FOLDER [LOG ...] [--tools TOOL ...]

FOLDER has the files that `LOGS` names. docs/benchmarks.md says where they come from.
"""

from __future__ import annotations

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _logs import EVENTS, K, latest_log, movielens_log, sequences_log, split, untimed_log
from _recommenders import Result, ease, implicit_als, spark_als
from _report import table
from _tables import race, session
from pyspark.ml.recommendation import ALS

from tensorspan import jobs

# Each log has its file, its reader and its `[split] last`. No default was chosen on the last two.
LOGS = {
    "movielens": ("u.data", movielens_log, 0.2),
    "beauty": ("Beauty.txt", sequences_log, 1),
    "lastfm": ("LastFM.txt", sequences_log, 0.2),
    "latest": ("ratings.csv", latest_log, 0.2),
    "toys": ("Toys_and_Games.txt", sequences_log, 1),
    "filmtrust": ("filmtrust.txt", untimed_log, 0.2),
}
TOOLS = ("ours", "ease", "implicit", "spark")
SEEDS = (0, 1, 2)
SIDE = 100_000
WIDTH = 64


def ours(spark: Any, log: pd.DataFrame, last: float, folder: str) -> Result:
    jobs.prepare(spark.createDataFrame(log), f"{folder}/data", {"data": {"events": EVENTS}, "split": {"last": last}})
    configs = [{"train": {"seed": seed, "refit": False}} for seed in SEEDS]  # The metrics come before the refit.
    runs = [jobs.train(f"{folder}/data", f"{folder}/{index}", config) for index, config in enumerate(configs)]
    return Result({"epochs": runs[0].metrics["best_epoch"]}, [run.metrics["test"]["ndcg@10"] for run in runs])


def accuracy(spark: Any, folder: str, data: Path, name: str, tools: list[str]) -> None:
    file, read, last = LOGS[name]
    log = read(data / file)
    sets = split(log, last)
    calls = {
        "ours": lambda: ours(spark, log, last, f"{folder}/{name}"),
        "ease": lambda: ease(sets),
        "implicit": lambda: implicit_als(sets, SEEDS),
        "spark": lambda: spark_als(spark, sets, SEEDS),
    }
    rows = []
    for tool in tools:
        start = time.perf_counter()
        settings, ndcgs = calls[tool]()
        by_seed = ", ".join(f"{ndcg:.4f}" for ndcg in ndcgs)
        rows.append([tool, f"{np.mean(ndcgs):.4f}", by_seed, str(settings), time.perf_counter() - start])
    table([name, "test NDCG@10", "by seed", "settings", "seconds for all fits"], rows)


def speed(spark: Any, folder: str) -> None:
    """Every user and item occurs, in a synthetic log. Both sides write all lists to the `noop` sink.

    `recommend` leaves each user's earlier items out, which ALS doesn't.
    """
    item = f"(id % {SIDE} + pmod(xxhash64(id DIV {SIDE}), {SIDE})) % {SIDE}"
    log = spark.range(0, 5 * SIDE, 1, 2).selectExpr(f"int(id % {SIDE}) AS user", f"int({item}) AS item", "id AS at")
    run = jobs.train(log, f"{folder}/run", {"data": {"events": EVENTS}, "train": {"epochs": 1}})
    als = ALS(rank=WIDTH, maxIter=1, implicitPrefs=True).fit(log.selectExpr("user", "item", "1.0F AS rating"))
    users = spark.range(0, SIDE, 1, 2).selectExpr("int(id) AS user")
    frames = {
        "`recommendForAllUsers`": lambda: als.recommendForAllUsers(K),
        "`recommend`": lambda: run.recommend(users, k=K),
        "`recommend`, with the log as `exclude`": lambda: run.recommend(users, k=K, exclude=log),
    }
    routes = {
        name: lambda make=make: make().write.format("noop").mode("append").save() for name, make in frames.items()
    }
    seconds = race(routes, rounds=1, warm_up=False)
    table(["", "seconds", "speed-up"], [[n, s, seconds["`recommendForAllUsers`"] / s] for n, s in seconds.items()])

    sample = log.where("user % 500 = 0").toPandas().sort_values("at").groupby("user")["item"].agg(list)
    scores = run.vectors({"history": sample.tolist()}, "user") @ run.vectors({"item": np.arange(SIDE)}, "item").T
    for own, items in zip(scores, sample, strict=True):
        own[items] = -np.inf
    found = run.recommend(users.where("user % 500 = 0"), k=K).orderBy("user", "rank").toPandas()["item"]
    agree = (found.to_numpy().reshape(-1, K) == np.argsort(-scores, axis=1, kind="stable")[:, :K]).all(axis=1)
    print(f"\n{agree.sum()} of {len(agree)} users' lists equal those of a brute-force sort.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("logs", nargs="*", default=list(LOGS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with session() as (spark, scratch):
        if arguments.folder == "speed":
            speed(spark, scratch)
        else:
            for name in arguments.logs:
                accuracy(spark, scratch, Path(arguments.folder), name, arguments.tools)
