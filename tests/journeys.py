"""A synthetic log, in which users mostly go on to the next item, and the metrics of a ranking, written out."""

import math

import numpy as np
import pyarrow as pa

ITEMS = 40
EVENTS = {"user": "user", "item": "item", "time": "at", "length": 6}
NEXT = {
    "data": {"events": EVENTS},
    "split": {"last": 2},
    "model": {"embedding_dim": 16, "recall_at": [3, 10]},
    "optimizer": {"learning_rate": 0.01},
    "train": {"epochs": 8, "patience": 0},
}


def journeys(users=400, seed=0):
    """Each user's items. The first user ends on one that nobody else has."""
    rng = np.random.default_rng(seed)
    steps = [np.where(rng.random(n) < 0.85, 1, rng.integers(ITEMS, size=n)) for n in rng.integers(1, 20, users)]
    found = {f"u{user}": ((rng.integers(ITEMS) + np.cumsum(own)) % ITEMS).tolist() for user, own in enumerate(steps)}
    return found | {"u0": [1, 2, 3, 4, 5, 6, 999]}


def log_of(by_user, start=0):
    rows = [
        {"user": user, "item": item, "at": at}
        for user, items in by_user.items()
        for at, item in enumerate(items, start)
    ]
    return pa.Table.from_pylist(rows).take(np.random.default_rng(0).permutation(len(rows)))


def metrics_of(lists, wanted, k, candidates=ITEMS):
    """Both are by user."""
    found = []
    for user, items in wanted.items():
        ranks = [rank for rank, item in enumerate(lists[user][:k], 1) if item in items]
        ideal = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(items), k) + 1))
        gain = sum(1 / math.log2(rank + 1) for rank in ranks)
        found.append([len(ranks) / len(items), gain / ideal, 1 / ranks[0] if ranks else 0])
    shown = {item for user in wanted for item in lists[user][:k]}
    values = [*np.mean(found, axis=0), len(shown) / candidates]
    return {f"{name}@{k}": value for name, value in zip(("recall", "ndcg", "mrr", "coverage"), values, strict=True)}


def lists_of(table, user="user", item="item"):
    lists = {}
    for row in sorted(table.to_pylist(), key=lambda row: row["rank"]):
        lists.setdefault(row[user], []).append(row[item])
    return lists
