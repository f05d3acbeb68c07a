"""The peers of `recommend.py`. Each is tuned on the validation events, and fitted on the training events alone.

On the test, each one gets the validation events as history, as our model does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from _logs import Split, history_before, matrix_of, ndcg_of_scores
from scipy import linalg
from threadpoolctl import threadpool_limits

Settings = dict[str, float]

# Each search begins at the setting that is listed with the values.
EASE_GRID = {"penalty": (300, (10, 30, 100, 300, 1000, 3000, 10_000))}
DECAYS = (0.4, 0.6, 0.8, 0.9, 0.95, 1.0)
IMPLICIT_GRID = {
    "regularization": (30, (1, 3, 10, 30, 100, 300)),
    "alpha": (10, (1, 3, 10, 30, 100)),
    "factors": (64, (32, 64, 128, 256, 512)),
}
SPARK_GRID = {
    "regParam": (0.1, (0.01, 0.03, 0.1, 0.3, 1.0)),
    "alpha": (3, (0.3, 1, 3, 10, 30)),
    "rank": (32, (16, 32, 64, 128)),
}


class Result(NamedTuple):
    settings: Settings
    test_ndcgs: list[float]  # by seed


def climb(grid: Mapping[str, tuple[float, Sequence[float]]], score: Callable[..., float]) -> Settings:
    """Move one setting after another along its values, for as long as the validation score rises."""
    cached = functools.cache(score)
    best = {name: start for name, (start, _) in grid.items()}
    for name, (start, values) in grid.items():
        index = values.index(start)
        for direction in (values[index + 1 :], values[:index][::-1]):
            for value in direction:
                if cached(**best | {name: value}) <= cached(**best):
                    break
                best[name] = value
            if best[name] != start:
                break
    return best


def ease(data: Split) -> Result:
    """Fit EASE (Steck, 2019), and weight each item of a history by a decay to the power of its age. It has no seed."""
    events = matrix_of(data.train, data.shape)
    gram = events.T @ events
    best: dict[str, Any] = {"ndcg": -1}

    def ndcg(weights: np.ndarray, decay: float, name: str) -> float:
        histories = matrix_of(history_before(data, name), data.shape, decay)
        return ndcg_of_scores(lambda users: histories[users] @ weights, data, name)

    def validate(penalty: float) -> float:
        weights = gram.toarray()
        weights[np.diag_indices_from(weights)] += penalty
        weights = np.ascontiguousarray(linalg.inv(weights, overwrite_a=True, assume_a="pos"))
        weights /= -np.diag(weights).copy()
        np.fill_diagonal(weights, 0)
        score, decay = max((ndcg(weights, decay, "valid"), decay) for decay in DECAYS)
        if score > best["ndcg"]:
            best.update(ndcg=score, decay=decay, weights=weights)
        return score

    settings = climb(EASE_GRID, validate)
    return Result(settings | {"decay": best["decay"]}, [ndcg(best["weights"], best["decay"], "test")])


def implicit_als(data: Split, seeds: Sequence[int]) -> Result:
    from implicit.cpu.als import AlternatingLeastSquares

    def fit(seed: int, **settings: float) -> np.ndarray:
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(**settings, iterations=10, random_state=seed)
            model.fit(matrix_of(data.train, data.shape), show_progress=False)
        return model.item_factors

    def ndcg(items: np.ndarray, settings: Settings, name: str) -> float:
        return _fold_in(data, name, items, settings["alpha"], lambda events: settings["regularization"])

    return _tuned(IMPLICIT_GRID, fit, ndcg, seeds)


def spark_als(spark: Any, data: Split, seeds: Sequence[int]) -> Result:
    from pyspark.ml.recommendation import ALS

    ratings = spark.createDataFrame(data.train[["user", "item"]].assign(rating=1.0))

    def fit(seed: int, **settings: float) -> np.ndarray:
        model = ALS(implicitPrefs=True, numUserBlocks=2, numItemBlocks=2, seed=seed, **settings).fit(ratings)
        rows = model.itemFactors.toPandas()
        items = np.zeros((data.shape[1], model.rank), np.float32)
        items[rows["id"]] = np.stack(rows["features"])
        return items

    def ndcg(items: np.ndarray, settings: Settings, name: str) -> float:
        # Spark's confidence is 1 + alpha, and its penalty grows with the user's events.
        return _fold_in(data, name, items, 1 + settings["alpha"], lambda events: settings["regParam"] * events)

    return _tuned(SPARK_GRID, fit, ndcg, seeds)


def _tuned(grid: Any, fit: Callable[..., np.ndarray], ndcg: Callable[..., float], seeds: Sequence[int]) -> Result:
    fit = functools.cache(fit)
    best = climb(grid, lambda **settings: ndcg(fit(seeds[0], **settings), settings, "valid"))
    return Result(best, [ndcg(fit(seed, **best), best, "test") for seed in seeds])


def _fold_in(data: Split, name: str, items: np.ndarray, confidence: float, penalty: Callable[[int], float]) -> float:
    """Solve ALS's equations for each user's history, with the items' factors fixed, and return the NDCG."""
    histories = matrix_of(history_before(data, name), data.shape)
    eigenvalues, basis = np.linalg.eigh(items.T @ items)
    rotated = items @ basis

    def factors(user: int) -> np.ndarray:
        # By Woodbury's identity, the system has the size of the history, and not that of the factors.
        own = rotated[histories.indices[histories.indptr[user] : histories.indptr[user + 1]]]
        scaled = own / (eigenvalues + penalty(len(own)))
        system = np.eye(len(own)) + (confidence - 1) * own @ scaled.T
        return np.linalg.solve(system, np.full(len(own), confidence)) @ scaled

    return ndcg_of_scores(lambda users: np.array([factors(user) for user in users], np.float32) @ rotated.T, data, name)
