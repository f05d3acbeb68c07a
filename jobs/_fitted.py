"""What `fit` gives: a model of one's own, which scores DataFrames and saves its weights."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorspan import bridge
from tensorspan.bridge._base.storage import folder_at
from tensorspan.bridge.internal import Spec, cache_at

from ._artifacts.large_files import checked_bytes
from ._artifacts.output import claim_folder
from ._artifacts.records import FittedRecord, read_record, write_record
from ._artifacts.run import WEIGHTS
from ._base.errors import JobError, require

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from tensorspan import models
    from tensorspan.models.internal import Batch, Model


class Fitted(NamedTuple):
    """The model and the `TrainState` of the best epoch, and an entry for each epoch. One from `load` has no state."""

    model: Model
    state: models.TrainState | None
    history: list[dict[str, Any]]

    def predict(
        self,
        source: DataFrame,
        spec: Spec = None,
        *,
        returns: str = "prediction float",
        forward: Callable[[Any, Batch], Any] | None = None,
        batch_size: int = 1024,
    ) -> DataFrame:
        """`bridge.map_batches` with `forward(model, batch)`, by default `model(batch)`, jitted on each executor.

        `spec` names the columns that the model reads. It gives an array `(n, ...)`, or a dict of them for several
        columns of `returns`. As in training, an id outside its table is an error.
        """
        from ._inference.custom_model import jitted, score

        if forward is None and not callable(self.model):
            raise JobError("the model can't be called. Pass forward=, a function of the model and a batch.")
        setup = functools.partial(jitted, self.model, forward)
        return bridge.map_batches(source, score, spec, returns=returns, batch_size=batch_size, setup=setup)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, as safetensors, and the history to a new folder. The model's code isn't stored."""
        from ._training.array_files import write_arrays

        folder = folder_at(path)
        with claim_folder(folder):
            write_record(folder, FittedRecord(write_arrays(folder, WEIGHTS, self.model), self.history))

    @staticmethod
    def load(path: str | os.PathLike[str], like: Model) -> Fitted:
        """What `save` wrote. `like` is a model of the same class and sizes, with any weights. Raises `JobError`."""
        require("train")
        import jax.numpy as jnp

        from tensorspan.models.internal import check_alike, map_named, named_arrays, views_of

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
            check_alike(arrays, named_arrays(like), f"in {folder.shown}", "in the model")
        except ValueError as error:
            raise JobError(f"{error} Make the model as it was made for training.") from None
        return Fitted(map_named(lambda name, _: jnp.array(arrays[name]), like), None, record.history)
