"""A finished run."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._base.spark import dataframe_from_arrow, is_dataframe
from tensorspan.bridge._base.storage import Folder, folder_at
from tensorspan.bridge.internal import LocalRows

from ._artifacts.run import StoredRun, open_run
from ._assembly.architectures import architecture_of
from ._assembly.targets.multiclass import Multiclass
from ._assembly.targets.registry import stored_target
from ._assembly.targets.target import PREDICTION, Target
from ._base.console import Console
from ._base.errors import JobError, require
from ._config.config import without_nones
from ._config.settings import DeviceKind
from ._etl.labels import texts_of
from ._evaluation.evaluate import AnyRows, evaluate, importance
from ._inference.embeddings import Values, embedding_table
from ._inference.executors import scorer_of
from ._inference.predict import predict_frame, result_column_name
from ._inference.towers import TOWERS, Tower
from ._recommending.recommend import recommend
from ._report.report import metrics_table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from tensorspan.models.internal import Body

    from ._inference.scorer import Scorer


class Run:
    """A trained model with its features. Get one from `train` or `load`."""

    def __init__(self, folder: Folder, device: DeviceKind | None = None) -> None:
        if device not in (None, *get_args(DeviceKind)):
            raise JobError(f"device is 'auto', 'cpu', 'gpu' or 'tpu', not {device!r}.")
        self._device = device
        self._stored = open_run(folder)

    def __reduce__(self) -> tuple[type[Run], tuple[Folder, DeviceKind | None]]:
        """A run is pickled as its folder, and its copy loads the model anew."""
        return Run, (self._stored.folder, self._device)

    def __repr__(self) -> str:
        return f"Run({self._stored.folder.shown!r})"

    def _repr_html_(self) -> str:
        epochs = f"epoch {self.metrics['best_epoch']} of {len(self.metrics['history'])}"
        caption = f"Run {self._stored.folder.shown}: {self._stored.config.model.name}, {epochs}"
        return metrics_table(caption, self.metrics)

    @property
    def config(self) -> dict[str, dict[str, Any]]:
        """The settings that it was trained with, defaults included, by section. `train` takes this as a config."""
        require("train")
        from ._training.defaults import with_static_defaults

        features = copy.deepcopy(self._stored.record.given.get("features", {}))
        return without_nones(with_static_defaults(self._stored.config).tables) | {"features": features}

    @property
    def metrics(self) -> dict[str, Any]:
        """What `metrics.json` holds."""
        return self._stored.metrics

    @property
    def transform(self) -> bridge.features.Transform:
        """The fitted features."""
        return self._stored.transform

    @property
    def model(self) -> Body:
        """The Equinox model, with the best epoch's weights, or those of the refit after it."""
        return self._scorer.model

    @property
    def classes(self) -> list[Any] | dict[str, list[Any] | None] | None:
        """A multiclass label's values, in the order of `probability`. With several labels, a dict by label.

        A binary label has the texts of its negative and its positive class, and a number has None.
        """
        classes = [_classes_of(part) for part in stored_target(self._stored).parts]
        labels = self._stored.config.data.labels
        return dict(zip(labels, classes, strict=True)) if labels else classes[0]

    @overload
    def predict(self, source: DataFrame, *, keep: Sequence[str] | None = None, column: str = ...) -> DataFrame: ...

    @overload
    def predict(self, source: LocalRows, *, keep: None = None, column: str = ...) -> Any: ...

    def predict(
        self, source: DataFrame | LocalRows, *, keep: Sequence[str] | None = None, column: str = PREDICTION
    ) -> Any:
        """For each row, the probability of the positive class, the predicted number, or the two towers' score.

        A Spark DataFrame, or a stream, is scored on its executors, and gives its columns (or only `keep`) and a
        double `prediction`. An Arrow stream, a pandas frame, a dict of columns or a list of records gives float64
        `(n,)`, and one record, as a dict, gives `(1,)`; those need no JVM. Raises `FeatureError` for a missing column.

        A multiclass run gives `prediction`, the likeliest class, and `probability`, in the order of `classes`. With
        several labels, those names end in the label's, as in `prediction_click`. Without Spark, both give a dict of
        arrays by those names. With `column="score"`, the names are `score` and `score_probability`.
        """
        return self._scored(source, keep, None, column)

    def evaluate(self, source: AnyRows, *, by: str | None = None) -> dict[str, Any] | pa.Table:
        """The run's exact metrics on labelled rows, as `metrics["test"]` has them. One that is undefined is NaN.

        `source` is anything that `predict` or `train` takes, and Spark's rows stay on its executors. With `by`, the
        result is a pyarrow table with a row for each value of that column. It warns if a column has far more missing
        or unseen values than in training. Raises `JobError` for a wrong label.

        Examples:
            >>> frame = spark.sql("SELECT id % 4 AS shop, id % 3 = 0 AS clicked FROM range(400)")
            >>> run = jobs.train(frame, "run", {"data": {"label": "clicked"}, "model": {"name": "lr"}})
            >>> run.evaluate(frame.toPandas(), by="shop")["rows"].to_pylist()
            [100, 100, 100, 100]
        """
        return evaluate(self._stored, lambda: self._scorer, source, by, self._device, Console(False))

    def importance(self, source: AnyRows | None = None) -> pa.Table:
        """Each `column` with its `importance`, greatest first: how much worse the run does when it is shuffled.

        That is in the first metric that `monitor` can take, such as the log loss. It is measured on up to 32,768 of
        the labelled rows of `source`, or by default as for the report, on up to 4,096 validation rows.
        """
        return importance(self._stored, lambda: self._scorer, source, Console(False))

    def recommend(
        self,
        users: DataFrame | LocalRows,
        items: DataFrame | LocalRows | None = None,
        *,
        k: int = 10,
        exclude: DataFrame | LocalRows | None = None,
    ) -> DataFrame | pa.Table:
        """The exact best `k` items for each row of `users`: its columns, the item's id, `score`, and `rank` from 1.

        A DataFrame is ranked on its executors. Other rows give a pyarrow table, and need no JVM. `items` has the item's
        columns, and by default is those of training; it warns of those that the model knows nothing of, and leaves
        them out. On events, a user's earlier items are left out unless `events.repeats` is true. `exclude` has rows
        of a user's and an item's id to leave out too. Of equal scores, the lesser id wins. Raises `JobError`.

        Examples:
            >>> log = spark.sql("SELECT id % 50 AS user, id % 23 AS item, id AS at FROM range(400)")
            >>> events = {"user": "user", "item": "item", "time": "at"}
            >>> run = jobs.train(log, "run", {"data": {"events": events}, "train": {"epochs": 1}})
            >>> run.recommend({"user": [7]}, k=2, exclude=log).column_names
            ['user', 'item', 'score', 'rank']
        """
        return recommend(self._stored, lambda: self._scorer, users, items, k, exclude, self._device)

    def vectors(
        self, source: DataFrame | LocalRows, tower: Literal["user", "item"], *, keep: Sequence[str] | None = None
    ) -> DataFrame | np.ndarray:
        """A retrieval run's vector for each row, from that tower's columns. A user's times an item's is their score.

        As `predict`, but the result is a column `vector` of float arrays, or float32 `(n, embedding_dim)`.
        """
        model = self._stored.config.model
        if architecture_of(model).target != "retrieval" or tower not in TOWERS:
            raise JobError(f"vectors needs a two_tower run and 'user' or 'item', not {model.name} and {tower!r}.")
        return self._scored(source, keep, tower)

    def embeddings(
        self, feature: str, spark: SparkSession | None = None, *, values: Values | None = None
    ) -> DataFrame | pa.Table:
        """A feature's learned vectors: a row for each `value` that it knows, with its `embedding`, a list of floats.

        With a `spark` session that is a DataFrame, and without one a pyarrow table. A hashed or bucketized feature
        knows no values, so it needs the list of `values` to look up.
        """
        table = embedding_table(self._stored, self.model, feature, values)
        return table if spark is None else dataframe_from_arrow(spark, table)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the model as StableHLO for CPU, CUDA and TPU, with weights, schema and features, to a new folder."""
        require("train")
        from ._inference.export import export

        export(self._stored, self.model, folder_at(out))

    def _scored(
        self, source: DataFrame | LocalRows, keep: Sequence[str] | None, tower: Tower | None, column: str = PREDICTION
    ) -> Any:
        if is_dataframe(source):
            return predict_frame(self._stored, source, keep, tower, self._device, column)
        if keep is not None:
            raise JobError("keep is for Spark DataFrames. Take other columns from the source itself.")
        results = {
            result_column_name(name, column): _as_numpy(array)
            for name, array in self._scorer.results(source, tower).items()
        }
        return results if len(results) > 1 or self._stored.config.data.labels else results.popitem()[1]

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return scorer_of(self._stored, self._device)


def stored_run(run: Run | str | os.PathLike[str]) -> StoredRun:
    return open_run(run._stored.folder if isinstance(run, Run) else folder_at(run))


def _classes_of(part: Target) -> list[Any] | None:
    return part.class_values.to_pylist() if isinstance(part, Multiclass) else list(texts_of(part.classes)) or None


def _as_numpy(array: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(array.type):
        return _as_numpy(array.flatten()).reshape(len(array), array.type.list_size)
    return array.to_numpy(zero_copy_only=False, writable=True)


def load(path: str | os.PathLike[str], *, device: DeviceKind | None = None) -> Run:
    """The run in a folder or at a URI. Raises `JobError` or `DatasetError`.

    It scores on a `device` of the kind "cpu", "gpu" or "tpu". By default that is the one of its config where there is
    one, and else the best. On an executor, the GPU is the one that Spark assigned.

    Examples:
        >>> frame = spark.sql("SELECT id % 4 AS shop, id % 3 = 0 AS clicked FROM range(400)")
        >>> _ = jobs.train(frame, "run", {"data": {"label": "clicked"}, "model": {"name": "lr"}})
        >>> jobs.load("run").predict({"shop": 2}).shape
        (1,)
    """
    return Run(folder_at(path), device)
