"""Estimators for `pyspark.ml`. A saved pipeline names these classes, so they stay in this module."""

from __future__ import annotations

from ._base.errors import require

require("spark")

from ._assembly.targets.registry import stored_target
from ._spark_ml.params import ClassifierParams
from ._spark_ml.scoring import Classes, class_count
from ._spark_ml.stages import StageEstimator, StageModel

__all__ = ["TensorspanClassifier", "TensorspanClassifierModel", "TensorspanRegressor", "TensorspanRegressorModel"]


class TensorspanClassifierModel(StageModel, ClassifierParams):
    """`transform` adds the vectors `rawPrediction`, of logits, and `probability`, and the class as `prediction`."""

    _OUTPUTS = ("rawPredictionCol", "probabilityCol", "predictionCol")

    @property
    def numClasses(self) -> int:
        """The size of those vectors: the count in the label's metadata, or else its highest class plus one."""
        return self._declared_classes or class_count(stored_target(self.run._stored))

    def _classes(self) -> Classes:
        return Classes(self.numClasses, self._given("thresholds"))


class TensorspanRegressorModel(StageModel):
    """`transform` adds the double `prediction`."""

    _OUTPUTS = ("predictionCol",)


class TensorspanClassifier(StageEstimator[TensorspanClassifierModel], ClassifierParams):
    """`jobs.train` as a stage of a `Pipeline`, for a label of 0, 1, 2 and so on. `explainParams()` lists its keywords.

    `featuresCol` is a vector or a list of plain columns, and `config` has any setting that no Param has.
    """

    _MODEL = TensorspanClassifierModel


class TensorspanRegressor(StageEstimator[TensorspanRegressorModel]):
    """As `TensorspanClassifier`, for a label that is a quantity."""

    _MODEL = TensorspanRegressorModel
