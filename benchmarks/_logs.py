"""Public event logs, their split, and ranking metrics by a plain sort that shares no code with the product."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

EVENTS = {"user": "user", "item": "item", "time": "at"}
K = 10
GAINS = 1 / np.log2(np.arange(2, K + 2))
USERS_AT_ONCE = 2048


class Split(NamedTuple):
    train: pd.DataFrame
    valid: pd.DataFrame
    test: pd.DataFrame
    shape: tuple[int, int]  # the numbers of users and of items


def in_order(log: pd.DataFrame) -> pd.DataFrame:
    """Number the events in order, with ties broken at random, so that every tool splits them alike."""
    log = log.sample(frac=1, random_state=0).sort_values("at", kind="stable")
    return log.assign(at=np.arange(len(log)))[["user", "item", "at"]]


def movielens_log(path: Path) -> pd.DataFrame:
    return in_order(pd.read_csv(path, sep="\t", comment="#", names=["user", "item", "rating", "at"]))


def latest_log(path: Path) -> pd.DataFrame:
    log = pd.read_csv(path, header=0, names=["user", "item", "rating", "at"])
    return in_order(log.assign(item=pd.factorize(log["item"])[0]))


def untimed_log(path: Path) -> pd.DataFrame:
    """Read ratings that have no times, and give them a random order."""
    log = pd.read_csv(path, sep=" ", names=["user", "item", "rating"]).drop_duplicates(["user", "item"])
    return in_order(log.assign(at=0))


def sequences_log(path: Path) -> pd.DataFrame:
    """Read a file in which a line has a user, and then their items in order."""
    histories = [list(map(int, text.split())) for text in path.read_text().splitlines()]
    events = [(user, item, at) for user, *items in histories for at, item in enumerate(items)]
    return pd.DataFrame(events, columns=["user", "item", "at"])


def split(log: pd.DataFrame, last: float) -> Split:
    """Hold out each user's last events, as `[split] last` does."""
    from_end = log.groupby("user").cumcount(ascending=False)
    lengths = log.groupby("user")["item"].transform("size")
    held = last if last >= 1 else np.floor(lengths * last + 1e-9)
    held = np.where(lengths > 2 * held, held, 0)
    parts = log[from_end >= 2 * held], log[(from_end >= held) & (from_end < 2 * held)], log[from_end < held]
    return Split(*parts, shape=(log["user"].max() + 1, log["item"].max() + 1))


def matrix_of(events: pd.DataFrame, shape: tuple[int, int], decay: float = 1.0) -> sparse.csr_matrix:
    """Return the matrix of users and items, in which an event counts `decay` to the power of its age."""
    events = events.sort_values("at")
    ages = events.groupby("user").cumcount(ascending=False)
    return sparse.csr_matrix((decay ** ages.to_numpy(float), (events["user"], events["item"])), shape, np.float32)


def ndcg_of_scores(scores_of: Callable[[np.ndarray], np.ndarray], data: Split, name: str) -> float:
    """Rank the items of training that a user hasn't had, for the set `name`. `scores_of` maps users to all scores."""
    wanted = getattr(data, name)
    seen = matrix_of(history_before(data, name), data.shape)
    is_unlearned = np.bincount(data.train["item"], minlength=data.shape[1]) == 0
    users = np.unique(wanted["user"])
    lists = {}
    for part in np.array_split(users, 1 + len(users) // USERS_AT_ONCE):
        scores = scores_of(part)
        scores[seen[part].nonzero()] = -np.inf
        scores[:, is_unlearned] = -np.inf
        best = np.argpartition(scores, -K, axis=1)[:, -K:]
        order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1)
        lists |= dict(zip(part, np.take_along_axis(best, order, axis=1), strict=True))
    return ndcg_of_lists(lists, wanted)


def history_before(data: Split, name: str) -> pd.DataFrame:
    return data.train if name == "valid" else pd.concat([data.train, data.valid])


def ndcg_of_lists(lists: Any, wanted: pd.DataFrame) -> float:
    """Compute the mean NDCG of `lists`, which maps each user to their top ten."""
    by_user = wanted.groupby("user")["item"].agg(set)
    gains = [GAINS @ [item in own for item in lists[user]] / GAINS[: len(own)].sum() for user, own in by_user.items()]
    return float(np.mean(gains))
