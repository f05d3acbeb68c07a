"""The base classes of the Spark ML estimators and of their models."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

from pyspark.ml import Estimator, Model
from pyspark.ml.param import Param
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable, MLReadable, MLWritable
from pyspark.sql import DataFrame

from tensorspan.bridge._base.storage import Folder

from .._base.errors import JobError
from .._run import Run
from .fits import FitIterator
from .params import ClassifierParams, StageParams
from .rows import label_classes, table_of
from .saving import ModelReader, ModelWriter
from .scoring import Classes, add_prediction_columns


class StageModel(StageParams, Model, MLReadable[Any], MLWritable):
    _OUTPUTS: ClassVar[tuple[str, ...]]  # the Params that name the output columns

    _run: Run | None = None
    _files: Folder  # the run's folder, or a copy of it
    _declared_classes: int | None = None  # the number of classes in the label's metadata, if it had one

    @property
    def run(self) -> Run:
        """The training run behind this model, with its `metrics`, `importance` and `export`.

        Raises:
            JobError: If the model came from neither `fit` nor `load`, and so has no weights.
        """
        if self._run is None:
            raise JobError(f"this {type(self).__name__} has no weights. Get one from fit, or from load.")
        return self._run

    def write(self) -> ModelWriter:
        """Create a writer, as for any Spark ML model.

        Returns:
            An `MLWriter` that saves the Params and the run.

        Raises:
            JobError: If the model has no weights.
        """
        _ = self.run  # This raises if there are no weights.
        return ModelWriter(self)

    @classmethod
    def read(cls) -> ModelReader:
        """Create a reader, as for any Spark ML model.

        Returns:
            An `MLReader` that loads a saved model of this class.
        """
        return ModelReader(cls)  # type: ignore[arg-type]  # it needs only the class's name and constructor

    def _attach(self, run: Run, files: Folder) -> Self:
        self._run = run
        self._files = files
        return self

    def _transform(self, dataset: DataFrame) -> DataFrame:
        outputs = {param: self.getOrDefault(param) for param in self._OUTPUTS}
        return add_prediction_columns(self.run._stored, dataset, outputs, self._classes())

    def _classes(self) -> Classes | None:
        """Return a classifier's classes, or None for a regressor."""
        return None


M = TypeVar("M", bound=StageModel)


class StageEstimator(StageParams, Estimator[M], DefaultParamsReadable[Any], DefaultParamsWritable):
    _MODEL: type[M]

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict[Param[Any], Any]]) -> Iterator[tuple[int, M]]:
        """Fit a model for each map of Params. Maps with the same data settings share one preparation of the data.

        Args:
            dataset: The training rows.
            paramMaps: The Params to override in each fit.

        Returns:
            A thread-safe iterator of `(index, model)`, in any order, where `index` is a position in `paramMaps`. Each
                model is trained when it is requested, which raises `JobError` for bad data or settings.
        """
        stages = [self.copy(paramMap) for paramMap in paramMaps]

        def with_model(index: int, run: Run) -> tuple[int, M]:
            return index, stages[index]._model(run, dataset)

        return itertools.starmap(with_model, FitIterator(stages, dataset))  # threads can't share a generator

    def _fit(self, dataset: DataFrame) -> M:
        _, model = next(self.fitMultiple(dataset, [{}]))
        return model

    def _model(self, run: Run, dataset: DataFrame) -> M:
        model = self._MODEL()._resetUid(self.uid)._attach(run, run._stored.folder)
        if isinstance(self, ClassifierParams):
            model._declared_classes = label_classes(table_of(dataset), self.getLabelCol())
        return self._copyValues(model)
