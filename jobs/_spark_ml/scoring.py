"""Add a run's predictions to a DataFrame, as the columns that Spark's evaluators read."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import CoverageCounter

from .._artifacts.run import StoredRun
from .._assembly.targets.multiclass import Multiclass
from .._assembly.targets.target import Target, linear
from .._base.errors import JobError
from .._inference.executors import score_on_executors
from .._inference.predict import feature_columns, kept_positions
from .classes import check_thresholds, classes_by_thresholds, prediction_metadata, vector_metadata
from .rows import table_of

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

PREDICTION_PARAM = "predictionCol"  # the only output that is a number; the others are vectors


class Classes(NamedTuple):
    """A classifier's number of classes, and its Param `thresholds` if that is set."""

    size: int
    thresholds: list[float] | None


def add_prediction_columns(
    run: StoredRun, frame: DataFrame, outputs: Mapping[str, str], classes: Classes | None
) -> DataFrame:
    """Score a DataFrame on the executors, and append the output columns.

    `outputs` maps each output Param to its column's name. As in Spark, a column with an empty name is left out.
    `classes` is None for a regressor.
    """
    outputs = {param: name for param, name in outputs.items() if name}
    if not outputs:
        return frame
    if len({name.lower() for name in outputs.values()}) < len(outputs):
        raise JobError(f"two output columns have the same name: {outputs}. Give each its own.")
    if classes and classes.thresholds is not None:
        check_thresholds(classes.thresholds, classes.size)
    table = table_of(frame)
    for param, name in outputs.items():
        # This raises if the input already has such a column.
        kept_positions(table, None, [name], f"Drop it, or set {param} to another name.")
    types = [pa.float64() if param == PREDICTION_PARAM else pa.list_(pa.float64()) for param in outputs]
    score_batch = functools.partial(_score_batch, list(outputs), classes)
    scores = score_on_executors(
        run, table.frame, table.frame.columns, feature_columns(run, table), score_batch, types, None
    )

    # `scores` has the input's columns, which get their metadata back, and then the results as r0, r1 and so on.
    kept = zip(scores.columns, frame.schema, strict=False)
    columns = [scores[name].alias(name, metadata=field.metadata) for name, field in kept]
    size = classes.size if classes else None
    for index, param in enumerate(outputs):
        result = scores[f"r{index}"]
        if param == PREDICTION_PARAM:
            columns.append(result.alias(f"r{index}", metadata=prediction_metadata(size)))
        else:
            columns.append(array_to_vector(result).alias(f"r{index}", metadata=vector_metadata(size)))
    return scores.select(*columns).toDF(*frame.columns, *outputs.values())


def class_count(target: Target) -> int:
    """Count a classifier's classes, from 0 to the highest one that it was trained on."""
    if isinstance(target, Multiclass):
        return int(max(target.class_values.to_pylist())) + 1
    return 2


def _score_batch(
    params: list[str],
    classes: Classes | None,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    coverage: CoverageCounter | None,
) -> list[pa.Array]:
    """Score one batch, and return an array for each of the output Params in `params`."""
    target = scorer.target
    outputs = scorer.forward(target.inputs.batch(scorer.stored(columns, start))).astype(np.float64)
    if classes is None:
        return [pa.array(target.values(outputs))]
    if isinstance(target, Multiclass):
        raw, probabilities = _multiclass_outputs(target, outputs, classes.size)
    else:
        raw, probabilities = _binary_outputs(target, outputs)
    if classes.thresholds is None:
        predicted = raw.argmax(axis=1)
    else:
        predicted = classes_by_thresholds(probabilities, classes.thresholds)
    results = {
        PREDICTION_PARAM: pa.array(predicted.astype(np.float64)),
        "rawPredictionCol": pa.FixedSizeListArray.from_arrays(raw.ravel(), raw.shape[1]),
        "probabilityCol": pa.FixedSizeListArray.from_arrays(probabilities.ravel(), raw.shape[1]),
    }
    return [results[param] for param in params]


def _binary_outputs(target: Target, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw predictions and the probabilities of a binary classifier, each `(n, 2)`."""
    margins = linear(target.link, outputs)
    positive = target.values(outputs)
    return np.column_stack([-margins, margins]), np.column_stack([1 - positive, positive])


def _multiclass_outputs(target: Multiclass, outputs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits and the probabilities, each `(n, size)`, with class i in column i.

    A class that the training rows lacked gets the probability 0.
    """
    logits = np.full((len(outputs), size), -np.inf)
    logits[:, target.class_values.to_numpy().astype(np.intp)] = outputs
    return logits, target.values(logits)
