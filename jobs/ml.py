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
    """A trained classifier, from `TensorspanClassifier.fit` or from `load`.

    `transform` adds the vector of logits `rawPrediction`, the vector `probability`, and the class as `prediction`.

    Args:
        **params: Values of Params, by name. `explainParams()` lists them.

    Raises:
        TypeError: If a keyword is not the name of a Param.
    """

    _OUTPUTS = ("rawPredictionCol", "probabilityCol", "predictionCol")

    @property
    def numClasses(self) -> int:
        """The number of classes: the count in the label's metadata, or else the highest class plus one."""
        return self._declared_classes or class_count(stored_target(self.run._stored))

    def _classes(self) -> Classes:
        return Classes(self.numClasses, self._given("thresholds"))


class TensorspanRegressorModel(StageModel):
    """A trained regressor, from `TensorspanRegressor.fit` or from `load`. `transform` adds the double `prediction`.

    Args:
        **params: Values of Params, by name. `explainParams()` lists them.

    Raises:
        TypeError: If a keyword is not the name of a Param.
    """

    _OUTPUTS = ("predictionCol",)


class TensorspanClassifier(StageEstimator[TensorspanClassifierModel], ClassifierParams):
    """A `Pipeline` stage that runs `jobs.train` on a label whose classes are 0, 1, 2 and so on.

    Args:
        **params: Values of Params, by name. `explainParams()` lists them. `featuresCol` is a vector column or a list of
            plain columns, and `config` takes any setting that has no Param.

    Raises:
        TypeError: If a keyword is not the name of a Param.
    """

    _MODEL = TensorspanClassifierModel


class TensorspanRegressor(StageEstimator[TensorspanRegressorModel]):
    """A `Pipeline` stage that runs `jobs.train` on a numeric label.

    Args:
        **params: Values of Params, by name, as for `TensorspanClassifier`.

    Raises:
        TypeError: If a keyword is not the name of a Param.
    """

    _MODEL = TensorspanRegressorModel
