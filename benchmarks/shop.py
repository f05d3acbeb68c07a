"""New items, new users and daily warm starts, on MovieLens 100k.

    python benchmarks/shop.py FOLDER [items] [users] [daily] [growth] [--seeds N ...]

FOLDER has u.data, u.item and u.user. docs/benchmarks.md says where they come from.
"""

from __future__ import annotations

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _logs import EVENTS, K, movielens_log, ndcg_of_lists
from _report import table
from _tables import session
from scipy import sparse
from sklearn.metrics import roc_auc_score

from tensorspan import jobs

DAYS = 7
DAY_SHARE = 0.02
GENRES = 19


def films_of(data: Path) -> pd.DataFrame:
    rows = pd.read_csv(data / "u.item", sep="|", encoding="latin-1", header=None)
    genres = [[f"g{index}" for index in np.flatnonzero(flags)] for flags in rows.iloc[:, -GENRES:].to_numpy()]
    return pd.DataFrame({"item": rows[0], "year": pd.to_datetime(rows[2], format="%d-%b-%Y").dt.year, "genres": genres})


def a_fifth(ids: pd.Series, seed: int) -> np.ndarray:
    distinct = np.unique(ids)
    return np.sort(np.random.default_rng(seed).choice(distinct, len(distinct) // 5, replace=False))


def trained(spark: Any, log: pd.DataFrame, out: str, seed: int, **tables: pd.DataFrame) -> jobs.Run:
    data = {"events": EVENTS} | {key: spark.createDataFrame(rows) for key, rows in tables.items()}
    return jobs.train(spark.createDataFrame(log), out, {"data": data, "split": {"last": 0.2}, "train": {"seed": seed}})


def mean_auc(scores: pd.DataFrame, events: pd.DataFrame) -> float:
    """Average each user's AUC. `scores` has a row for each user, and a column for each hidden film."""
    by_user = events[events["user"].isin(scores.index)].groupby("user")["item"]
    return float(np.mean([roc_auc_score(scores.columns.isin(own), scores.loc[user]) for user, own in by_user]))


def lightfm_scores(known: pd.DataFrame, films: pd.DataFrame, hidden: np.ndarray, seed: int) -> pd.DataFrame:
    """Fit LightFM on the films' genres and years. The loss and the features were chosen on the split of seed 0."""
    from lightfm import LightFM

    films = films.set_index("item")
    genres = films["genres"].str.join("|").str.get_dummies()
    content = pd.concat([genres, pd.get_dummies(films["year"] // 10), pd.get_dummies(films["year"].clip(1992))], axis=1)
    seen = pd.crosstab(known["user"], known["item"])
    model = LightFM(no_components=32, loss="warp", random_state=seed)
    model.fit(
        sparse.coo_matrix(seen), item_features=sparse.csr_matrix(content.loc[seen.columns], dtype=float), epochs=15
    )
    biases, vectors = model.get_item_representations(sparse.csr_matrix(content.loc[hidden], dtype=np.float32))
    return pd.DataFrame(model.user_embeddings @ vectors.T + biases, seen.index, hidden)


def items(spark: Any, folder: str, data: Path, seed: int) -> dict[str, float]:
    """Hide all events of a fifth of the films. Their rows come only after the training, as those of new films do."""
    log = movielens_log(data / "u.data")
    films = films_of(data)
    hidden = a_fifth(log["item"], seed)
    is_hidden = log["item"].isin(hidden)
    is_new = films["item"].isin(hidden)
    with_features = trained(spark, log[~is_hidden], f"{folder}/features", seed, items=films[~is_new])
    ids_only = trained(spark, log[~is_hidden], f"{folder}/ids", seed)
    lists = with_features.recommend({"user": log["user"][~is_hidden].unique()}, films[is_new], k=len(hidden))
    scores = lists.to_pandas().pivot(index="user", columns="item", values="score")
    return {
        "AUC among the hidden films": mean_auc(scores, log[is_hidden]),
        "the same by LightFM": mean_auc(lightfm_scores(log[~is_hidden], films, hidden, seed), log[is_hidden]),
        "NDCG@10 on the other films": with_features.metrics["test"]["ndcg@10"],
        "the same without side features": ids_only.metrics["test"]["ndcg@10"],
    }


def users(spark: Any, folder: str, data: Path, seed: int) -> dict[str, float]:
    """Hide all events of a fifth of the users. Every film that such a user has rated is relevant."""
    log = movielens_log(data / "u.data")
    people = pd.read_csv(data / "u.user", sep="|", names=["user", "age", "gender", "occupation", "zip"]).drop(
        columns="zip"
    )
    hidden = a_fifth(log["user"], seed)
    is_hidden = log["user"].isin(hidden)
    run = trained(spark, log[~is_hidden], f"{folder}/run", seed, users=people)
    ours = run.recommend({"user": hidden}, k=K).to_pandas().groupby("user")["item"].agg(list)
    popular = dict.fromkeys(hidden, log["item"][~is_hidden].value_counts().index[:K])
    return {
        "NDCG@10 for users without events": ndcg_of_lists(ours, log[is_hidden]),
        "the same by the most popular films": ndcg_of_lists(popular, log[is_hidden]),
    }


def daily(spark: Any, folder: str, data: Path, seed: int) -> dict[str, float]:
    """Each user's last fifth is the test. Of the other events, the newest come as seven days of 2% each."""
    log = movielens_log(data / "u.data")
    is_test = log.groupby("user").cumcount(ascending=False) < log.groupby("user")["item"].transform("size") // 5
    known = log[~is_test]
    edges = [round(len(known) * (1 - DAY_SHARE * days)) for days in range(DAYS, -1, -1)]
    start = time.perf_counter()
    whole = trained(spark, known, f"{folder}/whole", seed)
    whole_seconds = time.perf_counter() - start
    first = run = trained(spark, known[: edges[0]], f"{folder}/day-0", seed)
    start = time.perf_counter()
    for day in range(1, DAYS + 1):
        run = jobs.train(
            spark.createDataFrame(known[edges[day - 1] : edges[day]]), f"{folder}/day-{day}", init_from=run
        )
    day_seconds = (time.perf_counter() - start) / DAYS
    histories = known.groupby("user")["item"].agg(list).rename("history").reset_index()

    def ndcg(run: jobs.Run) -> float:
        lists = run.recommend(histories, k=K).to_pandas().groupby("user")["item"].agg(list)
        return ndcg_of_lists(lists, log[is_test])

    return {
        "NDCG@10 after seven warm starts": ndcg(run),
        "the same from one training on the whole log": ndcg(whole),
        "the same before the warm starts": ndcg(first),
        "seconds for a day": day_seconds,
        "seconds for the whole log": whole_seconds,
    }


def growth(spark: Any, folder: str, data: Path, seed: int) -> dict[str, float]:
    """Time one epoch, with the ETL and the refit, on two synthetic logs and then on the same day after each."""
    item = f"pmod(xxhash64(user, {seed}) % 5000 + at * 7, 5000) AS item"
    config = {"data": {"events": EVENTS}, "train": {"epochs": 1, "seed": seed}}
    day = spark.range(10_000).selectExpr("id % 2000 AS user", "20 + id DIV 2000 AS at").selectExpr("*", item)
    seconds = {}
    for users in (12_500, 125_000):
        log = spark.range(20 * users).selectExpr("id DIV 20 AS user", "id % 20 AS at").selectExpr("*", item)
        start = time.perf_counter()
        parent = jobs.train(log, f"{folder}/{users}", config)
        middle = time.perf_counter()
        jobs.train(day, f"{folder}/{users}-day", init_from=parent)
        seconds[f"seconds for a log of {20 * users:,} events"] = middle - start
        seconds[f"seconds for 10,000 more after those {20 * users:,}"] = time.perf_counter() - middle
    return seconds


if __name__ == "__main__":
    parts = {"items": items, "users": users, "daily": daily, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])  # Seed 0 served to choose settings.
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with session() as (spark, scratch):
        for name in arguments.parts:
            found = [parts[name](spark, f"{scratch}/{name}-{s}", arguments.data, s) for s in arguments.seeds]
            by_title = {title: [own[title] for own in found] for title in found[0]}
            rows = [
                [title, f"{np.mean(own):.4g}", ", ".join(f"{v:.4g}" for v in own)] for title, own in by_title.items()
            ]
            table(["", "mean", "by seed"], rows)
