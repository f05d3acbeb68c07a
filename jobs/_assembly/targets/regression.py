"""A numeric label. The model is trained on its standardized values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from tensorspan import bridge

from ..._artifacts.records import AnyClasses, Link
from ..._base.console import Console
from ..._config.settings import Label
from ..inputs import Arrays
from .target import Labels, Scores, Target, ratio_or_nan, weights_of

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss


class Regression(Target):
    meaning = "value"
    monitors: ClassVar[dict[str, Literal["lowest", "highest"]]] = {"rmse": "lowest", "mae": "lowest"}
    label_dtype = "float64"

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> None:
        return None

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], earlier: Target | None) -> None:
        """Standardize by the weighted mean and deviation of a sample of labels. A warm start keeps its parent's."""
        if earlier is not None:
            self.link = earlier.link
            return
        sample = labels()
        weights = self.sampled_weights(train)
        is_counted = ~np.isnan(sample) if weights is None else ~np.isnan(sample) & (weights > 0)
        if is_counted.any():
            sample_weights = None if weights is None else weights[is_counted] / weights.max()
            mean = float(np.average(sample[is_counted], weights=sample_weights))
            variance = float(np.average((sample[is_counted] - mean) ** 2, weights=sample_weights))
            self.link = Link(scale=math.sqrt(variance) or 1.0, shift=mean)

    def loss(self) -> Loss:
        from tensorspan import models

        return models.squared_loss

    def mean_loss(self, scores: Scores) -> float:
        return float(scores["rmse"] / self.link.scale) ** 2

    def taught(self, labels: np.ndarray) -> np.ndarray:
        return ((labels - self.link.shift) / self.link.scale).astype(np.float32)

    def score(self, observed: Arrays) -> Scores:
        labels = observed["label"]
        weights = weights_of(observed)

        def mean(values: np.ndarray) -> float:
            return ratio_or_nan((values * weights).sum(), weights.sum())

        errors = self.predicted(observed) - labels
        counted = labels[weights > 0]
        is_constant = len(counted) > 0 and counted.min() == counted.max()
        return {
            "rmse": math.sqrt(mean(errors**2)),
            "mae": mean(np.abs(errors)),
            "r2": 0.0 if is_constant else 1 - ratio_or_nan(mean(errors**2), mean((labels - mean(labels)) ** 2)),
            "rows": len(labels),
        }
