"""Estimators for `pyspark.ml`. A saved pipeline names these classes, so they stay in this module."""

from __future__ import annotations

from ._base.errors import require

require("spark")

from ._spark_ml.params import ClassifierParams
from ._spark_ml.scoring import Classes, class_count
from ._spark_ml.stages import StageEstimator, StageModel
from ._tasks.registry import stored_target

__all__ = ["TensorspanClassifier", "TensorspanClassifierModel", "TensorspanRegressor", "TensorspanRegressorModel"]


class TensorspanClassifierModel(StageModel, ClassifierParams):
    """A trained classifier, from `TensorspanClassifier.fit` or from `load`.

    `transform` adds the vector of logits `rawPrediction`, the vector `probability`, and the class as `prediction`.

    Args:
        **params: Values of Params, by name. `explainParams()` lists them.

    Raises:
        TypeError: If a keyword is not the name of a Param.

    Examples:
        >>> from tensorspan.jobs.ml import TensorspanClassifier
        >>> df = spark.sql("SELECT id % 10 AS x, int(id % 10 + id % 3 > 5) AS label FROM range(300)")
        >>> model = TensorspanClassifier(featuresCol=["x"], modelName="lr", maxIter=1).fit(df)
        >>> model.numClasses, model.transform(df).columns
        (2, ['x', 'label', 'rawPrediction', 'probability', 'prediction'])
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

    Examples:
        >>> from tensorspan.jobs.ml import TensorspanRegressor
        >>> df = spark.sql("SELECT id % 10 AS x, id % 10 + id % 7 AS label FROM range(300)")
        >>> model = TensorspanRegressor(featuresCol=["x"], modelName="lr", maxIter=1).fit(df)
        >>> model.transform(df).columns, model.run.metrics["best_epoch"]
        (['x', 'label', 'prediction'], 1)
    """

    _OUTPUTS = ("predictionCol",)


class TensorspanClassifier(StageEstimator[TensorspanClassifierModel], ClassifierParams):
    """A `Pipeline` stage that runs `jobs.train` on a label whose classes are 0, 1, 2 and so on.

    Args:
        **params: Values of Params, by name. `explainParams()` lists them. `featuresCol` is a vector column or a list of
            plain columns, and `config` takes any setting that has no Param.

    Raises:
        TypeError: If a keyword is not the name of a Param.

    Examples:
        >>> from tensorspan.jobs.ml import TensorspanClassifier
        >>> classifier = TensorspanClassifier(featuresCol=["shop", "price"], labelCol="bought").setMaxIter(5)
        >>> classifier.getModelName(), classifier.getMaxIter()
        ('deepfm', 5)
    """

    _MODEL = TensorspanClassifierModel


class TensorspanRegressor(StageEstimator[TensorspanRegressorModel]):
    """A `Pipeline` stage that runs `jobs.train` on a numeric label.

    Args:
        **params: Values of Params, by name, as for `TensorspanClassifier`.

    Raises:
        TypeError: If a keyword is not the name of a Param.

    Examples:
        >>> from tensorspan.jobs.ml import TensorspanRegressor
        >>> regressor = TensorspanRegressor(labelCol="amount", config={"optimizer": {"name": "adagrad"}})
        >>> regressor.setParams(hiddenLayers=[64, 32]).getHiddenLayers()
        [64, 32]
    """

    _MODEL = TensorspanRegressorModel
