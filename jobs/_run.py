"""A finished run."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorspan import bridge
from tensorspan.bridge._source import is_dataframe
from tensorspan.bridge._storage import Folder, folder_at

from ._config import read_config
from ._errors import JobError, require
from ._output import RUN

if TYPE_CHECKING:
    from ._scorer import Scorer

FORMAT, VERSION = "tensorspan.run", 1
WEIGHTS, METRICS = "weights.safetensors", "metrics.json"


class Run:
    """A trained model with its features. Get one from `train` or `load`."""

    def __init__(self, folder: Folder) -> None:
        if not folder.exists(RUN):
            raise JobError(f"there is no finished run at {folder.shown}: it has no {RUN}. Check the path.")
        self._folder, self._about = folder, folder.read_json(RUN, FORMAT, VERSION)
        self._config = read_config({key: value for key, value in self._about["config"].items() if key != "features"})

    def __repr__(self) -> str:
        return f"Run({self._folder.shown!r})"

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
        """The probability of the positive class for each row.

        A Spark DataFrame is scored on its executors, and gives its columns (or only `keep`) and a double
        `prediction`. An Arrow stream, a pandas frame, a dict of columns or a list of records gives float64 `(n,)`,
        and one record, as a dict, gives `(1,)`; those need no JVM. Raises `FeatureError` for a missing column.
        """
        if not is_dataframe(source):
            if keep is not None:
                raise JobError("keep is for Spark DataFrames. Take other columns from the source itself.")
            return self._scorer.predict(source)
        from ._predict import predict_frame

        return predict_frame(self, source, keep)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        require("train")
        from ._scorer import Scorer

        weights = self._folder.read_checked(WEIGHTS, self._about["weights_file_sha256"])
        return Scorer(self._config, self.transform, weights)


def load(path: str | os.PathLike[str]) -> Run:
    """The run in a folder or at a URI. Raises `JobError` or `DatasetError`."""
    return Run(folder_at(path))
