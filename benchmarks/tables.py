"""Default jobs on public tables, beside default CatBoost and LightGBM on the same rows.

    python benchmarks/tables.py FOLDER [--holdout N] [--seeds N] [TABLE ...]

FOLDER has the files that benchmarks/_public_tables.py names. Each side gets four fifths of a table, of which it keeps a
tenth to stop early, and is judged by the last fifth. For choosing settings, --holdout judges by the Nth fifth of the
first part, and reads neither the test rows nor the untouched tables.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
from _public_tables import LABEL, TABLES
from _report import table
from pyspark.sql import SparkSession

from tensorspan import jobs

PATIENCE = 50  # in trees
MAX_TREES = 2000  # LightGBM's default of 100 would end most trainings before early stopping does.
CALIBRATION_BINS = 10


class Problem(NamedTuple):
    task: str
    known: pd.DataFrame
    judged: pd.DataFrame


class Score(NamedTuple):
    loss: float
    calibration_error: float
    seconds: float


def problem_of(name: str, folder: Path, holdout: int | None) -> Problem:
    frame = TABLES[name].read(folder)
    known, judged = frame[: len(frame) * 4 // 5], frame[len(frame) * 4 // 5 :]
    if holdout is not None:
        is_held = np.arange(len(known)) % 5 == holdout
        known, judged = known[~is_held], known[is_held]
    return Problem(TABLES[name].task, known, judged)


def score(problem: Problem, predicted: np.ndarray, seconds: float) -> Score:
    """Score predicted numbers, or probabilities `(n, classes)`."""
    labels = problem.judged[LABEL].to_numpy()
    if problem.task == "regression":
        return Score(np.sqrt(np.mean((predicted - labels) ** 2)), np.nan, seconds)
    log_loss = -np.log(predicted[np.arange(len(labels)), labels].clip(1e-15)).mean()
    confidence = predicted.max(axis=1)
    excess = confidence - (predicted.argmax(axis=1) == labels)
    bins = np.array_split(excess[np.argsort(confidence)], CALIBRATION_BINS)
    return Score(log_loss, np.mean([abs(part.mean()) for part in bins]), seconds)


def ours(problem: Problem, seed: int) -> Score:
    """The time is that of the whole job, from a Parquet file to a stored run, in a running Spark session."""
    config = {"data": {"label": LABEL, "task": problem.task}, "split": {"test": 0}, "train": {"seed": seed}}
    with tempfile.TemporaryDirectory() as folder:
        problem.known.to_parquet(f"{folder}/rows.parquet", index=False)
        start = time.perf_counter()
        run = jobs.train(f"{folder}/rows.parquet", f"{folder}/run", config)
        seconds = time.perf_counter() - start
        predicted = run.predict(problem.judged)
    if problem.task == "binary":
        predicted = np.column_stack([1 - predicted, predicted])
    elif problem.task == "multiclass":
        predicted = predicted["probability"]
    return score(problem, predicted, seconds)


def trees(problem: Problem, seed: int) -> tuple[Score, Score]:
    """Score CatBoost and LightGBM, each with its own handling of categories. The seed picks the rows to stop by."""
    rows = pd.concat([problem.known.sample(frac=1, random_state=seed), problem.judged])
    labels = rows.pop(LABEL).to_numpy()
    categories = [name for name in rows if rows[name].dtype.kind not in "iuf"]
    rows = rows.assign(**{name: rows[name].fillna("?").astype("category") for name in categories})
    known = len(problem.known)
    stop = rows[: known // 10], labels[: known // 10]
    train = rows[known // 10 : known], labels[known // 10 : known]
    is_regression = problem.task == "regression"

    def scored(model, **options) -> Score:
        start = time.perf_counter()
        model.fit(*train, eval_set=[stop], **options)
        seconds = time.perf_counter() - start
        predict = model.predict if is_regression else model.predict_proba
        return score(problem, predict(rows[known:]), seconds)

    cat = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
    light = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
    return (
        scored(
            cat(random_seed=seed, verbose=0, allow_writing_files=False),
            cat_features=categories,
            early_stopping_rounds=PATIENCE,
        ),
        scored(
            light(random_state=seed, n_estimators=MAX_TREES, verbose=-1),
            callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        ),
    )


def compare(name: str, problem: Problem, seeds: int) -> tuple[float, list[str]]:
    """Return our mean loss over the better peer's, and the line to print."""
    scores = np.mean([(ours(problem, seed), *trees(problem, seed)) for seed in range(seeds)], axis=0)
    own, cat, light = (Score(*row) for row in scores)
    ratio = own.loss / min(cat.loss, light.loss)
    line = [name, problem.task, f"{len(problem.known) + len(problem.judged):,}"]
    line += [f"{side.loss:,.5g}" for side in (own, cat, light)]
    line.append(f"{ratio:.3f}")
    line.append("" if problem.task == "regression" else f"{own.calibration_error:.3f} / {cat.calibration_error:.3f}")
    line.append(f"{own.seconds:.0f} / {cat.seconds:.0f}")
    return ratio, line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--holdout", type=int, choices=range(5))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    spark = SparkSession.builder.master("local[2]").config("spark.driver.host", "127.0.0.1").getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    for title, untouched in (("Tables of development", False), ("Untouched tables", True)):
        names = [name for name in arguments.tables or TABLES if TABLES[name].untouched == untouched]
        if not names or (untouched and arguments.holdout is not None):
            continue
        results = []
        for name in names:
            results.append(compare(name, problem_of(name, arguments.folder, arguments.holdout), arguments.seeds))
            print(*results[-1][1], sep="  ", flush=True)
        ratios, lines = zip(*results, strict=True)
        print(f"\n{title}: geometric mean {np.exp(np.log(ratios).mean()):.3f}, highest {max(ratios):.3f}")
        header = ["table", "task", "rows", "ours", "CatBoost", "LightGBM", "over the better"]
        table([*header, "calibration error, ours / CatBoost", "seconds, ours / CatBoost"], list(lines))
