"""Spark ML's conventions for classes: their count in a column's `ml_attr` metadata, and `thresholds`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pyspark.sql.types import StructField

from .._base.errors import JobError

ML_ATTR = "ml_attr"


def declared_classes(label: StructField) -> int | None:
    """Read the number of classes from a label's metadata, as `StringIndexer` writes it, or return None."""
    attribute = label.metadata.get(ML_ATTR, {})
    if attribute.get("type") == "binary":
        return 2
    if attribute.get("type") != "nominal":
        return None
    if "vals" in attribute:
        return len(attribute["vals"])
    return attribute.get("num_vals")


def prediction_metadata(classes: int | None) -> dict[str, Any]:
    """Build the metadata for a column of predicted classes or, without `classes`, of predicted numbers."""
    if classes is None:
        return {ML_ATTR: {}}
    return {ML_ATTR: {"type": "nominal", "num_vals": classes}}


def vector_metadata(size: int | None) -> dict[str, Any]:
    return {ML_ATTR: {"num_attrs": size}}


def check_thresholds(thresholds: Sequence[float], classes: int) -> None:
    if len(thresholds) != classes:
        raise JobError(f"thresholds has {len(thresholds)} entries, and there are {classes} classes. Give one for each.")
    if not all(0 <= threshold < math.inf for threshold in thresholds) or thresholds.count(0) > 1:
        raise JobError(f"thresholds must be above 0, except that one may be 0, and they are {list(thresholds)}.")


def classes_by_thresholds(probabilities: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """Pick for each row the class with the greatest probability divided by its threshold."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nanargmax(probabilities / np.asarray(thresholds), axis=1)
