"""Compare `run.contributions` with shap's `KernelExplainer`, on the same model and the same background rows."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
import pandas as pd

from tensorspan import jobs
from tensorspan.jobs._assembly.inputs import Inputs

EXPLAINED_ROWS = 20
MAX_EXACT_COLUMNS = 10
REFERENCE_ORDERS = 256  # With more columns than that, this many orders stand in for the exact values.
SAMPLES = (12, 16, 24, 32, 42, 52, 62, 100, 150, 200, 300, 450, 700, 1000, 1500, 2200, 3300, 5000, 7500, 11000)


def raw_background(folder: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Find rows that have the features of the run's background."""
    transform = jobs.load(folder).transform
    encoded = Inputs(transform).pack(transform.apply(rows))
    stored = np.load(folder / "background.npz")
    matrix, wanted = (np.column_stack([arrays["ids"], arrays["numbers"]]) for arrays in (encoded, stored))
    places = {row.tobytes(): place for place, row in enumerate(matrix)}
    return rows.iloc[[places[row.tobytes()] for row in wanted]]


def compare_with_shap(folder: Path, rows: pd.DataFrame, requests: pd.DataFrame) -> list[list[object]]:
    """Give shap the fewest samples with which its error is as small as ours. An error is relative, in the L2 norm."""
    import shap

    run = jobs.load(folder)
    run.warm_up()
    columns = run.transform.columns
    both = pd.concat([raw_background(folder, rows), requests[:EXPLAINED_ROWS]])[columns]
    # shap takes numbers, so it gets each cell's index among its column's values.
    codes, values = zip(*(pd.factorize(both[name]) for name in columns), strict=True)
    background, explained = np.split(np.column_stack(codes).astype(float), [len(both) - EXPLAINED_ROWS])

    def logits(coded: np.ndarray) -> np.ndarray:
        cells = {
            name: own.take(coded[:, index].astype(int))
            for index, (name, own) in enumerate(zip(columns, values, strict=True))
        }
        probabilities = run.predict(pd.DataFrame(cells))
        return np.log(probabilities / (1 - probabilities))

    def ours(source: pd.DataFrame, **options: int) -> np.ndarray:
        return run.contributions(source, **options).to_pandas().to_numpy()[:, 1:]

    def theirs(samples: int) -> np.ndarray:
        np.random.seed(0)
        return explainer.shap_values(explained, nsamples=samples, l1_reg=False, silent=True)

    def error(found: np.ndarray) -> float:
        return float(np.linalg.norm(found - reference) / np.linalg.norm(reference))

    explainer = shap.KernelExplainer(logits, background)
    if len(columns) <= MAX_EXACT_COLUMNS:
        reference = theirs(2 ** len(columns))  # It then takes every coalition.
    else:
        reference = ours(requests[:EXPLAINED_ROWS], orders=REFERENCE_ORDERS, seed=1)

    start = time.perf_counter()
    our_error = error(ours(requests[:500])[:EXPLAINED_ROWS])
    our_rate = 500 / (time.perf_counter() - start)
    for samples in (samples for samples in SAMPLES if samples >= 2 * len(columns)):
        start = time.perf_counter()
        their_error = error(theirs(samples))
        their_rate = EXPLAINED_ROWS / (time.perf_counter() - start)
        if their_error <= our_error:
            break
    return [
        [len(columns), f"{our_error:.1%}", our_rate, samples, f"{their_error:.1%}", their_rate, our_rate / their_rate]
    ]
