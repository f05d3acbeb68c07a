"""Warn when rows have far more or fewer missing values than training had, or far more unseen ones."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tensorspan.bridge.features import Crossed, LabelMean, Transform
from tensorspan.bridge.internal import COVERAGE_COUNTS

from .._artifacts.records import FeatureCoverage
from .._artifacts.run import StoredRun
from .._base.console import Console

MIN_DRIFT = 0.1  # the smallest difference between two shares that counts as drift
NOISE_MARGIN = 2.0  # Divided by the square root of the row count, this is at least four standard errors of any share.
MAX_SHOWN_FINDINGS = 10


def gaps_of(transform: Transform, counts: np.ndarray) -> dict[str, FeatureCoverage]:
    """Turn the `counts` of a `CoverageCounter` into each feature's shares of missing, unseen and newly added values."""
    coverage = {}
    for name, feature_counts in zip(transform.features, counts.reshape(-1, len(COVERAGE_COUNTS)).tolist(), strict=True):
        rows, missing, values, unseen, added = feature_counts
        coverage[name] = FeatureCoverage(missing / max(rows, 1), unseen / max(values, 1), added / max(values, 1))
    return coverage


def warn_of_counted_drift(run: StoredRun, counts: np.ndarray, console: Console) -> None:
    """Warn of drift, given the `counts` of a `CoverageCounter`. Do nothing if it counted no rows."""
    if rows := int(counts.flat[COVERAGE_COUNTS.index("rows")]):
        warn_of_drift(run, gaps_of(run.transform, counts), rows, console)


def warn_of_drift(run: StoredRun, coverage: Mapping[str, FeatureCoverage], rows: int, console: Console) -> None:
    """Warn of the features whose `coverage`, measured on `rows` rows, differ widely from those in training."""
    threshold = MIN_DRIFT + NOISE_MARGIN / math.sqrt(max(rows, 1))
    findings: dict[tuple[str, str], str] = {}
    for name, trained in run.record.data.gaps.items():
        feature = run.transform.features[name]
        column = feature.column or name
        current = coverage[name]
        unseen = current.unseen + current.added
        if abs(current.missing - trained.missing) >= threshold and not isinstance(feature, Crossed | LabelMean):
            finding = f"{column!r} is missing in {current.missing:.0%} of the rows, against {trained.missing:.0%}"
            findings.setdefault((column, "missing"), finding)
        if unseen - trained.unseen >= threshold:
            finding = f"{unseen:.0%} of the values of {column!r} are unseen, against {trained.unseen:.0%}"
            findings.setdefault((column, "unseen"), finding)
    if findings:
        more = f"; and {len(findings) - MAX_SHOWN_FINDINGS:,} more" if len(findings) > MAX_SHOWN_FINDINGS else ""
        shown = "; ".join(list(findings.values())[:MAX_SHOWN_FINDINGS])
        console.warn(
            f"these rows are unlike those that {run.folder.shown} was trained on: "
            f"{shown}{more}. Check how those columns are made and spelled."
        )
