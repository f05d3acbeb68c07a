"""A numeric label. The model is trained on its standardized values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tensorspan import bridge

from ..._artifacts.records import AnyClasses, Link
from ..._base.console import Console
from ..._config.settings import Label
from ..metrics import regression
from ..metrics.metric import Metric, RowCount, Scores
from .target import Labels, Target

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss


class Regression(Target):
    meaning = "value"
    export_dtype = "float64"  # A prediction may be near 1.7e9, where float32 has steps of 128.
    metric_table: ClassVar[dict[str, type[Metric]]] = {
        "rmse": regression.Rmse,
        "mae": regression.Mae,
        "r2": regression.R2,
        "rows": RowCount,
    }
    default_monitor = "rmse"
    label_dtype = "float64"

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> None:
        return None

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], parent: Target | None) -> None:
        """Standardize by the weighted mean and deviation of a sample of labels. A warm start keeps its parent's."""
        if parent is not None:
            self.link = parent.link
            return
        sample = labels()
        weights = self.sampled_weights(train)
        is_counted = ~np.isnan(sample)
        if weights is not None:
            is_counted &= weights > 0
        if not is_counted.any():
            return
        if weights is not None:
            weights = weights[is_counted] / weights.max()
        mean = float(np.average(sample[is_counted], weights=weights))
        variance = float(np.average((sample[is_counted] - mean) ** 2, weights=weights))
        self.link = Link(scale=math.sqrt(variance) or 1.0, shift=mean)

    def loss(self) -> Loss:
        from tensorspan import models

        return models.squared_loss

    def mean_loss(self, scores: Scores) -> float:
        return float(scores["rmse"] / self.link.scale) ** 2

    def loss_labels(self, labels: np.ndarray) -> np.ndarray:
        return ((labels - self.link.shift) / self.link.scale).astype(np.float32)
