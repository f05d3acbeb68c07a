"""The Params of the Spark ML stages, and their translation to a job's config."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any, Self

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import (
    HasLabelCol,
    HasMaxIter,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasSeed,
    HasThresholds,
    HasValidationIndicatorCol,
    HasWeightCol,
)

from tensorspan.bridge._base.errors import suggestion

from .._config.config import ConfigTables, read_config

# The key of the config that each Param overrides, if it is set.
CONFIG_KEYS = {
    "modelName": ("model", "name"),
    "embeddingDim": ("model", "embedding_dim"),
    "hiddenLayers": ("model", "hidden"),
    "dropout": ("model", "dropout"),
    "learningRate": ("optimizer", "learning_rate"),
    "weightDecay": ("optimizer", "weight_decay"),
    "maxIter": ("train", "epochs"),
    "batchSize": ("train", "batch_size"),
    "patience": ("train", "patience"),
    "seed": ("train", "seed"),
}


def _param(name: str, doc: str, converter: Callable[[Any], Any]) -> Param[Any]:
    return Param(Params._dummy(), name, doc, converter)


def _column_names(value: Any) -> str | list[str]:
    return value if isinstance(value, str) else TypeConverters.toListString(value)


def _checked_config(value: Any) -> ConfigTables:
    return read_config(value).given


class StageParams(HasLabelCol, HasPredictionCol, HasWeightCol, HasValidationIndicatorCol, HasMaxIter, HasSeed):
    """The Params that all stages share. Each has a getter and a setter, such as `setLearningRate`."""

    featuresCol = _param("featuresCol", "a column of vectors, or a list of columns of any types", _column_names)
    config = _param("config", "a job's config, which the other Params override", _checked_config)
    modelName = _param("modelName", "deepfm, lr, fm, dcnv2, or another of the job's models", TypeConverters.toString)
    embeddingDim = _param("embeddingDim", "the width of each feature's vector", TypeConverters.toInt)
    hiddenLayers = _param("hiddenLayers", "the widths of the dense layers", TypeConverters.toListInt)
    dropout = _param("dropout", "the dropout rate of the dense layers", TypeConverters.toFloat)
    learningRate = _param("learningRate", "the optimizer's base learning rate", TypeConverters.toFloat)
    weightDecay = _param("weightDecay", "the optimizer's decoupled weight decay", TypeConverters.toFloat)
    batchSize = _param("batchSize", "the rows in a batch; by default chosen from the data", TypeConverters.toInt)
    patience = _param(
        "patience", "stop after this many epochs without a better score; 0 for never", TypeConverters.toInt
    )
    numWorkers = _param(
        "numWorkers", "the number of Spark tasks to train in; with 1, the driver trains", TypeConverters.toInt
    )
    workDir = _param("workDir", "a folder that driver and executors share, for data and weights", os.fspath)

    def __init__(self, **params: Any) -> None:
        super().__init__()
        default_config = read_config()
        defaults = {
            name: getattr(getattr(default_config, section), key) for name, (section, key) in CONFIG_KEYS.items()
        }
        self._setDefault(**defaults, featuresCol="features", config={}, numWorkers=1)
        self.setParams(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several Params at once.

        Args:
            **params: The values, by the Params' names. None leaves a Param unchanged.

        Returns:
            This stage.

        Raises:
            TypeError: If a name is unknown, or a value has the wrong type.
        """
        known = [param.name for param in self.params]
        for name in params.keys() - known:
            raise TypeError(f"{type(self).__name__} has no Param {name!r}. {suggestion(name, known)}")
        return self._set(**{name: value for name, value in params.items() if value is not None})

    def __getattr__(self, attribute: str) -> Any:
        """Provide the getter and the setter of each Param."""
        match = re.fullmatch("(get|set)([A-Z])(.*)", attribute)
        name = match[2].lower() + match[3] if match else ""  # as "setLearningRate" names "learningRate"
        if not match or not self.hasParam(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        if match[1] == "get":
            return functools.partial(self.getOrDefault, name)
        return lambda value: self._set(**{name: value})

    def _given(self, name: str) -> Any:
        """Return a Param's value if it was set explicitly, and otherwise None."""
        return self.getOrDefault(name) if self.isSet(name) else None

    def _training_config(self) -> ConfigTables:
        """Return the Param `config`, overridden by the other Params that were set."""
        config = read_config(self.getOrDefault("config"))
        overrides: ConfigTables = {}
        for name, (section, key) in CONFIG_KEYS.items():
            if self._given(name) is not None:
                overrides.setdefault(section, {})[key] = self.getOrDefault(name)
        return read_config(config.given, overrides).given


class ClassifierParams(StageParams, HasProbabilityCol, HasRawPredictionCol, HasThresholds):
    pass
