"""The result of `fit`: a user's own model, which can score DataFrames and save its weights."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorspan import bridge
from tensorspan.bridge._base.cache import cache_at
from tensorspan.bridge._base.spark import is_dataframe
from tensorspan.bridge._base.storage import folder_at
from tensorspan.bridge.internal import Spec

from ._artifacts.large_files import checked_bytes
from ._artifacts.output import claim_folder
from ._artifacts.records import FittedRecord, read_record, write_record
from ._artifacts.run import WEIGHTS
from ._base.errors import JobError, require

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pyspark.sql import DataFrame

    from tensorspan import models
    from tensorspan.models.internal import Batch, PyTree


class Fitted(NamedTuple):
    """A model that `fit` has trained.

    Attributes:
        model: The model, with the weights of the best epoch.
        state: The training state of the best epoch, or None if this object comes from `Fitted.load`.
        history: A dict for each epoch, with the keys `epoch`, `train_loss` and `valid`.
    """

    model: PyTree
    state: models.TrainState | None
    history: list[dict[str, Any]]

    def predict(
        self,
        source: DataFrame | bridge.Dataset | Mapping[str, ArrayLike],
        spec: Spec = None,
        *,
        returns: str = "prediction float",
        forward: Callable[[Any, Batch], Any] | None = None,
        batch_size: int = 1024,
    ) -> Any:
        """Score a DataFrame on its executors, with `bridge.map_batches`, or other rows in this process, with no JVM.

        As in training, an id outside its embedding table is an error.

        Args:
            source: The rows to score: a Spark DataFrame, a `Dataset`, or a dict of arrays `(n, ...)`.
            spec: The columns that the model reads, as for `bridge.to_numpy`. For a dataset or a dict, a list of keys.
            returns: The names and types of a DataFrame's new columns, in Spark's DDL.
            forward: A function `forward(model, batch)` that returns an array `(n, ...)`, or a dict of arrays if
                `returns` has several columns. The default is `model(batch)`.
            batch_size: The number of rows in each call of the model.

        Returns:
            A DataFrame with the new columns appended. For other rows, what `forward` returns, as NumPy arrays
            `(n, ...)` in the rows' order.

        Raises:
            JobError: If the model is not callable and there is no `forward`, or the rows are of another kind.
            ConversionError: If the columns can't be converted as `spec` asks.

        Examples:
            >>> fitted = jobs.Fitted({"slope": jax.numpy.float32(3)}, state=None, history=[])
            >>> def forward(model, batch):
            ...     return model["slope"] * batch["x"]
            >>> fitted.predict(spark.sql("SELECT 2F AS x"), forward=forward).first().prediction
            6.0
            >>> fitted.predict({"x": np.float32([1, 2])}, forward=forward).tolist()
            [3.0, 6.0]
        """
        from ._inference.custom_model import jitted, score, score_locally

        if forward is None and not callable(self.model):
            raise JobError("the model can't be called. Pass forward=, a function of the model and a batch.")
        if not is_dataframe(source):
            return score_locally(jitted(self.model, forward), source, spec, batch_size)
        setup = functools.partial(jitted, self.model, forward)
        return bridge.map_batches(source, score, spec, returns=returns, batch_size=batch_size, setup=setup)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the weights, as safetensors, and the history. The model's code is not stored.

        Args:
            path: A new or empty folder.

        Raises:
            JobError: If the folder is in use.

        Examples:
            >>> jobs.Fitted({"slope": jax.numpy.float32(3)}, state=None, history=[]).save("line")
        """
        from ._training.array_files import write_arrays

        folder = folder_at(path)
        with claim_folder(folder):
            write_record(folder, FittedRecord(write_arrays(folder, WEIGHTS, self.model), self.history))

    @staticmethod
    def load(path: str | os.PathLike[str], like: PyTree) -> Fitted:
        """Load the weights and the history that `save` wrote.

        Args:
            path: The folder that was passed to `save`.
            like: A model of the same class and sizes. Its weights are ignored.

        Returns:
            A `Fitted` whose `state` is None.

        Raises:
            JobError: If `save` did not write the folder, or `like` doesn't match the stored weights.
            DatasetError: If a file is damaged.

        Examples:
            >>> jobs.Fitted({"slope": jax.numpy.float32(3)}, state=None, history=[]).save("saved")
            >>> float(jobs.Fitted.load("saved", like={"slope": jax.numpy.float32(0)}).model["slope"])
            3.0
        """
        require("train")
        import jax.numpy as jnp

        from tensorspan.models.internal import views_of, with_arrays

        folder = folder_at(path)
        if isinstance(like, type):
            raise JobError(f"like must be a model, not its class. Make one as for training: {like.__name__}(...).")
        if not folder.exists(FittedRecord.FILE):
            raise JobError(
                f"{folder.shown} has no {FittedRecord.FILE}, so Fitted.save didn't write it. Check the path."
            )
        record = read_record(folder, FittedRecord)
        arrays = views_of(checked_bytes(folder, WEIGHTS, record.weights_file_sha256, cache_at(None, None)))
        try:
            model = with_arrays(like, {name: jnp.array(array) for name, array in arrays.items()}, folder.shown)
        except ValueError as error:
            raise JobError(f"{error} Make the model as it was made for training.") from None
        return Fitted(model, None, record.history)
