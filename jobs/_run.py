"""A finished run."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder, folder_at
from tensorspan.bridge._sources.source import is_dataframe
from tensorspan.bridge._to_spark import frame_of
from tensorspan.bridge.features._kinds import columns_of

from ._assembly.inputs import named
from ._assembly.link import Link
from ._base.errors import JobError, require
from ._config.config import read_config
from ._report.report import metrics_table
from ._store.output import RUN

if TYPE_CHECKING:
    from ._serving.scorer import Scorer

FORMAT, VERSION = "tensorspan.run", 1
WEIGHTS, METRICS, REPORT = "weights.safetensors", "metrics.json", "report.html"
TOWERS = ("user", "item")


class Run:
    """A trained model with its features. Get one from `train` or `load`."""

    def __init__(self, folder: Folder) -> None:
        if not folder.exists(RUN):
            raise JobError(f"there is no finished run at {folder.shown}: it has no {RUN}. Check the path.")
        self._folder, self._about = folder, folder.read_json(RUN, FORMAT, VERSION)
        self._config = read_config({key: value for key, value in self._about["config"].items() if key != "features"})
        self._link = Link(**self._about["link"])

    def __repr__(self) -> str:
        return f"Run({self._folder.shown!r})"

    def _repr_html_(self) -> str:
        epochs = f"epoch {self.metrics['best_epoch']} of {len(self.metrics['history'])}"
        return metrics_table(f"Run {self._folder.shown}: {self._config.model.name}, {epochs}", self.metrics)

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """What `metrics.json` holds."""
        try:
            return dict(json.loads(self._folder.read(METRICS)))
        except ValueError as error:
            raise self._folder.damaged(METRICS, error) from None

    @functools.cached_property
    def transform(self) -> bridge.features.Transform:
        """The fitted features."""
        return bridge.features.load(self._folder.path("features"), filesystem=self._folder.fs)

    @property
    def model(self) -> Any:
        """The Equinox model, with the best epoch's weights."""
        return self._scorer.model

    def predict(self, source: Any, *, keep: Sequence[str] | None = None) -> Any:
        """For each row, the probability of the positive class, the predicted number, or the two towers' score.

        A Spark DataFrame is scored on its executors, and gives its columns (or only `keep`) and a double
        `prediction`. An Arrow stream, a pandas frame, a dict of columns or a list of records gives float64 `(n,)`,
        and one record, as a dict, gives `(1,)`; those need no JVM. Raises `FeatureError` for a missing column.
        """
        return self._scored(source, keep, None)

    def vectors(self, source: Any, tower: Literal["user", "item"], *, keep: Sequence[str] | None = None) -> Any:
        """A `two_tower` run's vector for each row, from that tower's columns. A user's times an item's is their score.

        As `predict`, but the result is a column `vector` of float arrays, or float32 `(n, embedding_dim)`.
        """
        if self._config.task != "retrieval" or tower not in TOWERS:
            raise JobError(
                f"vectors needs a two_tower run and 'user' or 'item', not {self._config.model.name} and {tower!r}."
            )
        return self._scored(source, keep, tower)

    def embeddings(self, feature: str, spark: Any = None, *, values: Any = None) -> Any:
        """A feature's learned vectors: a row for each `value` that it knows, with its `embedding`, a list of floats.

        With a `spark` session that is a DataFrame, and without one a pyarrow table. A hashed or bucketized feature
        knows no values, so it needs the list of `values` to look up.
        """
        from ._serving.embeddings import embedding_table

        table = embedding_table(self, feature, values)
        return table if spark is None else frame_of(spark, table)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the model as StableHLO for CPU, CUDA and TPU, with weights, schema and features, to a new folder."""
        require("train")
        from ._serving.export import export

        export(self, folder_at(out))

    def _scored(self, source: Any, keep: Sequence[str] | None, tower: str | None) -> Any:
        if is_dataframe(source):
            from ._serving.predict import predict_frame

            return predict_frame(self, source, keep, tower)
        if keep is not None:
            raise JobError("keep is for Spark DataFrames. Take other columns from the source itself.")
        if tower is None:
            return self._scorer.predict(source)
        return self._scorer.vectors(source, self._columns(tower), TOWERS.index(tower))

    def _columns(self, tower: str | None) -> list[str]:
        """The columns that a tower reads, or the whole model."""
        features = self.transform.features
        if tower is None:
            return self.transform.columns
        of_item = named(features, self._config.model.item, "item")
        own = [name for name in features if (name in of_item) == (tower == "item")]
        return columns_of(features, own)

    def _weights(self) -> bytes:
        return self._folder.read_checked(WEIGHTS, self._about["weights_file_sha256"])

    @functools.cached_property
    def _scorer(self) -> Scorer:
        require("train")
        from ._serving.scorer import Scorer

        return Scorer(self._config, self.transform, self._link, self._weights())


def load(path: str | os.PathLike[str]) -> Run:
    """The run in a folder or at a URI. Raises `JobError` or `DatasetError`."""
    return Run(folder_at(path))
