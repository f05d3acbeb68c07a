"""Recommendations beside Spark's ALS and published figures, and the speed of `recommend`.

    python benchmarks/recommend.py speed
    python benchmarks/recommend.py movielens u.data
    python benchmarks/recommend.py beauty Beauty.txt

docs/benchmarks.md says where the files come from.
"""

from __future__ import annotations

import argparse
import itertools
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _report import table
from _tables import race, session
from pyspark.ml.recommendation import ALS

from tensorspan import jobs

EVENTS = {"user": "user", "item": "item", "time": "at"}
METRICS = ("recall@10", "ndcg@10", "mrr@10", "coverage@10")
K = 10
RANKS = (10, 20, 40)
PENALTIES = (0.03, 0.1, 0.3)
ALPHAS = (0.5, 2.0)
SIDE = 100_000
WIDTH = 64


def line(title: str, scores: dict[str, float]) -> list[str]:
    return [title, *(f"{scores[name]:.4f}" if name in scores else "" for name in METRICS)]


def ours(log: Any, folder: str, last: float, models: list[tuple[str, int]]) -> list[list[str]]:
    jobs.prepare(log, f"{folder}/data", {"data": {"events": EVENTS}, "split": {"last": last}})
    lines = []
    for name, seed in models:
        start = time.perf_counter()
        config = {"model": {"name": name}, "train": {"seed": seed, "refit": False}}  # The metrics come before it.
        metrics = jobs.train(f"{folder}/data", f"{folder}/{name}-{seed}", config).metrics
        took = f"epoch {metrics['best_epoch']}, {time.perf_counter() - start:.0f} s"
        lines.append(line(f"`{name}`, seed {seed} ({took})", metrics["test"]))
    return [*lines, line("the most popular items", metrics["popular"])]


def factors_of(frame: Any, count: int) -> np.ndarray:
    rows = frame.toPandas()
    factors = np.full((count, len(rows["features"][0])), np.nan)
    factors[rows["id"]] = np.stack(rows["features"])
    return factors


def als_scores(spark: Any, known: pd.DataFrame, seen: pd.DataFrame, wanted: pd.DataFrame, *settings: Any) -> Any:
    """By a plain sort, which shares no code with the product."""
    rank, penalty, alpha = settings
    options = {"implicitPrefs": True, "numUserBlocks": 2, "numItemBlocks": 2, "seed": 0}
    als = ALS(rank=rank, regParam=penalty, alpha=alpha, **options)
    model = als.fit(spark.createDataFrame(known[["user", "item"]].assign(rating=1.0)))
    items = factors_of(model.itemFactors, 1 + max(seen["item"].max(), wanted["item"].max()))
    scores = np.nan_to_num(factors_of(model.userFactors, 1 + known["user"].max()) @ items.T, nan=-np.inf)
    scores[seen["user"], seen["item"]] = -np.inf
    best = np.argsort(-scores, axis=1)[:, :K]
    coverage = len(np.unique(best[wanted["user"].unique()])) / known["item"].nunique()
    return ranking_scores(best, wanted) | {"coverage@10": coverage}


def ranking_scores(best: Any, wanted: pd.DataFrame) -> dict[str, float]:
    """Compute the metrics of `best`, which maps each user to their top ten."""
    gains = 1 / np.log2(np.arange(2, K + 2))
    found = []
    for user, own in wanted.groupby("user")["item"]:
        hits = np.isin(best[user], own)
        found.append([hits.sum() / len(own), gains @ hits / gains[: len(own)].sum(), max(hits / np.arange(1, K + 1))])
    return dict(zip(METRICS, np.mean(found, axis=0), strict=False))


def movielens_log(path: Path) -> pd.DataFrame:
    """Return the events in order, with ties broken at random, so that every tool splits them alike."""
    log = pd.read_csv(path, sep="\t", comment="#", names=["user", "item", "rating", "at"])
    log = log.sample(frac=1, random_state=0).sort_values("at", kind="stable")
    return log.assign(at=np.arange(len(log))).drop(columns="rating")


def movielens(spark: Any, folder: str, path: Path) -> None:
    log = movielens_log(path)
    from_end = log.groupby("user").cumcount(ascending=False)
    held = log.groupby("user")["item"].transform("size") // 5
    train, valid, test = (
        log[from_end >= 2 * held],
        log[(from_end >= held) & (from_end < 2 * held)],
        log[from_end < held],
    )
    grid = list(itertools.product(RANKS, PENALTIES, ALPHAS))
    best = max(grid, key=lambda settings: als_scores(spark, train, train, valid, *settings)["ndcg@10"])
    both = pd.concat([train, valid])
    title = "ALS, rank {}, regParam {}, alpha {}".format(*best)
    lines = [
        line(title, als_scores(spark, train, both, test, *best)),
        line("the same, fitted on the validation rows too", als_scores(spark, both, both, test, *best)),
    ]
    models = [("sasrec", 0), ("two_tower", 0)]
    table(["MovieLens 100k", *METRICS], ours(spark.createDataFrame(log), folder, 0.2, models) + lines)


def beauty_log(path: Path) -> pd.DataFrame:
    histories = [list(map(int, text.split())) for text in path.read_text().splitlines()]
    events = [(user, item, at) for user, *items in histories for at, item in enumerate(items)]
    return pd.DataFrame(events, columns=["user", "item", "at"])


def beauty(spark: Any, folder: str, path: Path) -> None:
    lines = ours(spark.createDataFrame(beauty_log(path)), folder, 1, [("sasrec", 0)])
    table(["Beauty", *METRICS], [*lines, line("SASRec, as published", {"recall@10": 0.0921, "ndcg@10": 0.0531})])


def speed(spark: Any, folder: str, _: None) -> None:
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
    parts = {"speed": speed, "movielens": movielens, "beauty": beauty}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("path", nargs="?", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with session() as (spark, folder):
        parts[arguments.part](spark, folder, arguments.path)
