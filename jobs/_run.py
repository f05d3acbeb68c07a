"""Open a finished run, and predict, evaluate and recommend with it."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.spark import dataframe_from_arrow, is_dataframe
from tensorspan.bridge._base.storage import Folder, folder_at
from tensorspan.bridge.internal import LocalRows

from ._artifacts.run import StoredRun, open_run
from ._assembly.targets.target import PREDICTION
from ._base.console import Console
from ._base.errors import JobError, require
from ._config.config import without_nones
from ._config.settings import DeviceKind
from ._evaluation.evaluate import AnyRows, evaluate, importance
from ._export.export import Format, export
from ._inference.contributions import Contributions
from ._inference.embeddings import Values, embedding_table
from ._inference.executors import scorer_of
from ._inference.predict import Wanted, predict_frame, result_column_name
from ._inference.towers import TOWERS, Tower
from ._recommending.recommend import recommend
from ._recommending.recommender import warm_up_search
from ._recommending.similar import similar
from ._report.report import metrics_table
from ._tasks.registry import stored_target, task_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from tensorspan.models.internal import Body

    from ._inference.scorer import Scorer


class Run:
    """A trained model with its fitted features. Get one from `train` or `load`, which call this constructor.

    Args:
        folder: The run's folder.
        device: The kind of device to score on, as for `load`.

    Raises:
        JobError: If `device` is not a known kind, or the folder holds no finished run.

    Examples:
        The examples of the methods use these two runs.

        >>> frame = spark.sql("SELECT id % 4 AS shop_id, id % 3 = 0 AS clicked FROM range(400)")
        >>> run = jobs.train(frame, "run", {"data": {"label": "clicked"}, "train": {"epochs": 1}})
        >>> run.classes
        ['false', 'true']
        >>> log = spark.sql("SELECT id % 50 AS user, id % 23 AS item, id AS at FROM range(400)")
        >>> events = {"user": "user", "item": "item", "time": "at"}
        >>> next_items = jobs.train(log, "next", {"data": {"events": events}, "train": {"epochs": 1, "refit": False}})
    """

    def __init__(self, folder: Folder, device: DeviceKind | None = None) -> None:
        if device not in (None, *get_args(DeviceKind)):
            raise JobError(f"device is 'auto', 'cpu', 'gpu' or 'tpu', not {device!r}.")
        self._device = device
        self._stored = open_run(folder)

    def __reduce__(self) -> tuple[type[Run], tuple[Folder, DeviceKind | None]]:
        """Pickle only the folder and the device kind. The copy loads the model again."""
        return Run, (self._stored.folder, self._device)

    def __repr__(self) -> str:
        return f"Run({self._stored.folder.shown!r})"

    def _repr_html_(self) -> str:
        epochs = f"epoch {self.metrics['best_epoch']} of {len(self.metrics['history'])}"
        caption = f"Run {self._stored.folder.shown}: {self._stored.config.model.name}, {epochs}"
        return metrics_table(caption, self.metrics)

    @property
    def config(self) -> dict[str, dict[str, Any]]:
        """The run's settings by section, including the defaults. `train` accepts this dict as a config."""
        require("train")
        from ._tasks.defaults import with_static_defaults

        features = copy.deepcopy(self._stored.record.given.get("features", {}))
        return without_nones(with_static_defaults(self._stored.config).tables) | {"features": features}

    @property
    def metrics(self) -> dict[str, Any]:
        """The contents of the run's `metrics.json`."""
        return self._stored.metrics

    @property
    def transform(self) -> bridge.features.Transform:
        """The fitted features."""
        return self._stored.transform

    @property
    def model(self) -> Body:
        """The Equinox model, with the weights of the best epoch, or those of the refit if there was one."""
        return self._scorer.model

    @property
    def classes(self) -> list[Any] | dict[str, list[Any] | None] | None:
        """The label's classes or, with several labels, a dict of them by label.

        A multiclass label has its values, in the order of `probability`. A binary label has the texts of its negative
        and its positive class. A regression label has None.
        """
        target = stored_target(self._stored)
        return target.join_labels({label: part.class_list for label, part in target.by_label.items()})

    @overload
    def predict(self, source: DataFrame, *, keep: Sequence[str] | None = None, column: str = ...) -> DataFrame: ...

    @overload
    def predict(self, source: LocalRows, *, keep: None = None, column: str = ...) -> Any: ...

    def predict(
        self, source: DataFrame | LocalRows, *, keep: Sequence[str] | None = None, column: str = PREDICTION
    ) -> Any:
        """Predict, for each row, the probability of the positive class, a number, a class or the two towers' score.

        A multiclass run gives `prediction`, the likeliest class, and `probability`, in the order of `classes`. With
        several labels, each name ends in its label's name, as in `prediction_click`.

        Args:
            source: A Spark DataFrame or stream, which is scored on its executors. Or local rows, which need no JVM: an
                Arrow stream, a pandas frame, a dict of columns, a list of records, or one record as a dict.
            keep: The columns of a DataFrame to keep in the result. By default all are kept.
            column: The name of the result. With `column="score"`, the names are `score` and `score_probability`.

        Returns:
            For a DataFrame, its kept columns and the results, such as a double `prediction`. For local rows, a float64
                array `(n,)`, or `(1,)` for one record. A multiclass run, or one with several labels, gives a dict of
                arrays by name instead.

        Raises:
            FeatureError: If local rows lack a column that the features read.
            JobError: If a DataFrame lacks such a column or already has one with a result's name, or if `keep` is given
                with local rows.

        Examples:
            >>> run.predict(frame, keep=["shop_id"]).columns
            ['shop_id', 'prediction']
            >>> run.predict({"shop_id": [0, 3]}).shape
            (2,)
        """
        return self._scored(source, keep, None, column)

    def evaluate(self, source: AnyRows, *, by: str | None = None) -> dict[str, Any] | pa.Table:
        """Compute the run's exact metrics on labelled rows.

        It warns if a column has far more missing or unseen values than it had in training.

        Args:
            source: Anything that `predict` or `train` takes. Spark's rows stay on the executors.
            by: A column to group the rows by.

        Returns:
            A dict like `metrics["test"]` or, with `by`, a pyarrow table with a row for each value of that column. A
                metric that is undefined on the rows is NaN.

        Raises:
            JobError: If there are no rows, or a label or a weight is invalid.

        Examples:
            >>> run.evaluate(frame.toPandas(), by="shop_id")["rows"].to_pylist()
            [100, 100, 100, 100]
        """
        return evaluate(self._stored, lambda: self._scorer, source, by, self._device, Console(False))

    def importance(self, source: AnyRows | None = None) -> pa.Table:
        """Compute permutation importance: how much worse the model does when one column is shuffled.

        It is measured in the first metric that `monitor` can take, such as the log loss.

        Args:
            source: Labelled rows, of which up to 32,768 are used. By default the result is that of the report, which
                uses up to 4,096 validation rows. If the report has none, the validation rows are the source.

        Returns:
            A pyarrow table of each `column` and its `importance`, with the greatest first.

        Raises:
            JobError: If the run was trained on events, or there are fewer than 10 valid labelled rows.

        Examples:
            >>> run.importance()["column"].to_pylist()
            ['shop_id']
        """
        return importance(self._stored, lambda: self._scorer, source, Console(False))

    def contributions(
        self, source: DataFrame | LocalRows, *, keep: Sequence[str] | None = None, orders: int = 1, seed: int = 0
    ) -> DataFrame | pa.Table:
        """Explain each row's prediction by the Shapley value of each input column.

        A row is compared with 64 validation rows that the run stores. `base` is their mean output, and the
        contributions add up to the rest of the row's output: its log-odds, its classes' logits, or its number.

        Args:
            source: Rows in any form that `predict` takes. A DataFrame is explained on its executors.
            keep: The columns of a DataFrame to keep in the result. By default all are kept.
            orders: How many random orders of the columns each background row gets. Four times as many take four times
                as long, and halve the error.
            seed: The seed of those orders, which are the same for every row.

        Returns:
            The doubles `base`, and `contribution_<column>` for each column that the features read. For a multiclass
                label, each is a list in the order of `classes`. With several labels, each name ends in its label's
                name. A DataFrame gives a DataFrame with its kept columns first, and local rows give a pyarrow table.

        Raises:
            FeatureError: If local rows lack a column that the features read.
            JobError: If the run was trained on events, or for the same reasons as `predict`.

        Examples:
            >>> run.contributions({"shop_id": 3}).column_names
            ['base', 'contribution_shop_id']
        """
        request = Contributions.of(self._stored, orders, seed)
        if is_dataframe(source):
            return predict_frame(self._stored, source, keep, Wanted(None, contributions=request), self._device)
        _check_no_keep(keep)
        return request.table(self._scorer, source, RowLocation(0))

    def recommend(
        self,
        users: DataFrame | LocalRows,
        items: DataFrame | LocalRows | None = None,
        *,
        k: int = 10,
        exclude: DataFrame | LocalRows | None = None,
    ) -> DataFrame | pa.Table:
        """Find the exact top `k` items for each user.

        For a run on events, a user's earlier items are left out unless `events.repeats` is true. Of items with equal
        scores, the one with the smaller id comes first.

        Args:
            users: A row for each user. A DataFrame is ranked on its executors, and local rows need no JVM. On events,
                it has the user's id, a `history`, the columns of the run's table of users, or several of those.
            items: The items to choose from, with the item's columns. By default they are the items of training. Items
                that the model knows nothing about are left out, with a warning.
            k: The number of items for each user, from 1 to 1,000.
            exclude: Rows of a user's id and an item's id. Those items are left out for those users.

        Returns:
            A row for each user and item, with the columns of `users`, the item's id, `score`, and `rank` from 1. It is
                a DataFrame if `users` is one, and otherwise a pyarrow table.

        Raises:
            JobError: If the model is not `two_tower` or `sasrec`, or an argument has the wrong form or lacks a column.

        Examples:
            >>> next_items.recommend({"user": [7]}, k=2, exclude=log).column_names
            ['user', 'item', 'score', 'rank']
        """
        return recommend(self._stored, lambda: self._scorer, users, items, k, exclude, self._device)

    def similar(self, items: DataFrame | LocalRows, *, k: int = 10) -> DataFrame | pa.Table:
        """Find the `k` other items whose vectors have the highest cosine with each item's.

        Args:
            items: Rows as for `recommend`, which may be of new items. Items that the model knows nothing about are left
                out, with a warning. A DataFrame is searched for on its executors.
            k: The number of items for each one, from 1 to 1,000. They are among the items that the run knows.

        Returns:
            The item's id, `similar`, `score`, and `rank` from 1, for each distinct item. It is a DataFrame if `items`
                is one, and otherwise a pyarrow table.

        Raises:
            JobError: If the model is not `two_tower` or `sasrec`, or `items` has the wrong form or lacks a column.

        Examples:
            >>> next_items.similar({"item": [7]}, k=2).column_names
            ['item', 'similar', 'score', 'rank']
        """
        return similar(self._stored, lambda: self._scorer, items, k, self._device)

    def vectors(
        self, source: DataFrame | LocalRows, tower: Literal["user", "item"], *, keep: Sequence[str] | None = None
    ) -> DataFrame | np.ndarray:
        """Compute a user's or an item's vector for each row. The dot product of two such vectors is their score.

        Args:
            source: Rows in any form that `predict` takes. They need only the columns that the tower reads.
            tower: "user" or "item".
            keep: The columns of a DataFrame to keep in the result. By default all are kept.

        Returns:
            For a DataFrame, its kept columns and a column `vector` of float arrays. For local rows, a float32 array
                `(n, embedding_dim)`.

        Raises:
            JobError: If the run is not a retrieval run, or `tower` is neither "user" nor "item".

        Examples:
            >>> next_items.vectors({"item": [3, 4]}, "item").shape
            (2, 64)
        """
        model = self._stored.config.model
        if not task_of(self._stored.config).target_class.retrieves or tower not in TOWERS:
            raise JobError(f"vectors needs a two_tower run and 'user' or 'item', not {model.name} and {tower!r}.")
        return self._scored(source, keep, tower)

    def embeddings(
        self, feature: str, spark: SparkSession | None = None, *, values: Values | None = None
    ) -> DataFrame | pa.Table:
        """Return a feature's learned embeddings, with the values that they stand for.

        Args:
            feature: The name of an embedded feature of one column.
            spark: A session in which to make the result a DataFrame.
            values: The values to look up. By default they are all that the feature knows. A hashed or bucketized
                feature keeps no list of its values, so it needs this argument.

        Returns:
            A row for each `value`, with its `embedding` as a list of floats. It is a DataFrame if `spark` is given, and
                otherwise a pyarrow table.

        Raises:
            JobError: If the model or the feature has no embeddings, or the feature needs `values`.

        Examples:
            >>> run.embeddings("shop_id", values=[3, 1])["value"].to_pylist()
            [3, 1]
        """
        table = embedding_table(self._stored, self.model, feature, values)
        return table if spark is None else dataframe_from_arrow(spark, table)

    def export(self, out: str | os.PathLike[str], format: Format = "jax") -> None:
        """Export the model with its features, for serving.

        Args:
            out: A new or empty folder.
            format: "jax" is StableHLO for CPU, CUDA and TPU, whose inputs come from the exported features. "onnx" is
                one graph from the raw columns to the predictions, which needs only ONNX Runtime. "mlflow" is a pyfunc
                model. The last two need the extra of the same name.

        Raises:
            FeatureError: If the format is "onnx", and a feature is hashed.
            JobError: If the folder is in use, or ONNX Runtime's predictions differ from the run's.

        Examples:
            >>> import runpy
            >>> run.export("served", format="onnx")
            >>> predict = runpy.run_path("served/load.py")["load"]()
            >>> predict([{"shop_id": 0}, {"shop_id": 3}])["prediction"].shape
            (2,)
        """
        export(lambda: self._scorer, folder_at(out), format)

    def warm_up(self, longest_list: int = 32) -> None:
        """Load the model and compile it now, so that no later call of `predict` on local rows has to.

        A run that recommends also computes its items' vectors, and compiles its search for ten items.

        Args:
            longest_list: The most values that a list of no fixed `length` is expected to have. Shorter lists are padded
                to this, and a longer one compiles once more for each power of two.

        Examples:
            >>> run.warm_up()
        """
        self._scorer.warm_up(longest_list)
        if task_of(self._stored.config).target_class.retrieves:
            warm_up_search(self._scorer)

    def _scored(
        self, source: DataFrame | LocalRows, keep: Sequence[str] | None, tower: Tower | None, column: str = PREDICTION
    ) -> Any:
        """Score rows with the whole model, or with one `tower`. This serves both `predict` and `vectors`."""
        if is_dataframe(source):
            return predict_frame(self._stored, source, keep, Wanted(column, tower), self._device)
        _check_no_keep(keep)
        if tower is not None:
            return self._scorer.vectors(source, tower)
        results = self._scorer.predict(source)
        renamed = {result_column_name(name, column): array for name, array in results.items()}
        if list(results) == [PREDICTION]:  # A single result that is named after no label needs no dict.
            return renamed[column]
        return renamed

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return scorer_of(self._stored, self._device)


def stored_run(run: Run | str | os.PathLike[str]) -> StoredRun:
    return open_run(run._stored.folder if isinstance(run, Run) else folder_at(run))


def _check_no_keep(keep: Sequence[str] | None) -> None:
    if keep is not None:
        raise JobError("keep is for Spark DataFrames. Take other columns from the source itself.")


def load(path: str | os.PathLike[str], *, device: DeviceKind | None = None) -> Run:
    """Open a finished run.

    Args:
        path: The run's folder, as a path or a URI.
        device: The kind of device to score on: "auto", "cpu", "gpu" or "tpu". The default is the kind in the run's
            config if that is available, and otherwise the best. An executor uses the GPU that Spark assigned.

    Returns:
        The run. Its model is loaded when it is first used.

    Raises:
        JobError: If the folder holds no finished run, or `device` is not a known kind.
        DatasetError: If the run's files are damaged or can't be read.

    Examples:
        >>> frame = spark.sql("SELECT id % 4 AS shop, id % 3 = 0 AS clicked FROM range(400)")
        >>> _ = jobs.train(frame, "run", {"data": {"label": "clicked"}, "model": {"name": "lr"}})
        >>> jobs.load("run").predict({"shop": 2}).shape
        (1,)
    """
    return Run(folder_at(path), device)
